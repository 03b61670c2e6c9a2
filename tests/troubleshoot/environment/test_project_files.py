"""Project files are read as the formats that they are."""

import json
import re

import pytest

from placement_audit import doctor
from placement_audit.targets.wheels import Range

FILES = {
    "pyproject.toml": """\
[project]
name = "tagger"
description = "Needs Python 3.13 on macOS 11, and tensorflow==2.3.0"
requires-python = ">=3.10"
dependencies = ["tensorflow[extra] (==TF)", "tensorflow-cpu==2.9.0; sys_platform == 'linux'"]
[project.optional-dependencies]
old = ["tensorflow==2.4.0"]
[dependency-groups]
mac = ["tensorflow-metal==METAL", {include-group = "lint"}]
lint = ["ruff"]
""",
    "poetry/pyproject.toml": """\
[tool.poetry.dependencies]
python = "^3.10"
tensorflow = [{version = "TF", platform = "darwin"}, {version = "^2.21", markers = "sys_platform != 'darwin'"}]
tensorflow-macos = {version = "2.9.0", optional = true}
[tool.poetry.group.mac.dependencies]
tensorflow-metal = {version = "~METAL", python = "<3.13"}
""",
    "Pipfile": """\
[[source]]
name = "own"
[packages]
tensorflow = "==TF"
tensorflow-cpu = {version = "==2.9.0", sys_platform = "== 'linux'"}
[dev-packages]
tensorflow-metal = {version = "==METAL", markers = "platform_machine == 'arm64'"}
[requires]
python_version = "3.11"
""",
    "Pipfile.lock": json.dumps(
        {
            "_meta": {"requires": {"python_version": "3.11"}},
            "default": {
                "tensorflow": {"hashes": ["sha256:00"], "version": "==TF"},
                "tensorflow-intel": {"markers": "platform_system == 'Windows'", "version": "==2.9.0"},
            },
            "develop": {"tensorflow-metal": {"hashes": [], "version": "==METAL"}},
        },
        indent=1,
    ),
    "poetry.lock": """\
[[package]]
name = "tensorflow"
version = "TF"
groups = ["main"]
markers = {main = "sys_platform == 'darwin'"}
[package.dependencies]
keras = "2.4.0"
[[package]]
name = "tensorflow-intel"
version = "2.9.0"
files = [{file = "tensorflow_intel-2.9.0-cp310-cp310-win_amd64.whl"}]
[[package]]
name = "tensorflow-metal"
version = "METAL"
[package.extras]
old = ["tensorflow (==2.4.0)"]
[metadata]
python-versions = ">=3.10,<3.13"
""",
    "uv.lock": """\
version = 1
requires-python = ">=3.10"
[[package]]
name = "tagger"
version = "0.1.0"
source = {virtual = "."}
dependencies = [
  {name = "tensorflow", version = "TF", marker = "sys_platform == 'darwin'"},
  {name = "tensorflow", version = "2.21.0", marker = "sys_platform != 'darwin'"},
  {name = "kit", extra = ["mac"]},
  {name = "tensorflow-cpu", marker = "sys_platform == 'linux'"},
]
[[package]]
name = "kit"
version = "1.0"
[package.optional-dependencies]
mac = [{name = "tensorflow-metal"}]
old = [{name = "tensorflow-macos"}]
[[package]]
name = "tensorflow"
version = "TF"
resolution-markers = ["python_full_version >= '3.12' and sys_platform == 'darwin'", "sys_platform == 'darwin'"]
[[package]]
name = "tensorflow"
version = "2.21.0"
resolution-markers = ["sys_platform != 'darwin'"]
[[package]]
name = "tensorflow-cpu"
version = "2.9.0"
wheels = [{url = "tensorflow_cpu-2.9.0-cp310-cp310-macosx_10_14_x86_64.whl"}]
[[package]]
name = "tensorflow-macos"
version = "2.9.0"
[[package]]
name = "tensorflow-metal"
version = "METAL"
""",
    "pylock.toml": """\
[[packages]]
name = "tensorflow"
version = "TF"
[[packages]]
name = "tensorflow-metal"
version = "METAL"
marker = "sys_platform == 'darwin'"
""",
    "environment.yml": """\
name: tagger
dependencies:
  - conda-forge::python=3.10=build_0
  - pip >=23
  - pip:
      - --no-binary :none:
      - "tensorflow==TF"
      - tensorflow-metal==METAL
""",
    "requirements.txt": """\
--find-links wheels
-e .
tensorflow==TF ; sys_platform == "darwin" \\
    --hash=sha256:00
tensorflow==2.21.0; "linux" in sys_platform
tensorflow-metal==METAL
""",
}
COMMENT = "# python=3.13 on macOS 11, osx-64, tensorflow==2.3.0\n"
VARIANTS = {
    "as it is": lambda text: text.encode(),
    "CRLF and a byte-order mark": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "in a fence": lambda text: f"```\n{text}\n```\n".encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "letter case": lambda text: (
        text.replace("tensorflow-", "TensorFlow_").replace('"tensorflow"', '"TENSORFLOW"').encode()
    ),
    "comments": lambda text: (text if text[0] == "{" else COMMENT + re.sub(r"(?<!\\)\n", " " + COMMENT, text)).encode(),
}


def filled(name, tf="2.18.1", metal="1.2.0"):
    return FILES[name].replace("TF", tf).replace("METAL", metal)


def examine(tmp_path, name, data):
    path = tmp_path / name.rpartition("/")[2]
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return doctor(path)


@pytest.mark.parametrize(("tf", "metal", "verdict"), [("2.18.1", "1.2.0", "clean"), ("2.18.0", "1.1.0", "fails")])
@pytest.mark.parametrize("name", FILES)
def test_each_file_in_each_variant(tmp_path, name, tf, metal, verdict):
    text = filled(name, tf, metal)
    reports = {variant: examine(tmp_path, name, change(text)) for variant, change in VARIANTS.items()}
    reports |= {"pasted": doctor(text), "fenced": doctor(f"My file:\n```toml\n{text}\n```\nWhy?")}
    expected = (verdict, f"macOS, TensorFlow {tf}, tensorflow-metal {metal}", verdict == "fails")
    found = {variant: (each.verdict, each.target, len(each.findings)) for variant, each in reports.items()}
    assert found == dict.fromkeys(reports, expected)


@pytest.mark.parametrize("name", ["poetry.lock", "uv.lock"])
def test_the_order_of_packages_does_not_matter(name):
    start, *packages = filled(name).split("[[package]]")
    assert doctor("[[package]]".join([start, *reversed(packages)])) == doctor(filled(name))


@pytest.mark.parametrize(
    ("constraint", "inside", "outside"),
    [
        ("^2.18", "2.22.0", "3.0.0"),
        ("^0.7.0", "0.7.1", "0.8.0"),
        ("~2.18", "2.18.1", "2.19.0"),
        ("~2", "2.20.0", "3.0.0"),
        ("~=2.18", "2.20.0", "2.17.0"),
        ("2.18.*", "2.18.1", "2.19.0"),
        ("2.18", "2.18.0", "2.18.1"),
        (">= 2.16 < 2.20 || 2.14.1", "2.14.1", "2.15.0"),
    ],
)
def test_poetrys_constraints(constraint, inside, outside):
    assert (inside in Range.of_poetry(constraint), outside in Range.of_poetry(constraint)) == (True, False)


def project(python, *dependencies):
    return f"[project]\nrequires-python = {python!r}\ndependencies = {json.dumps(dependencies)}\n"


@pytest.mark.parametrize(
    ("text", "verdict", "words"),
    [
        (project(">=3.13", "tensorflow==2.18.0", "tensorflow-metal"), "fails", "does not exist for Python 3.13"),
        (project(">=3.11", "tensorflow==2.18.0", "tensorflow-metal"), "clean", "install only on 3.11, 3.12."),
        (project("==3.8.*", "tensorflow", "tensorflow-metal"), "clean", "TensorFlow 2.13.0, tensorflow-metal 1.0.1"),
        (project(">=3.8", "tensorflow", "tensorflow-metal"), "fails", "does not work with TensorFlow 2.22"),
        (project("<3", "tensorflow==2.18.0", "tensorflow-metal"), "unknown", "No Python"),
        (
            project(
                ">=3.10",
                "tensorflow<2.20; python_version>'3.10'",
                "tensorflow>2; python_version<'3.11'",
                "tensorflow-metal",
            ),
            *("fails", "this report is for 3.10"),
        ),
        (project(">=3.10", "tensorflow==2.18.*", "tensorflow>2.18.0", "tensorflow-metal"), "clean", "TensorFlow 2.18"),
        (project(">=3.10", "tensorflow==2.18.0", "tensorflow>2.19", "tensorflow-metal"), "fails", "No one set of"),
        ('[project]\noptional-dependencies.mac = ["tensorflow-metal"]', "unknown", "names no TensorFlow"),
        ('[tool.poetry.dependencies]\ntensorflow = "^2.18"\ntensorflow-metal = "*"', "fails", "not pinned"),
        ("dependencies: [python>=3.13, {pip: [tensorflow==2.18.0, tensorflow-metal]}]", "fails", "Python 3.13"),
        (f"On Python 3.13:\n```\n{project('>=3.9', 'tensorflow==2.18.0', 'tensorflow-metal')}```", "fails", "3.13"),
        ('python = "^3.11"\ntensorflow = "~2.18"\ntensorflow-metal = "^1.2"', "clean", "TensorFlow 2.18.1,"),
        (
            '[packages]\ntensorflow = {version = "==2.20.0", markers = "mac"}\ntensorflow-metal = "*"',
            "unknown",
            "marker",
        ),
        ("-r base.txt\ntensorflow-metal==1.2.0", "unknown", "base.txt is included, and was not read"),
        ("# Python 3.13\nPackage Version\ntensorflow 2.18.0\ntensorflow-metal 1.2.0", "clean", "not checked: Python"),
    ],
)
def test_what_an_installer_would_pick(text, verdict, words):
    report = doctor(text)
    assert (report.verdict, words in report.to_text(verbose=True)) == (verdict, True), report


@pytest.mark.parametrize(
    ("lines", "verdict"),
    [
        ("tensorflow-macos==2.14.0", "fails"),
        ("tensorflow-macos==2.14.0\nnumpy>=1.20", "fails"),
        ("tensorflow-macos==2.14.0\nnumpy<2", "clean"),
        ("tensorflow-macos==2.14.0\nnumpy==1.26.4", "clean"),
        ("tensorflow-macos==2.14.1\nnumpy", "clean"),
    ],
)
def test_some_mac_wheels_let_pip_install_numpy_2(tmp_path, lines, verdict):
    report = examine(tmp_path, "requirements.txt", f"{lines}\ntensorflow-metal==1.1.0\n")
    assert report.verdict == verdict
    assert [each.snippet for each in report.suggestions] == ['python -m pip install "numpy<2"'] * (verdict == "fails")


@pytest.mark.parametrize(
    ("name", "damage", "language"),
    [
        ("pyproject.toml", "[project\n", "TOML"),
        ("poetry.lock", "[[package]]\nname = ", "TOML"),
        ("uv.lock", "x = " + "[" * 5000, "TOML"),
        ("Pipfile.lock", "}", "JSON"),
        ("environment.yml", "\t- tab\n", "YAML"),
        ("environment.yml", "x: " + "[" * 1000, "YAML"),
        ("requirements.txt", "numpy=1.26\n", "a requirements file"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_does_not_parse_says_so(tmp_path, name, damage, language):
    report = examine(tmp_path, name, filled(name) + damage)
    assert report.verdict != "clean"
    assert f"does not parse as {language}" in report.unchecked[0]


@pytest.mark.parametrize("value", ["1", '"x"', "[]", "[[1]]", "{a = 1}", "[{name = 1}]", "true"])
@pytest.mark.parametrize(
    "key",
    [
        *("project", "project.dependencies", "project.requires-python", "dependency-groups", "package", "packages"),
        *("tool.poetry.dependencies.tensorflow", "tool.poetry.dependencies.python", "tool.poetry.group"),
    ],
)
def test_a_value_of_the_wrong_type_is_no_fault_of_ours(tmp_path, key, value):
    assert examine(tmp_path, "pyproject.toml", f"{key} = {value}\n").verdict == "unknown"


def test_and_and_or_give_an_operand_in_a_setup_py():
    plugin = 'sys.platform == "darwin" and "tensorflow-metal==1.1.0" or "wheel"'
    assert doctor(f'import sys\nsetup(install_requires=["tensorflow==2.18.0", {plugin}])').verdict == "fails"


def test_a_file_that_is_included_as_constraints_and_as_requirements(tmp_path):
    (tmp_path / "pins.txt").write_text("tensorflow==2.18.0\ntensorflow-metal==1.1.0\n-r requirements.txt\n")
    (tmp_path / "requirements.txt").write_text("-c pins.txt\n-r pins.txt\n")
    assert doctor(tmp_path / "requirements.txt").verdict == "fails"


@pytest.mark.parametrize("name", ["requirements.txt", "more.txt"])
def test_a_line_that_was_added_in_another_encoding_is_not_passed_over(tmp_path, name):
    (tmp_path / "requirements.txt").write_text("tensorflow==2.15.0\ntensorflow-metal==1.1.0\n-r more.txt\n", "utf-16")
    (tmp_path / "more.txt").write_text("# tools\n", "utf-16")
    assert doctor(tmp_path / "requirements.txt").verdict == "clean"
    with (tmp_path / name).open("ab") as file:
        file.write(b"numpy==2.1.0\n")
    assert doctor(tmp_path / "requirements.txt").verdict == "unknown"


def test_a_functions_own_names_do_not_replace_those_of_a_setup_py():
    function = 'def extra():\n    pins = ["tensorflow==2.18.0", "tensorflow-metal"]\n    return pins\n'
    assert doctor(f"{function}pins = extra()\nsetup(install_requires=pins)").verdict == "clean"
    broken = 'pins = ["tensorflow==2.20.0", "tensorflow-metal"]\n'
    assert doctor(f"{broken}{function}other = extra()\nsetup(install_requires=pins)").verdict == "unknown"


def test_dependencies_that_a_pyproject_takes_from_a_file_are_not_passed_over():
    extra = '[project.optional-dependencies]\nmac = ["tensorflow==2.18.0", "tensorflow-metal"]\n'
    report = doctor(f'{extra}[tool.setuptools.dynamic]\ndependencies = {{file = ["pins.txt"]}}')
    assert (report.verdict, report.unchecked[0]) == ("unknown", "pins.txt is included, and was not read.")

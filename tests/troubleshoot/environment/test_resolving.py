"""A project's requirements are solved together. The right answers are uv's; see test_against_uv.py."""

import json
import re

import pytest

from placement_audit import doctor
from placement_audit.targets import releases, wheels


def examine(tmp_path, text, name="requirements.txt"):
    (tmp_path / name).write_text(text)
    return doctor(tmp_path / name)


def lines(*requirements):
    return "\n".join(requirements)


def test_the_short_tables_agree_with_the_wheels():
    published = {(name, each.version): each for name, found in wheels.table().items() for each in found}
    for plugin in releases.PLUGINS:
        wheel = published["tensorflow-metal", plugin.version]
        assert (plugin.pythons, plugin.macos) == (wheel.arm64, f"{wheel.macos}.0")


@pytest.mark.parametrize(
    ("line", "oldest", "newest"),
    [("2.5", "3.8", "3.9"), ("2.12", "3.8", "3.11"), ("2.15", "3.9", "3.11"), ("2.19", "3.9", "3.12")],
)
def test_the_pythons_of_a_tensorflow_are_those_of_either_package(line, oldest, newest):
    pythons = wheels.tensorflow_pythons(line)
    assert (pythons[0], pythons[-1]) == (oldest, newest)


@pytest.mark.parametrize(
    ("asked", "tensorflow"),
    [
        ("tensorflow tensorflow-text==2.18.1", "2.18.1"),
        ("tensorflow>=2.16 tf-keras~=2.18.0", "2.18.1"),
        ("tensorflow tensorflow-macos==2.16.1", "2.16.1"),
        ("tensorflow-decision-forests==1.12.0", "2.19.0"),
        ("tensorflow protobuf<5", "2.19.1"),
        ("tensorflow==2.19.0rc0", "2.19.0rc0"),
        ("tensorflow==2.19.1 keras==3.99.0", "2.19.1"),
    ],
)
def test_one_package_holds_another(tmp_path, asked, tensorflow):
    report = examine(tmp_path, lines(*asked.split(), "tensorflow-metal"))
    assert (report.verdict, f"TensorFlow {tensorflow}," in report.target) == ("clean", True), report


@pytest.mark.parametrize(
    ("asked", "kind", "words"),
    [
        ("tensorflow==2.10.1", "no-wheel", "needs the package tensorflow-macos"),
        ("tensorflow==1.12.0", "no-wheel", "no wheel for Apple silicon"),
        ("tensorflow-gpu==2.10.0", "no-wheel", "no wheel for a Mac"),
        ("tensorflow-cpu==2.18.0", "no-wheel", "no wheel for Apple silicon"),
        ("tensorflow-macos==2.12.1", "no-such-release", "No release of tensorflow-macos"),
        ("tensorflow==2.14.1 tensorflow-text==2.14.0", "no-wheel", '"tensorflow-text==2.19.*"'),
        ("tf-models-official==2.15.0", "no-wheel", "tf-models-official 2.15.0 requires it"),
        ("python==3.12.* tensorflow==2.19.0 tensorflow-addons", "no-wheel", "python3.11 -m venv"),
        ("tensorflow==2.18.0 tf-keras==2.19.0", "conflict", "tf-keras 2.19.0 requires tensorflow<2.20,>=2.19"),
        ("tensorflow==2.18.0 numpy==2.2.0", "conflict", '"numpy==2.0.*"'),
        ("tensorflow==2.13.0 typing-extensions>=4.8", "conflict", "tensorflow-macos 2.13.0 requires typing"),
        ("tensorflow==2.15.1 keras==2.2.4", "conflict", '"keras==2.15.*"'),
        ("tensorflow tensorflow-text", "cannot-import", '"tensorflow-text==2.19.*"'),
    ],
)
def test_what_cannot_work_gets_its_cause_and_a_cure_that_works(tmp_path, asked, kind, words):
    report = examine(tmp_path, lines(*asked.split(), "tensorflow-metal"))
    (finding,) = report.findings
    assert (report.verdict, finding.cause.kind, words in str(finding)) == ("fails", kind, True), finding
    assert doctor(lines(*re.findall(r'"([^"]+)"', finding.suggestions[0].snippet))).verdict == "clean"


@pytest.mark.parametrize(
    ("asked", "reason"),
    [
        (
            "python==3.11.* tensorflow tensorflow-macos tensorflow-metal",
            "It depends on the installer: pip picks tensorflow 2.16.2",
        ),
        ("tensorflow==2.10.0", "On Apple silicon it would not install"),
        ("--find-links=wheels tensorflow==2.15.1 tensorflow-text==2.15.0 tensorflow-metal<1.2", "another source"),
        ("tensorflow==2.19.0 tensorflow-text==2.99.0 tensorflow-metal", "unknown to this release"),
        ("tensorflow-macos==2.10.0 tensorflow-metal==0.6.0 scipy==1.9.3", "such as scipy==1.9.3"),
        ("-rabsent.txt tensorflow tensorflow-metal", "absent.txt is included"),
    ],
)
def test_what_may_go_either_way_is_unknown(tmp_path, asked, reason):
    report = examine(tmp_path, lines(*asked.split()))
    assert (report.verdict, reason in " ".join(report.unchecked)) == ("unknown", True), report.unchecked


def test_included_files_are_read(tmp_path):
    (tmp_path / "base.txt").write_text("tensorflow\n-r requirements.txt\n-c limits.txt")
    (tmp_path / "limits.txt").write_text("tensorflow<2.19\ntensorflow-text==2.12.0")
    report = examine(tmp_path, "-r base.txt\ntensorflow-metal")
    assert (report.verdict, "TensorFlow 2.18.1" in report.target) == ("clean", True)


def test_what_is_installed_is_not_resolved_again():
    frozen = lines("absl-py==2.1.0", "tensorflow-macos==2.13.0", "tensorflow-metal==1.0.1", "typing_extensions==4.9.0")
    assert doctor(frozen).verdict == "clean"
    assert doctor("tensorflow 2.12.0 cpu_py310 conda-forge\ntensorflow-metal 0.8.0 pypi_0").verdict == "clean"


PROJECT = '[project]\nname = "app"\nrequires-python = ">=3.11"\n'
POETRY = '[tool.poetry.dependencies]\npython = "~3.11"\n'


@pytest.mark.parametrize(
    ("text", "verdict", "words"),
    [
        (
            PROJECT + 'optional-dependencies = {tf = ["tensorflow<2.20"], mac = ["app[tf]", "tensorflow-metal"]}',
            *("clean", 'group "mac", which'),
        ),
        (
            PROJECT
            + 'optional-dependencies = {cpu = ["tensorflow-cpu"], tf = ["tensorflow"], mac = ["tensorflow-metal"]}',
            *("fails", '"mac" and "tf"'),
        ),
        (
            PROJECT + '[dependency-groups]\ndev = ["tensorflow-cpu"]\nmac = ["tensorflow==2.19.0", "tensorflow-metal"]',
            *("clean", "TensorFlow 2.19.0"),
        ),
        (
            PROJECT + 'dependencies = ["tensorflow==2.18.1"]\n'
            'optional-dependencies = {new = ["tensorflow-metal"], old = ["tensorflow-metal==1.1.0"]}',
            *("fails", 'group "old"'),
        ),
        (
            PROJECT + 'dependencies = ["tensorflow==2.18.1", "tensorflow-metal", "ml-dtypes==0.2.0"]\n'
            '[tool.uv]\noverride-dependencies = ["ml-dtypes==0.2.0"]',
            *("clean", "TensorFlow 2.18.1"),
        ),
        (
            PROJECT + 'dependencies = ["tensorflow", "tensorflow-metal"]\n'
            '[tool.uv]\nconstraint-dependencies = ["tensorflow<2.20"]',
            *("clean", "TensorFlow 2.19.1"),
        ),
        (
            POETRY + 'tensorflow = "~2.18"\ntensorflow-metal = {version = "*", optional = true}\n'
            '[tool.poetry.extras]\ngpu = ["tensorflow-metal"]',
            *("clean", 'group "gpu"'),
        ),
        (POETRY + 'tensorflow = "2.14.1"\ntensorflow-metal = "1.1.0"', "unknown", "add tensorflow-macos==2.14.1"),
    ],
)
def test_the_install_that_a_mac_needs_is_judged(tmp_path, text, verdict, words):
    report = examine(tmp_path, text, "pyproject.toml")
    assert (report.verdict, words in report.to_text(verbose=True)) == (verdict, True), report


def lock(*packages, table="package", **more):
    entries = (
        f'[[{table}]]\nname = "{name}"\nversion = "{at}"\n{more.get(name.replace("-", "_"), "")}\n'
        for name, at in map(str.split, packages)
    )
    return "".join(entries)


UV_ROOT = """source = {virtual = "."}
dependencies = [{name = "tensorflow"}]
optional-dependencies.mac = [{name = "tensorflow-metal", marker = "extra == 'extra-3-app-mac'"}]"""


@pytest.mark.parametrize(
    ("name", "text", "verdict", "words"),
    [
        ("poetry.lock", lock("tensorflow 2.14.1", "tensorflow-metal 1.1.0"), "fails", '"tensorflow-macos==2.14.1"'),
        ("poetry.lock", lock("tensorflow 2.14.1", "tensorflow-macos 2.14.1", "tensorflow-metal 1.1.0"), "clean", ""),
        ("requirements.txt", "tensorflow==2.14.1 --hash=a:0\ntensorflow-metal==1.1.0 --hash=a:0", "fails", "holds no"),
        ("poetry.lock", lock("tensorflow 2.15.1", "tensorflow-metal 1.1.0"), "clean", ""),
        ("poetry.lock", lock("tensorflow-macos 2.16.2", "tensorflow-metal 1.2.0"), "fails", "holds no TensorFlow"),
        ("poetry.lock", lock("tensorflow 2.10.1", "tensorflow-metal 0.6.0"), "fails", "no wheel for Apple silicon"),
        (
            "poetry.lock",
            lock("tensorflow 2.10.1", "tensorflow-macos 2.10.0", "tensorflow-metal 0.6.0", "tensorflow-text 2.10.0"),
            *("unknown", "which systems each package is for"),
        ),
        (
            "poetry.lock",
            lock("tensorflow 2.19.0", "tensorflow-metal 1.2.0", tensorflow_metal="optional = true")
            + '[extras]\nmac = ["tensorflow-metal"]',
            *("clean", 'group "mac"'),
        ),
        (
            "uv.lock",
            lock("app 1.0", "tensorflow 2.20.0", "tensorflow-metal 1.2.0", app=UV_ROOT),
            "fails",
            'group "mac"',
        ),
        (
            "pylock.toml",
            'default-groups = ["main"]\n'
            + lock(
                *("tensorflow 2.20.0", "tensorflow-metal 1.2.0"),
                table="packages",
                tensorflow="marker = \"'main' in dependency_groups and 'old' not in extras\"",
                tensorflow_metal="marker = \"sys_platform == 'darwin' and 'gpu' in extras\"",
            ),
            *("fails", "does not work with TensorFlow 2.20.0"),
        ),
        (
            "Pipfile.lock",
            json.dumps(
                {"default": {"tensorflow": {"version": "==2.15.0"}, "tensorflow-metal": {"version": "==1.1.0"}}}
            ),
            *("fails", "holds no TensorFlow"),
        ),
    ],
    ids=lambda value: value[:30],
)
def test_a_lock_installs_what_it_lists_and_no_more(tmp_path, name, text, verdict, words):
    report = examine(tmp_path, text, name)
    assert (report.verdict, words in report.to_text(verbose=True)) == (verdict, True), report


GOOD, BAD = '["tensorflow==2.19.0", "tensorflow-metal"]', '["tensorflow==2.20.0", "tensorflow-metal"]'


@pytest.mark.parametrize(
    ("source", "verdict"),
    [
        (f"setup(install_requires={GOOD} if sys.platform.startswith('darwin') else {BAD})", "clean"),
        (f"setup(install_requires={GOOD} if platform.machine() == 'x86_64' else {BAD})", "fails"),
        (
            f"from platform import system\ndeps = []\nif system() != 'Darwin':\n  deps += {BAD}\n"
            f"elif platform.processor() in ('arm', 'arm64'):\n  deps.extend({GOOD})\nsetup(install_requires=deps)",
            "clean",
        ),
        (
            f"def deps():\n  if os.name == 'nt':\n    return {BAD}\n  return {GOOD}\n"
            "if __name__ == '__main__':\n  setuptools.setup(description=open('x').read(), install_requires=deps())",
            "clean",
        ),
        ("v = '2.19'\nsetup(extras_require={'mac': [f'tensorflow=={v}.*', 'tensorflow-metal']})", "clean"),
        (f"options = dict(install_requires={BAD})\nsetup(**options)", "fails"),
        (f"deps = {BAD}\nif os.environ.get('OLD'):\n  deps = {GOOD}\nsetup(install_requires=deps)", "unknown"),
        (f"deps = {BAD}\nsame = deps\nfor _ in x:\n  same.pop()\nsetup(install_requires=deps)", "unknown"),
        (f"deps = {BAD}\n" + "deps = deps + deps\n" * 100 + "setup(install_requires=deps)", "unknown"),
        (f"def f():\n  return f()\nsetup(install_requires=f() + {BAD})", "unknown"),
        (f"deps = {BAD}\ndef drop(at):\n  deps.pop(at)\ndrop(0)\nsetup(install_requires=deps)", "unknown"),
        (f"print 'Python 2'\nsetup(install_requires={BAD})", "unknown"),
    ],
    ids=lambda value: value[:30],
)
def test_the_macs_branch_of_a_setup_py(tmp_path, source, verdict):
    assert examine(tmp_path, source, "setup.py").verdict == verdict


def test_a_setup_py_is_not_run(tmp_path):
    examine(tmp_path, f"open({str(tmp_path / 'ran')!r}, 'w')\nsetup(install_requires={GOOD})", "setup.py")
    assert not (tmp_path / "ran").exists()


def test_setup_cfg(tmp_path):
    text = "[options]\ninstall_requires =\n  tensorflow<2.19  # a pin\n[options.extras_require]\nmac = tensorflow-metal"
    report = examine(tmp_path, text, "setup.cfg")
    assert (report.verdict, "TensorFlow 2.18.1" in report.target) == ("clean", True)


@pytest.mark.parametrize(
    ("text", "kinds"),
    [
        ("macOS 15.6 tensorflow==2.20.0 pyarrow==21.0.0", ["pyarrow-clash", "absent"]),
        ("macOS 15.6 tensorflow==2.19.0 pyarrow==21.0.0", ["absent"]),
        ("macOS 15.6 tensorflow==2.21.0 pyarrow==22.0.0", ["absent"]),
        ("tensorflow==2.20.0 pyarrow==21.0.0", []),
        ("tensorflow==2.22.1 numpy==2.6.0", ["numpy-2.6"]),
    ],
)
def test_pairs_that_install_and_then_clash(text, kinds):
    assert [finding.cause.kind for finding in doctor(text).findings] == kinds

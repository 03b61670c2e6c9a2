import gzip
import re

import pytest
from click.testing import CliRunner

from placement_audit import AuditError, doctor
from placement_audit.cli import main
from placement_audit.targets import releases
from placement_audit.troubleshoot.environment import setup_report

FORMS = {
    "freeze": "absl-py==2.1.0\ntensorflow=={tf}\ntensorflow-io-gcs-filesystem==0.37.1\ntensorflow-metal=={metal}\n",
    "list": "Package  Version\n-------  -------\ntensorflow           {tf}\ntensorflow_metal     {metal}\n",
    "conda list": "# Name  Version  Build  Channel\ntensorflow  {tf}  pypi_0\ntensorflow-metal  {metal}  pypi_0\n",
    "conda export": "dependencies:\n  - tensorflow={tf}=cpu_0\n  - pip:\n    - tensorflow-metal=={metal}\n",
    "JSON": '[{{"name": "tensorflow", "version": "{tf}"}}, {{"name": "tensorflow-metal", "version": "{metal}"}}]',
    "lock": '[[package]]\nname = "tensorflow"\nversion = "{tf}"\n'
    '[[package]]\nname = "tensorflow-metal"\nversion = "{metal}"',
    "pip's last line": "Successfully installed tensorflow-{tf} tensorflow-metal-{metal} wrapt-1.17.2",
    "pip show": "Name: tensorflow\nVersion: {tf}\n---\nName: tensorflow-metal\nVersion: {metal}\n",
    "wheels": "tensorflow @ file:///w/tensorflow-{tf}-cp311-cp311-macosx_12_0_arm64.whl\ntensorflow-metal=={metal}",
    "requirements": (
        "# tensorflow==2.3.0\nTensorFlow[extra] == {tf}  # was tensorflow==2.4.0\n"
        "tensorflow-cpu==2.9.0 ; sys_platform == 'linux'\n"
        'tensorflow-metal=={metal} ; sys_platform == "darwin" and platform_machine == "arm64" \\\n  --hash=sha256:00\n'
    ),
}
VERDICTS = [("2.20.0", "1.2.0", "fails"), ("2.18.0", "1.1.0", "fails"), ("2.18.1", "1.2.0", "clean")]


def command_for(text):
    (finding,) = doctor(text).findings
    return finding.suggestions[0].snippet


@pytest.mark.parametrize(("tf", "metal", "verdict"), VERDICTS)
@pytest.mark.parametrize("form", FORMS)
def test_each_form(form, tf, metal, verdict):
    text = FORMS[form].format(tf=tf, metal=metal)
    report = doctor(text)
    assert (report.verdict, report.basis) == (verdict, "environment")
    assert f"TensorFlow {tf}, tensorflow-metal {metal}" in report.target
    assert doctor(text.replace("\n", "\r\n")) == report
    if form != "requirements":
        assert doctor(" ".join(text.split())) == report


@pytest.mark.parametrize(
    ("text", "command"),
    [
        ("tensorflow==2.20.0 tensorflow-metal==1.2.0", 'pip install "tensorflow==2.19.*" "tensorflow-metal==1.2.0"'),
        ("tensorflow==2.18.0 tensorflow-metal==1.1.0", 'pip install "tensorflow==2.18.0" "tensorflow-metal==1.2.0"'),
        ("tensorflow-macos==2.9.2 tensorflow-metal==1.1.0", '"tensorflow-macos==2.9.2" "tensorflow-metal==0.5.1"'),
        ("tensorflow==2.20.0 tensorflow-metal==1.2.0 tf_keras==2.20.1", '"tf-keras==2.19.*"'),
        ("Python 3.13.1 tensorflow==2.20.0 appnope==0.1.4", "python3.12 -m venv"),
        (
            "tensorflow==2.18.0 tensorflow-macos==2.16.2 tensorflow-metal==1.2.0",
            "uninstall -y tensorflow tensorflow-macos",
        ),
        ("tensorflow==2.14.0 tensorflow-metal==1.1.0 keras==3.4.1", '"keras==2.14.*"'),
        ("tensorflow==2.16.2 tensorflow-metal==1.1.0 keras==2.15.0", '"keras>=3"'),
        ("tensorflow==2.17.0 tensorflow-metal==1.2.0", '"tensorflow==2.19.*"'),
        ("tensorflow==2.14.0 tensorflow-metal==1.1.0 numpy==2.0.1", '"numpy<2"'),
        ("python=3.12 tensorflow==2.16.2 tensorflow-metal==1.1.0", '"tensorflow-metal==1.2.0"'),
        ("tensorflow-macos<2.16\ntensorflow-metal==1.1.0", '"tensorflow==2.15.1"'),
        ("macOS 11.6 tensorflow-macos==2.9.2 tensorflow-metal==0.5.1", '"tensorflow-metal==0.5.0"'),
    ],
)
def test_the_fix_is_the_smallest_change(text, command):
    assert command in command_for(text)


@pytest.mark.parametrize("python", ["3.8", "3.9", "3.10", "3.11", "3.12", "3.13"])
def test_every_fix_is_itself_accepted(python):
    for plugin in releases.PLUGINS:
        for minor in range(4, 24):
            for finding in doctor(
                f"Python {python} tensorflow==2.{minor}.0 tensorflow-metal=={plugin.version}"
            ).findings:
                snippet = finding.suggestions[0].snippet
                after = next(iter(re.findall(r"python(3\.\d+) -m venv", snippet)), python)
                assert doctor(f"Python {after}\n{snippet.splitlines()[-1]}").verdict == "clean", snippet


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("tensorflow\ntensorflow-metal\n", "fails"),
        ("tensorflow>=2.16\ntensorflow-metal>=1.1\n", "fails"),
        ("tensorflow>=2.16,<2.20\ntensorflow-metal\n", "clean"),
        ("tensorflow~=2.18.0\ntensorflow-metal<1.2\n", "fails"),
        ("pip install tensorflow-macos tensorflow-metal", "clean"),
    ],
)
def test_a_range_stands_for_what_pip_would_install(text, verdict):
    report = doctor(text)
    assert report.verdict == verdict
    assert "not pinned" in report.unchecked[0]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "names no TensorFlow"),
        ("I have tensorflow and tensorflow-metal", "names no TensorFlow"),
        ("tensorflow @ file:///build/work\ntensorflow-metal==1.2.0", "does not give TensorFlow's version"),
        ("tensorflow==2.18.0", "no sign of a Mac"),
        ("tensorflow==2.15.0 tensorflow-metal==1.2.0", "not known to work"),
        ("tensorflow-macos==2.12.0 tensorflow-metal==1.0.0", "unsupported"),
        ("tensorflow-macos==2.9.2 tensorflow-metal==0.6.0", "unsupported"),
        ("tensorflow==2.20.0 tensorflow-metal==1.3.0", "unknown to this release"),
        ("tensorflow==2.20.0 tensorflow-metal-plugin==0.1.0", "not Apple's plugin"),
        ("platform: osx-64\ntensorflow==2.16.2 tensorflow-metal==1.0.0", "Intel Mac"),
    ],
)
def test_what_cannot_be_judged_is_unknown(text, reason):
    report = doctor(text)
    assert (report.verdict, report.findings) == ("unknown", ())
    assert reason in report.unchecked[0]


@pytest.mark.parametrize(("tf", "metal", "verdict"), VERDICTS)
def test_the_command_reads_a_file_or_standard_input(tmp_path, tf, metal, verdict):
    data = FORMS["freeze"].format(tf=tf, metal=metal).encode("utf-16")
    (tmp_path / "freeze.txt").write_bytes(data)
    for argument in (str(tmp_path / "freeze.txt"), "-"):
        result = CliRunner().invoke(main, ["doctor", argument], input=data)
        assert result.exit_code == (verdict != "clean")
        assert result.output.splitlines()[-1].startswith(verdict)


@pytest.mark.parametrize(("macos", "told"), [("12.6", True), ("13", False)])
def test_kernels_that_need_a_later_macos(macos, told):
    report = doctor(f"macOS {macos} tensorflow==2.18.0 tensorflow-metal==1.2.0")
    assert (report.verdict, "StatelessRandom" in report.unchecked[-2]) == ("clean", told)
    assert "bfloat16 on the GPU needs macOS 14" in report.unchecked[-1]


@pytest.mark.parametrize(
    ("tf", "metal"), [("2.10.0", "0.7.0"), ("2.11.0", "0.6.0"), ("2.11.0", "0.8.0"), ("2.14.1", "0.5.1")]
)
def test_a_pair_that_lacks_symbols_cannot_be_imported(tf, metal):
    (finding,) = doctor(f"tensorflow-macos=={tf} tensorflow-metal=={metal}").findings
    assert (finding.code, finding.cause.kind) == ("incompatible-versions", "cannot-import")


def test_no_supported_pair_lacks_symbols():
    assert not any(releases.lacks_symbols(each.version, tf) for each in releases.PLUGINS for tf in each.tensorflows)


def test_the_optimizers_of_2_11_get_a_warning():
    report = doctor("tensorflow-macos==2.11.0 tensorflow-metal==0.7.0")
    assert (report.verdict, [finding.code for finding in report.findings]) == ("clean", ["known-defect"])
    assert "optimizers.legacy" in report.suggestions[1].snippet


def test_the_size_limit_holds_after_decompression_and_before_parsing(tmp_path):
    (tmp_path / "list.gz").write_bytes(gzip.compress(b'{"nbformat":4,"cells":[' + b"{}," * 6_000_000 + b"{}]}", 1))
    with pytest.raises(AuditError, match="too large"):
        doctor(tmp_path / "list.gz")


def test_bad_input_is_refused(tmp_path):
    with pytest.raises(AuditError, match="No such file"):
        doctor(tmp_path / "absent.txt")
    with pytest.raises(AuditError, match="too large"):
        doctor("x" * (setup_report.MAX_BYTES + 1))
    with pytest.raises(AuditError, match="not list"):
        doctor([])


@pytest.mark.parametrize(("text", "verdict"), [("2.18.1", "clean"), ("2.17.0", "unknown")])
def test_an_installed_package_that_is_built_for_another_tensorflow(text, verdict):
    report = doctor(f"absl-py==2.1.0\ntensorflow==2.18.0\ntensorflow-metal==1.2.0\ntensorflow-text=={text}")
    assert report.verdict == verdict
    assert ('"tensorflow-text==2.18.*"' in report.unchecked[0]) == (verdict == "unknown")

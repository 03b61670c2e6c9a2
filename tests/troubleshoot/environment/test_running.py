"""The running Python. A broken install is a real package on the path, whose import fails as the reported ones do."""

import dataclasses
import sys

import pytest

from placement_audit import Report, doctor
from placement_audit.troubleshoot.environment import setup_report
from placement_audit.troubleshoot.environment.installed import Setup
from tests.standin import StandIn

MAC = Setup(
    {"tensorflow": "2.18.1", "tensorflow-metal": "1.2.0"},
    python="3.11.9",
    system="Darwin",
    machine="arm64",
    macos="15.1",
    is_live=True,
)
DLOPEN = "dlopen(/env/tensorflow-plugins/libmetal_plugin.dylib, 0x0006): Symbol not found: _TF_Missing"


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write(source, **versions):
        (tmp_path / "tensorflow").mkdir()
        (tmp_path / "tensorflow" / "__init__.py").write_text(source)
        for name, version in versions.items():
            (tmp_path / f"{name}-{version}.dist-info").mkdir()
            (tmp_path / f"{name}-{version}.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return write


def test_metadata_explains_an_import_that_fails(install):
    install(f"raise OSError({DLOPEN!r})", tensorflow="2.20.0", tensorflow_metal="1.2.0")
    before = sys.modules.get("tensorflow")
    report = doctor()
    assert report.verdict == "fails"
    assert "tensorflow-metal 1.2.0 does not work with TensorFlow 2.20.0" in str(report)
    assert "while importing TensorFlow: OSError: dlopen" in str(report)
    assert sys.modules.get("tensorflow") is before


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (f"raise OSError({DLOPEN!r})", "does not load into this TensorFlow"),
        ("import os, signal; os.kill(os.getpid(), signal.SIGILL)", "instructions that this processor lacks"),
        ("import os; os.abort()", "SIGABRT while importing TensorFlow"),
        ("import sys; sys.exit(0)", "exited with status 0 while importing TensorFlow"),
        ("", "while listing the devices: AttributeError"),
    ],
)
def test_a_crash_is_explained_although_the_versions_fit(install, source, words):
    install(source)
    report = setup_report.examine_running(MAC)
    assert [finding.code for finding in report.findings] == ["incompatible-versions"]
    assert words in str(report)
    assert report.suggestions[0].snippet


def test_an_import_that_hangs_is_stopped(install):
    install("import time; time.sleep(600)")
    report = setup_report.examine_running(MAC, time_limit=1)
    assert report.verdict == "unknown"
    assert "after 1 s, and was stopped" in report.unchecked[0]


@pytest.mark.parametrize(
    ("change", "verdict", "words"),
    [
        ({"machine": "x86_64", "under_rosetta": True}, "fails", "Rosetta"),
        ({"machine": "x86_64"}, "unknown", 'target="live"'),
        ({}, "unknown", 'pip install "tensorflow==2.19.*" "tensorflow-metal==1.2.0"'),
        ({"packages": {"tensorflow-metal": "1.2.0"}}, "fails", "without TensorFlow"),
    ],
)
def test_machines_without_tensorflow(change, verdict, words):
    report = setup_report.examine_running(dataclasses.replace(MAC, **{"packages": {}, **change}))
    assert report.verdict == verdict
    assert words in str(report)


WITHOUT_GPU = """
from types import SimpleNamespace as Space
config, keras = Space(list_physical_devices=list), Space(layers=Space(Dense=None))
ones, matmul = tuple, lambda *matrices: Space(numpy=list)
"""


@pytest.mark.parametrize(("tensorflow", "names_wsl"), [("2.10.1", False), ("2.11.0", True)])
def test_native_windows_has_no_gpu_from_2_11(install, tensorflow, names_wsl):
    install(WITHOUT_GPU)
    report = setup_report.examine_running(Setup({"tensorflow": tensorflow}, "3.10.9", "Windows", is_live=True))
    assert ([finding.code for finding in report.findings], "WSL2" in str(report)) == (["no-gpu"], names_wsl)


@pytest.mark.parametrize(
    ("devices", "verdict", "codes"),
    [("[]", "unknown", ["no-gpu", "known-defect"]), ("[Space(device_type='GPU')]", "clean", ["known-defect"])],
)
def test_a_warning_about_the_release_says_nothing_of_the_gpu(install, devices, verdict, codes):
    install(f"{WITHOUT_GPU}config.list_physical_devices = lambda: {devices}")
    report = setup_report.examine_running(dataclasses.replace(MAC, packages=MAC.packages | {"tensorflow": "2.17.0"}))
    assert (report.verdict, [finding.code for finding in report.findings]) == (verdict, codes)


def test_keras_2_is_asked_for_but_missing(install):
    install("raise ImportError('Keras cannot be imported')")
    report = setup_report.examine_running(dataclasses.replace(MAC, wants_keras_2=True))
    assert '"tf-keras==2.18.*"' in report.suggestions[0].snippet


@pytest.mark.once
@pytest.mark.standin
@pytest.mark.parametrize(("plugin", "verdict"), [("1.2.0", "clean"), ("1.1.0", "unknown")])
def test_a_working_gpu_outranks_the_tables(plugin, verdict):
    child = StandIn(plugin=plugin).python("-m", "placement_audit", "doctor", "--format", "json")
    report = Report.from_json(child.stdout)
    assert (report.verdict, report.findings) == (verdict, ())
    assert "finds the GPU" in report.unchecked[-1]


@pytest.mark.once
def test_a_real_tensorflow_without_a_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert [finding.code for finding in doctor().findings] == ["no-gpu"]

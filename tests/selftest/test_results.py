"""From measurements to a verdict, advice and their forms. No TensorFlow is needed."""

import dataclasses
import getpass
import platform

import pytest
from click.testing import CliRunner

from placement_audit.cli import main
from placement_audit.cli import selftest as command
from placement_audit.measure.selftest import beliefs, kernels, render
from placement_audit.measure.selftest.kernel_cases import CASES
from placement_audit.measure.selftest.session import MAX_DEATHS_IN_A_ROW, Series, anonymous
from placement_audit.measure.worker import Failure
from placement_audit.report.formats import code_review, text
from placement_audit.targets import KernelTable, builtin, releases, resolve
from placement_audit.targets.measurements import (
    BeliefResult,
    DefectResult,
    FixResult,
    KernelResult,
    Machine,
    Measurements,
    RewriteResult,
    kept_costs,
)

MAC = resolve("metal-1.2.0+tf2.18")
VERSIONS = Machine("Apple M2", "METAL", "macOS 15.1", "3.11.9", "2.18.1", "3.8.0")


def measured(**results):
    return dataclasses.replace(MAC, measurements=Measurements(machine=VERSIONS, **results))


def present(name, **fixes):
    tried = tuple(FixResult(fix.replace("_", "-"), outcome) for fix, outcome in fixes.items())
    return DefectResult(name, "present", "off by 50%", tried)


def steps(**results):
    return list(render.next_steps(measured(**results), "my mac.json"))


@pytest.mark.parametrize(
    ("results", "is_faulty"),
    [
        ({"defects": (DefectResult("lost-relu", "absent"), DefectResult("ignored-mask", "untried"))}, False),
        ({"defects": (present("log1p-precision"), present("pooling-across-channels"))}, False),
        ({"rewrites": (RewriteResult("Elu", "same", time_ratio=3.0),)}, False),
        ({"defects": (present("lost-relu"),)}, True),
        ({"defects": (DefectResult("lost-relu", "untried", stopped=True),)}, True),
        ({"kernels": (KernelResult("Tanh", "float16", "hangs"),)}, True),
        ({"kernels": (KernelResult("Tanh", "float16", "untried"),)}, True),
        ({"rewrites": (RewriteResult("Elu", "wrong"),)}, True),
    ],
)
def test_what_counts_against_a_gpu(results, is_faulty):
    assert bool(render.Faults(measured(**results).measurements).summary) == is_faulty
    assert all(step.id for step in steps(**results))
    assert steps(**results)[-1].title.startswith("Nothing needs fixing") != is_faulty


def test_only_what_the_library_did_not_foresee_is_a_surprise():
    cured, uncured = present("lost-relu", enable_rewrites="absent"), present("lost-relu", enable_rewrites="present")
    assert render.surprises(measured(defects=(cured,), kernels=(KernelResult("Tanh", "float32", "same"),))) == []
    assert render.surprises(measured(defects=(uncured,))) == ["lost-relu"]
    assert render.surprises(dataclasses.replace(measured(defects=(cured,)), plugin="0.5.0")) == ["lost-relu"]
    assert render.surprises(measured(kernels=(KernelResult("Tanh", "float32", "wrong"),))) == ["Tanh"]
    assert render.surprises(measured(beliefs=(BeliefResult("Pack", "refuted"),))) == ["Pack"]


def test_the_verdict_counts_what_could_not_be_tried():
    found = Measurements(defects=(DefectResult("lost-relu", "untried"), DefectResult("ignored-mask", "absent")))
    assert render.verdict(found).summary.endswith("1 probe could not be tried.")


def test_the_line_is_advised_where_it_worked_and_once_for_all_its_defects():
    relu = present("lost-relu", turn_off_remapper="absent", enable_rewrites="absent")
    mask = present("ignored-mask", no_fused_kernel="absent", enable_rewrites="absent")
    assert "enable_rewrites()" in steps(defects=(relu,))[0].snippet
    switch_alone = present("lost-relu", turn_off_remapper="absent", enable_rewrites="present")
    assert "TURN_OFF_REMAPPER" in steps(defects=(switch_alone,))[0].snippet
    both, audit = steps(defects=(relu, mask))
    assert both.title.startswith("For lost-relu, ignored-mask:")
    assert "enable_rewrites()" in both.snippet
    assert audit.snippet == "placement-audit check train.py --target 'my mac.json'"


def test_a_fix_that_failed_or_is_for_the_other_keras_is_never_advised():
    mask = present("ignored-mask", no_fused_kernel="present", enable_rewrites="present")
    assert steps(defects=(mask,))[0].title.startswith("For ignored-mask, no fix worked")


def test_messages_stay_text_in_both_forms():
    target = measured(kernels=(KernelResult("Tanh", "float32", "raises", "a | <b>\x1b[31m"),))
    summary = render.heading(target), list(render.sections(target, None, verbose=False))
    assert "\x1b" not in text.plain(text.section_lines(*summary))
    document = code_review.sections_markdown(*summary)
    assert "| Tanh in float32 | raises | a \\| \\<b\\>" in document
    assert "Apple M2, GPU METAL, macOS 15.1" in document


@pytest.mark.parametrize(
    ("message", "kept"),
    [
        ("at /Users/someone/env/lib/op.cc:12 on /device:GPU:0", "at op.cc:12 on /device:GPU:0"),
        ('File "/Users/some one/My Files/a.py", line 3', 'File "a.py", line 3'),
        ("/job:localhost/replica:0/task:0/device:GPU:0", "/job:localhost/replica:0/task:0/device:GPU:0"),
        ("node Adam/sub_6/ReadVariableOp", "node Adam/sub_6/ReadVariableOp"),
    ],
    ids=["path", "spaces", "device", "node"],
)
def test_paths_are_cut_to_their_last_name(message, kept, monkeypatch):
    monkeypatch.setattr(platform, "node", lambda: "studio.local")
    monkeypatch.setattr(getpass, "getuser", lambda: "someone")
    assert anonymous(message) == kept
    assert anonymous("someone@studio.local, studio") == "…@…, …"


@pytest.mark.parametrize(
    ("machine", "name"),
    [
        ({}, "metal-1.2.0+tf2.18"),
        ({"plugin": "1.3.0", "tensorflow": "2.22"}, "metal-1.2.0+tf2.19"),
        ({"plugin": "1.1.0", "tensorflow": "2.12"}, "metal-1.1.0+tf2.13"),
        ({"plugin": None, "is_cuda_build": True, "has_xla": True}, "cuda+tf2.18"),
        ({"plugin": None}, "None"),
    ],
)
def test_the_nearest_table_is_compared(machine, name):
    assert str(beliefs.shipped_target(dataclasses.replace(MAC, **machine))) == name


def test_each_float_kernel_of_the_plugin_has_a_case_unless_no_layer_emits_it():
    not_emitted = ("Apply", "ScatterNd", "_", "Logical", "Rng", "InTopK", "TruncateDiv", "StatelessRandomUniformInt")
    superseded = {"Concat", "CudnnRNNV2", "CudnnRNNBackpropV2", "Gather", "TopK"}
    superseded |= {"StatelessRandomNormal", "StatelessRandomUniform", "StatelessTruncatedNormal"}
    ops = KernelTable(builtin.lines("plugin", releases.PLUGINS[-1].version)).ops()
    floats = {op for op in ops if kernels.has_kernel(resolve("metal"), op, "float32")}
    assert {op for op in floats - CASES.keys() if not op.startswith(not_emitted)} == superseded


def test_a_series_gives_up_only_after_deaths_in_a_row():
    class Answering:
        def run(self, probe, answer):
            if isinstance(answer, Failure):
                raise answer
            return answer

    series, death, same = Series(Answering()), Failure("killed", died=True), ("same", "")
    answers = [death, same, *[death] * MAX_DEATHS_IN_A_ROW, same]
    found = [series.compare(None, answer)[0] for answer in answers]
    assert found == ["aborts", "same", *["aborts"] * MAX_DEATHS_IN_A_ROW, "untried"]


@pytest.mark.parametrize(
    ("arguments", "printed", "saved"),
    [
        (["-o", "mac.json"], "Apple M2", "{"),
        (["-o", "mac.json", "--format", "markdown"], "## ", "{"),
        (["-o", "report.md"], "", "## "),
        (["--format", "json"], "{", None),
        (["-o", "-"], "{", None),
    ],
)
def test_what_goes_where(arguments, printed, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(command, "selftest", lambda *_: measured(defects=(present("lost-relu"),)))
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, ["selftest", *arguments])
    assert result.exit_code == 1
    assert result.output.startswith(printed or "Wrote")
    assert [path.read_text()[: len(saved)] for path in tmp_path.iterdir()] == [saved] * bool(saved)


@pytest.mark.parametrize("is_writable", [True, False])
def test_the_costs_are_kept_for_this_machine(is_writable, tmp_path, monkeypatch):
    costs = dataclasses.replace(MAC.costs, gpu_launch=1.5e-5, measured=True)
    monkeypatch.setattr(command, "selftest", lambda *_: measured(costs=costs))
    monkeypatch.setenv("PLACEMENT_AUDIT_COSTS", str(tmp_path / "kept"))
    if not is_writable:
        (tmp_path / "kept").touch()
    result = CliRunner().invoke(main, ["selftest"])
    assert (result.exit_code, "verdict: " in result.output) == (0, True)
    assert ("now use the measured costs" if is_writable else "were not kept") in result.output
    assert kept_costs(VERSIONS, MAC.plugin) == (costs if is_writable else None)


@pytest.mark.parametrize(("problem", "said"), [(None, "cannot write"), ("It wrote.", "It wrote.")])
def test_the_sandbox_is_reported_and_a_failed_one_is_a_surprise(problem, said):
    target = measured(beliefs=(beliefs.sandbox(problem),))
    assert said in next(
        each.summary for each in render.sections(target, None, verbose=False) if each.title == "Sandbox"
    )
    assert render.surprises(target) == ["sandbox"] * bool(problem)


@pytest.mark.parametrize("arguments", [["-o", "missing/mac.json"], ["--timeout", "0"]])
def test_bad_options_are_refused_before_any_work(arguments):
    result = CliRunner().invoke(main, ["selftest", *arguments])
    assert result.exit_code == 2
    assert "starting TensorFlow" not in result.output

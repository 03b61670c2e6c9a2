"""What a reader in a hurry sees: the first and last lines, wrong numbers, costs and counts."""

import dataclasses
import re

import pytest

from placement_audit import AuditError, Finding, Report, Suggestion
from placement_audit.codes import Cause
from placement_audit.report import formats
from placement_audit.report.model import PlacedOp, Policy, ProgramStep
from tests.report import samples


def test_wrong_numbers_are_the_verdict_and_open_and_close_the_text():
    report = samples.wrong_numbers()
    lines = str(report).splitlines()
    assert (report.verdict, report.passes, report.wrong_numbers) == ("wrong-numbers", False, (samples.LOST_RELU,))
    assert lines[0].startswith("wrong-numbers: 1 cause") and lines[-1].startswith("wrong-numbers: 1 cause")
    assert lines[2] == "  next: set TURN_OFF_REMAPPER=1"
    assert lines[4:7] == [
        "warning[known-defect]: wrong numbers: The ReLU is skipped, so this layer is linear",
        '  --> train.py:14  layer "dense" (Dense)',
        '   |  x = Dense(8, "relu")(x)',
    ]
    assert report.layers.status.tolist() == ["wrong-numbers", "clean"]


@pytest.mark.parametrize("name", formats.NAMES)
def test_every_format_tells_of_wrong_numbers(name):
    told = re.compile(r"(?<!pa-)wrong-numbers")
    assert told.search(formats.render(samples.wrong_numbers(), name))
    assert not told.search(formats.render(samples.clean(), name))


def test_wrong_numbers_come_before_errors_and_costly_fallbacks_before_cheap_ones():
    cheap, costly = (Finding("cpu-fallback", "", share=share, bytes=size) for share, size in ((0.01, 99), (0.5, 1)))
    error = Finding("missing-kernel", "")
    report = samples.with_findings(cheap, error, costly, samples.LOST_RELU)
    assert report.findings == (samples.LOST_RELU, error, costly, cheap)
    assert [finding.consequence for finding in report.findings] == ["wrong-numbers", "crash", "slow", "slow"]


@pytest.mark.parametrize(
    ("finding", "headline"),
    [
        (Finding("missing-kernel", ""), "fails: 1 cause of wrong numbers, 1 error"),
        (Finding("cpu-fallback", ""), "wrong-numbers: 1 cause of wrong numbers, 1 CPU fallback"),
        (
            dataclasses.replace(samples.LOST_RELU, certain=False),
            "wrong-numbers: 1 cause of wrong numbers, 1 possible cause of wrong numbers",
        ),
    ],
)
def test_only_a_crash_is_worse_than_wrong_numbers(finding, headline):
    assert str(samples.with_findings(samples.LOST_RELU, finding)).splitlines()[0] == headline


@pytest.mark.parametrize(("certain", "verdict"), [(True, "unknown"), (False, "clean"), (None, "clean")])
def test_a_defect_that_can_crash_spoils_the_verdict_where_the_step_meets_it(certain, verdict):
    report = samples.with_findings(Finding("known-defect", "can abort", consequence="crash", certain=certain))
    assert (report.verdict, Policy(strict=False).apply(report).passes) == (verdict, verdict == "clean")


def test_only_turning_strict_off_accepts_wrong_numbers():
    report = samples.with_findings(dataclasses.replace(samples.LOST_RELU, share=0.001))
    assert not Policy(min_share=1).apply(report).passes
    assert formats.render(report, "github").startswith("::error ")
    accepted = Policy(strict=False).apply(report)
    assert (accepted.verdict, accepted.passes) == ("wrong-numbers", True)
    assert Report.from_json(accepted.to_json()) == accepted


@pytest.mark.parametrize(("share", "passes"), [(0.009, True), (0.01, False), (None, False)])
def test_min_share_accepts_only_what_is_known_to_be_below_it(share, passes):
    report = Policy(min_share=0.01).apply(samples.with_findings(Finding("cpu-fallback", "Sin", share=share)))
    assert (report.verdict, report.passes) == ("falls-back", passes)


@pytest.mark.parametrize("share", [5, -0.1, float("nan"), "1%", True])
def test_a_share_outside_zero_to_one_is_refused(share):
    with pytest.raises(AuditError, match="from 0 to 1"):
        Policy(min_share=share)


def test_costs_are_called_estimates():
    report = samples.timed()
    assert "note: estimated cost: 25% of the step's time; 33 kB copied between CPU and GPU in each step" in str(report)
    assert report.layers.seconds.tolist() == [1e-3, 2e-3, 1e-3]
    assert "50%, 25% falling back" in report.to_html()


def test_the_summary_the_drawing_and_the_table_count_alike():
    report = samples.falls_back()
    in_host_memory = PlacedOp("pack", "Pack", "GPU", role="fallback", layer="dense_1", on_host=True)
    shape = PlacedOp("shape", "Pack", "GPU", role="host-work", layer="dense_1", on_host=True)
    seed = PlacedOp("seed", "AddV2", "CPU", role="host-work", layer="dense_1", on_host=True)
    report = dataclasses.replace(report, op_records=(*report.op_records[:-1], in_host_memory, shape, seed))
    assert "7 ops: 4 on the GPU, 2 falling back, 1 other on the CPU" in str(report).splitlines()[-1]
    assert re.findall(r"\d+ ops? falling back", report.to_html()) == ["2 ops falling back"]
    assert (report.layers.fallback_ops.sum(), report.layers.other_cpu_ops.sum()) == (2, 1)


def test_a_step_that_fails_shows_no_device_and_no_bytes():
    report = samples.timed()
    report = dataclasses.replace(report, findings=(*report.findings, Finding("missing-kernel", "")))
    assert report.layers.device.isna().all() and not report.layers.bytes.any()
    assert "Where the time goes" not in report.to_html()


def test_the_targets_caveats_take_one_line_until_asked_for():
    report = samples.with_findings(unchecked=("own", "first", "second"), caveats=("first", "second"))
    assert "unchecked: own\nassumed: first (-v shows 1 more)\n" in str(report)
    assert "unchecked: own\nunchecked: first\nunchecked: second\n" in report.to_text(verbose=True)


def test_a_programs_steps_are_listed():
    steps = (ProgramStep("fit", "train.py:20", "clean"), ProgramStep("predict", "train.py:21", "wrong-numbers"))
    shown = str(samples.with_findings(dataclasses.replace(samples.LOST_RELU, steps=("predict",)), steps=steps))
    assert "  in: predict\n" in shown
    assert "steps:\n  fit      train.py:20  clean\n  predict  train.py:21  wrong-numbers\n" in shown


def test_the_drawing_comes_after_the_warnings_and_before_the_notes():
    report = samples.falls_back()
    page = dataclasses.replace(report, findings=(*report.findings, Finding("small-workload", "tiny"))).to_html()
    assert page.index("Elu runs on the CPU") < page.index("<svg") < page.index("tiny")


def test_the_next_step_is_the_help_that_also_serves_the_other_findings():
    line = Suggestion("add one line")
    relu = dataclasses.replace(samples.LOST_RELU, suggestions=(*samples.LOST_RELU.suggestions, line))
    assert "next: set TURN_OFF" in str(samples.with_findings(relu))
    assert "next: add one line" in str(samples.with_findings(relu, Finding("cpu-fallback", "Elu", suggestions=(line,))))
    einsum = Finding("cpu-fallback", "Einsum", suggestions=(Suggestion("edit your line"), line))
    assert "next: add one line" in str(samples.with_findings(relu, einsum))


def test_the_next_step_mends_what_spoils_the_verdict_before_a_mere_warning():
    loop = Finding("slow-recurrent", "A loop", suggestions=(Suggestion("fuse it"),))
    abort = Finding("known-defect", "It aborts", suggestions=(Suggestion("avoid it"),), certain=True)
    assert "next: avoid it" in str(samples.with_findings(loop, abort))


def test_a_next_step_that_changes_training_says_so():
    finding = Finding("cpu-fallback", "Elu", suggestions=(Suggestion("use relu", effect="changes-training"),))
    assert "next: use relu (this changes training)" in str(samples.with_findings(finding))


def test_a_lost_fused_kernel_and_its_fallback_are_shown_as_one():
    why, layers = ("recurrent_dropout=0.2",), ("lstm", "gru")
    report = samples.with_findings(
        Finding("cpu-fallback", "list ops run on the CPU", layers=layers, cause=Cause("rnn-loop", why)),
        Finding("slow-recurrent", "dropout prevents fusing", layers=layers, cause=Cause("arguments", why)),
    )
    assert str(report).count("warning[") == 1 and "the cause (slow-recurrent): dropout prevents" in str(report)
    assert report.to_text(verbose=True).count("warning[") == 2

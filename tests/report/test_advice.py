"""Which advice comes first, given a report's findings and estimated times. The reports are made by hand."""

import ast
from dataclasses import replace
from pathlib import Path

import pytest

from placement_audit import Finding, Report, Suggestion
from placement_audit.codes import Cause
from placement_audit.fixes.plan import suggest
from placement_audit.program.jobs import StepAudited
from placement_audit.program.merge import merged
from placement_audit.report import advice, formats, summary
from placement_audit.report.model import Rank
from placement_audit.rewrites.proposal import Situation
from placement_audit.targets import defects, resolve
from tests.report import samples

pytestmark = [pytest.mark.tensorflow, pytest.mark.once]

LINE = advice.LINE
SMALL = Finding("small-workload", "The step may run faster on the CPU", suggestions=(advice.HIDE_GPU,))
LOST_RELU = replace(
    samples.LOST_RELU,
    cause=Cause("defect", ("lost-relu",)),
    suggestions=tuple(map(advice.for_fix, reversed(defects.by_name("lost-relu").fixes))),
)
ELU = Finding("cpu-fallback", "Elu runs on the CPU", ("Elu",), share=0.3, left_by_rewrites=False)
LOOP = Finding("slow-recurrent", "A loop", cause=Cause("arguments"))


def advised(*findings, ms=(None, None, None), rewritten=False):
    """`ms` holds the step's time as it is, with the line, and on the CPU."""
    plain, line, cpu = (each and each / 1000 for each in ms)
    report = samples.with_findings(*findings, seconds=plain, seconds_with_rewrites=line, seconds_on_cpu=cpu)
    return suggest(Situation(None, (), None, "train", resolve("metal"), None, rewritten, report))


def ids(holder):
    return [suggestion.id for suggestion in holder.suggestions]


def test_a_finding_sorts_its_suggestions_by_rank_and_keeps_equals_in_order():
    a, b, first, last = (
        Suggestion("a"),
        Suggestion("b"),
        Suggestion("c", rank=Rank.FIRST),
        Suggestion("d", rank=Rank.LAST),
    )
    assert Finding("cpu-fallback", "", suggestions=(last, b, a, b, first)).suggestions == (first, b, a, last)


def test_all_advice_has_an_id():
    without = [
        f"{path.name}:{node.lineno}"
        for path in Path(advice.__file__).parents[1].rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "Suggestion"
        if len(node.args) < 6 and "id" not in [keyword.arg for keyword in node.keywords]
    ]
    assert without == []
    assert all(each.id for each in vars(advice).values() if isinstance(each, Suggestion))


def test_the_line_comes_before_the_environment_variable():
    report = advised(LOST_RELU)
    assert ids(report)[0] == LINE and ids(report).count(LINE) == 1 and "turn-off-remapper" in ids(report)


@pytest.mark.parametrize(
    ("findings", "ms", "expected"),
    [
        ((), (100, 20, 400), [LINE]),
        ((), (100, 90, 400), []),
        ((), (0.9, 0.3, 4), []),
        ((SMALL,), (10, 4, 1), ["hide-gpu", LINE]),
        ((SMALL,), (100, 20, 40), [LINE, "hide-gpu"]),
        ((LOOP,), (100, 20, 400), [LINE]),
    ],
)
def test_what_makes_a_clean_step_faster(findings, ms, expected):
    report = advised(*findings, ms=ms)
    assert ids(report) == expected
    assert summary.next_step(report).startswith(report.suggestions[0].title if expected else "")
    assert all(str(report).count(each.snippet.splitlines()[-1]) == 1 for each in report.suggestions)
    assert Report.from_json(report.to_json()) == report


def test_where_the_cpu_is_fastest_the_next_step_still_names_the_cure_for_the_gpu():
    report = advised(LOST_RELU, SMALL, ms=(10, 4, 1))
    assert ids(report)[:2] == ["hide-gpu", LINE]
    assert "; to stay on the GPU, add one line" in summary.next_step(report)
    assert "set_visible_devices" in report.to_html() and "set_visible_devices" in formats.render(report, "markdown")


def test_a_fix_that_was_verified_stays_the_first_suggestion():
    checked = replace(ELU, suggestions=(Suggestion("use this", verified=True, id="checked"),))
    assert ids(samples.with_findings(checked, advice=(advice.FASTER_ON_CPU,))) == ["checked", "hide-gpu"]


def test_a_line_that_costs_time_is_advised_only_for_the_numbers():
    assert LINE not in ids(advised(ELU, ms=(10, 30, 100)))
    assert ids(advised(ELU, LOST_RELU, ms=(10, 30, 100)))[0] == LINE


def test_nothing_promises_to_fix_a_fallback_that_the_plan_leaves():
    report = advised(replace(ELU, left_by_rewrites=True), ms=(100, 20, 400))
    (finding,) = report.findings
    assert LINE not in ids(finding) and ids(finding)[0] != "equivalent-ops" and ids(finding)[-1] == "equivalent-ops"
    assert summary.next_step(report) == advice.FASTER_WITH_LINE.title


def test_replacing_an_op_that_the_line_left_on_the_cpu_comes_last():
    assert ids(advised(replace(ELU, left_by_rewrites=None), rewritten=True)) == ["measure", "equivalent-ops"]


def test_a_step_that_has_the_line_is_not_told_to_add_it():
    assert LINE not in ids(advised(ELU, LOST_RELU, LOOP, ms=(100, 20, 400), rewritten=True))


@pytest.mark.parametrize("name", formats.NAMES)
def test_every_format_has_the_three_times(name):
    written = formats.render(advised(ms=(12, 11, 340)), name)
    if name in ("json", "graphml"):
        assert all(f"{seconds}" in written for seconds in (0.012, 0.011, 0.34))
    else:
        said = "estimated 12 ms a step; 11 ms with enable_rewrites(); 340 ms on the CPU alone"
        assert said in written.replace("\\_", "_")


def test_a_step_that_fails_has_no_time_of_its_own():
    report = advised(Finding("missing-kernel", ""), ms=(12, 11, 340))
    assert summary.estimate(report) == "estimated 11 ms a step with enable_rewrites(); 340 ms on the CPU alone"


def program(**steps):
    kinds = {"fit": "train", "tune": "train", "predict": "predict"}
    return merged([StepAudited(name, report, kinds[name], None, name) for name, report in steps.items()]).report


def test_a_program_is_told_to_hide_the_gpu_only_if_its_training_and_all_its_steps_together_gain():
    small, large = advised(SMALL, ms=(20, 19, 1)), advised(ms=(15, 14, 300))
    assert program(fit=small, predict=advised(ms=(2, 2, 3))).advice == (advice.FASTER_ON_CPU,)
    assert not program(fit=small, predict=large).advice
    assert not program(fit=large, predict=small).advice and not program(fit=small, tune=large).advice
    assert "estimated 20 ms" in str(program(fit=large, predict=small))


def test_a_program_is_told_of_the_line_once():
    report = program(fit=advised(ELU, ms=(100, 20, 400)), predict=advised(LOST_RELU))
    (line,) = (each for each in report.suggestions if each.id == LINE)
    assert "fixes 2 of these findings" in line.title


def test_on_a_mac_the_last_line_points_to_compare():
    on_mac, on_cuda = (samples.with_findings(target=name) for name in ("live-metal-1.2.0+tf2.19", "cuda+tf2.19"))
    assert str(on_mac).endswith("`placement-audit compare` shows whether you get the CPU's numbers")
    assert "compare" not in str(on_cuda)

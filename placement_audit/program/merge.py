"""Merge the reports on a program's steps into one, in which each cause is one finding."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from placement_audit.codes import MAX_NEGLIGIBLE_SHARE, VERDICTS, kind_of
from placement_audit.graph.trace import LayerInfo
from placement_audit.program.jobs import FoundAcrossSteps, StepAudited
from placement_audit.report import advice
from placement_audit.report.model import Finding, ProgramStep, Rank, Report, Suggestion
from placement_audit.support.iterables import unique


class ProgramReport(NamedTuple):
    report: Report
    first_fit: str  # its subject, under which a baseline keeps the program's findings
    layers: tuple[LayerInfo, ...]  # of all steps


def distinct(steps: Sequence[StepAudited]) -> list[StepAudited]:
    """Without repeats, each under a name of its own. A step that `--step` derived counts only if no other is there."""
    by_identity: dict[object, StepAudited] = {}
    for step in [step for step in steps if not step.is_derived] or steps:
        by_identity.setdefault(step.identity, step)
    counts: Counter[str] = Counter()
    named = []
    for step in by_identity.values():
        counts[step.name] += 1
        named.append(replace(step, name=f"{step.name} #{counts[step.name]}") if counts[step.name] > 1 else step)
    return named


def merged(steps: Sequence[StepAudited], across: Sequence[FoundAcrossSteps] = ()) -> ProgramReport:
    """The ops, layers and times in the report are those of one step: the worst, and among equals the first `fit`."""
    identities = {step.identity for step in steps}
    across = [  # `--step` may have left a finding's step out, and only a defect goes with its step
        each if each.identity in identities or _is_defect(each) else replace(each, identity=steps[0].identity)
        for each in across
    ]
    steps = [_with(step, across) for step in steps]
    shown = min(steps, key=lambda step: (VERDICTS.index(step.report.verdict), not step.is_fit, step.kind != "train"))
    findings: list[Finding] = []
    for step in sorted(steps, key=lambda step: step is not shown):
        earlier = dict(enumerate(findings))  # those of one step are distinct already
        for finding in step.report.findings:
            finding = replace(finding, steps=(step.name,))
            finding = finding if step is shown else replace(finding, ops=(), chain=())
            same = next((index for index, other in earlier.items() if _is_same_cause(other, finding)), None)
            if same is None:
                findings.append(finding)
            else:
                findings[same] = _joined(findings[same], finding)
    order, findings = [step.name for step in steps], _with_one_line(findings)
    report = replace(
        shown.report,
        findings=tuple(replace(f, steps=tuple(sorted(f.steps, key=order.index))) for f in findings),
        unchecked=unique(text for step in steps for text in step.report.unchecked),
        caveats=unique(text for step in steps for text in step.report.caveats),
        judged=all(step.report.judged for step in steps),
        steps=tuple(ProgramStep(step.name, step.source, step.report.verdict, step.report.seconds) for step in steps),
        advice=_advice(steps, findings),
    )
    first_fit = next((step for step in steps if step.is_fit or step.is_derived), steps[0])
    layers = {layer.name: layer for step in (*steps, first_fit) for layer in step.report.layer_records}
    return ProgramReport(report, first_fit.report.subject, tuple(layers.values()))


def _with_one_line(findings: Sequence[Finding]) -> list[Finding]:
    """Each step counted the findings that `enable_rewrites()` fixes in it; count those of the program."""

    def is_fix(suggestion: Suggestion) -> bool:
        return suggestion.id == advice.LINE and suggestion.rank == Rank.LINE and suggestion != advice.FASTER_WITH_LINE

    title = advice.title_of_line(sum(any(map(is_fix, finding.suggestions)) for finding in findings))
    return [
        replace(f, suggestions=tuple(replace(each, title=title) if is_fix(each) else each for each in f.suggestions))
        for f in findings
    ]


def _advice(steps: Sequence[StepAudited], findings: Sequence[Finding]) -> tuple[Suggestion, ...]:
    """Hiding the GPU and the line hold for the whole process, so the longest training step decides on those."""
    training = [step.report for step in steps if step.kind == "train"] or [step.report for step in steps]
    longest = max(training, key=lambda report: max(report.seconds or 0, report.seconds_on_cpu or 0))
    has_line = any(each.id == advice.LINE for finding in findings for each in finding.suggestions)
    by_id = {each.id: each for each in longest.advice if each.id != advice.LINE or not has_line}
    if sum((step.report.seconds_on_cpu or 0) - (step.report.seconds or 0) for step in steps) > 0:
        by_id.pop(advice.HIDE_GPU.id, None)  # as when a large model makes the features that a small one learns from
    for each in (each for step in steps for each in step.report.advice):
        if each.id not in (advice.HIDE_GPU.id, advice.LINE):
            by_id.setdefault(each.id, each)
    return tuple(by_id.values())


def _with(step: StepAudited, across: Sequence[FoundAcrossSteps]) -> StepAudited:
    """Add the step's findings among these. Each replaces the step's own with the same cause; a defect, any step's."""
    found = [each.finding for each in across if each.identity == step.identity]
    settled = {each.finding.cause for each in across if each.finding in found or _is_defect(each)}
    kept = [finding for finding in step.report.findings if finding.cause not in settled]
    return replace(step, report=replace(step.report, findings=(*kept, *found)))


def _is_defect(found: FoundAcrossSteps) -> bool:
    return kind_of(found.finding.cause) == "defect"


def _is_same_cause(one: Finding, other: Finding) -> bool:
    """Training has an op and its gradient where inference has the op alone, so the ops need only overlap."""
    if (one.code, one.consequence) != (other.code, other.consequence):
        return False
    if one.severity == "note":
        return one.cause == other.cause
    if one.cause != other.cause and one.code != "cpu-fallback":
        return False
    if one.source is other.source is None or _was_loaded(one) or _was_loaded(other):
        shares_a_place = one.layers == other.layers or bool(set(one.layers) & set(other.layers))
    else:
        shares_a_place = one.source == other.source
    return bool(shares_a_place and (one.op_types == other.op_types or set(one.op_types) & set(other.op_types)))


def _was_loaded(finding: Finding) -> bool:
    """Whether its layers point at the line that loaded them, so that only their names tell which they are."""
    return bool(finding.layers) and "load_model(" in (finding.source_line or "")


def _joined(one: Finding, other: Finding) -> Finding:
    """Worded as the one that names more ops, with the larger of their shares."""
    steps = unique((*one.steps, *other.steps))
    if one.severity == "note":
        return replace(one, steps=steps)
    costs_more = one.op_types == other.op_types and (other.share or 0) > max(one.share or 0, MAX_NEGLIGIBLE_SHARE)
    is_wider = set(other.op_types) > set(one.op_types) or (costs_more and (one.share or 0) < MAX_NEGLIGIBLE_SHARE)
    is_wider = is_wider if one.certain == other.certain else bool(other.certain)
    located = other if _was_loaded(one) else one
    shares = (one.share, other.share)
    return replace(
        other if is_wider else one,
        source=located.source,
        source_line=located.source_line,
        ops=one.ops,
        chain=one.chain,
        steps=steps,
        certain=one.certain or other.certain,
        op_types=tuple(sorted({*one.op_types, *other.op_types})),
        layers=unique((*one.layers, *other.layers)),
        variables=unique((*one.variables, *other.variables)),
        share=None if None in shares else max(share or 0 for share in shares),
    )

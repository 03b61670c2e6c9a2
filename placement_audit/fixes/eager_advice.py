"""Advise putting an eager step in a `tf.function`, where `enable_rewrites()` reaches it, and estimate the gain."""

from __future__ import annotations

from dataclasses import replace

from placement_audit.codes import Cause
from placement_audit.compat import devices
from placement_audit.compat.tensorflow import tf
from placement_audit.fixes.eager_edits import EagerCode, Edit, edit_for
from placement_audit.fixes.line_edits import line_at, where, with_arguments
from placement_audit.graph.trace import Trace
from placement_audit.predict import pipeline
from placement_audit.predict.rules.context import listed, subject
from placement_audit.report import advice
from placement_audit.report.model import Finding, Rank, Report, Suggestion
from placement_audit.rewrites.proposal import remains
from placement_audit.support import phrases
from placement_audit.support.iterables import unique
from placement_audit.targets import Target
from placement_audit.transforms.gate import as_rewritten, enabled
from placement_audit.transforms.selection import is_metal

TF_FUNCTION = "tf-function"  # the id of this advice


def advise(report: Report, traced: Trace, target: Target, code: EagerCode | None) -> Report:
    """`code` is there for a step that was recorded as it ran. A single call gets advice only for a fallback."""
    loop = code.loop() if code else None
    if code and not (loop or code.gradient_lines or report.fallbacks):
        return replace(report, advice=())
    graph = replace(traced, eager=False, rewrites=None, grappler=devices.grappler_options())
    after = pipeline.predict(as_rewritten(graph, target, True), target)
    adds_line = is_metal(target) and not enabled()
    edit = _edit(traced, target, code, phrases.ADDED_LINE * adds_line)
    suggestion = _suggestion(report, after, traced, edit, code, adds_line=adds_line)
    by_hand = _suggestion(report, after, traced, None, code, adds_line=adds_line)
    by_hand = replace(by_hand, id=f"{TF_FUNCTION}-by-hand", rank=Rank.OTHER)

    def helped(finding: Finding) -> Finding:
        if finding.consequence != "slow":
            return finding
        others = tuple(each for each in finding.suggestions if each.id != advice.LINE)
        if edit and not edit.is_whole and not finding.layers:
            return replace(finding, suggestions=others if remains(finding, after) else (by_hand,))
        return replace(finding, suggestions=(suggestion, *(others if remains(finding, after) else ())))

    findings = _as_one([helped(finding) for finding in report.findings], loop or (code and code.source()) or None)
    is_given = any(suggestion in finding.suggestions for finding in findings)
    trains = bool(code.gradient_lines) if code else traced.step != "predict"
    for_step = () if is_given else (suggestion if trains else replace(suggestion, rank=Rank.OTHER),)
    return replace(report, findings=tuple(findings), advice=for_step, seconds_with_rewrites=None)


def _edit(traced: Trace, target: Target, code: EagerCode | None, line: str) -> Edit | None:
    """`line` comes with each edit: in a graph, the plugin's pass may drop a ReLU that it left alone eagerly."""
    if traced.value_read_at:
        return None
    if tf.config.functions_run_eagerly():
        switch = "import tensorflow as tf\ntf.config.run_functions_eagerly(False)  # where it is now True"
        return Edit(f"{line}\n{switch}".lstrip())
    if code is not None:
        return edit_for(code, line, target)
    source = traced.compile_source or ""
    if edited := with_arguments(line_at(source), "compile", {"run_eagerly": "False"}, ["compile"]):
        return Edit("\n".join(filter(None, (where("in place of", source), line, edited))))
    return Edit(f"{line}\nmodel.run_eagerly = False  # right after compile".lstrip())


def _suggestion(
    before: Report, after: Report, traced: Trace, edit: Edit | None, code: EagerCode | None, *, adds_line: bool
) -> Suggestion:
    at = f" at {phrases.place(source)}" if code and (source := code.source()) else ""
    what = "the model's call" if edit and not edit.is_whole else "the eager step"
    how = "with `enable_rewrites()` on" if adds_line else ""
    if traced.value_read_at:
        catch = f"First take out what reads a tensor's value in Python, as at {phrases.place(traced.value_read_at)}."
    elif edit is None:
        catch = "First move out its Python code that must run at every step."
    else:
        catch = "Python code in a tf.function runs only while it is traced."
    gain = _gain(before, after, is_whole=edit is None or edit.is_whole)
    return Suggestion(
        ", ".join(filter(None, (f"put {what}{at} in a tf.function", how))),
        edit.snippet if edit else "",
        detail=f"Its ops now start one by one, and none is rewritten or fused. {gain}{catch}",
        id=TF_FUNCTION,
        rank=Rank.FIRST,
    )


def _gain(before: Report, after: Report, *, is_whole: bool) -> str:
    """If only the models are compiled, only their share of the step gains."""
    total = sum(op.seconds or 0 for op in before.op_records)
    if before.seconds is None or after.seconds is None or after.seconds >= before.seconds or not total:
        return ""
    in_models = sum(op.seconds or 0 for op in before.op_records if op.layer and op.phase != "optimizer")
    seconds = before.seconds - (before.seconds - after.seconds) * (1 if is_whole else in_models / total)
    return f"A step is estimated to take {phrases.duration(seconds)} in place of {phrases.duration(before.seconds)}. "


def _as_one(findings: list[Finding], source: str | None) -> list[Finding]:
    """The fallbacks on the step's own lines become one finding. A layer's stay apart, since other steps share them."""
    own = [finding for finding in findings if finding.code == "cpu-fallback" and not finding.layers]
    if len(own) < 2:
        return findings
    op_types = tuple(sorted({op for finding in own for op in finding.op_types}))
    shares = [finding.share for finding in own]
    one = Finding(
        "cpu-fallback",
        f"{subject(op_types, 'runs', 'run')} on the CPU, in a step that runs eagerly",
        op_types,
        unique(op for finding in own for op in finding.ops),
        source=source or own[0].source,
        notes=unique(f"{listed(each.op_types)} at {phrases.place(each.source)}" for each in own if each.source),
        suggestions=unique(suggestion for finding in own for suggestion in finding.suggestions),
        bytes=sum(finding.bytes for finding in own),
        share=None if None in shares else sum(share or 0 for share in shares),
        cause=Cause("eager"),
    )
    return [pipeline.with_source_line(one), *(finding for finding in findings if finding not in own)]

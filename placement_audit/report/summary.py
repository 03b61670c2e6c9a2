"""What sums a report up in every format: its verdict, what to do next, and tables of its ops and layers."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from placement_audit.graph.trace import LayerInfo
from placement_audit.report.records import (
    FindingRecord,
    PlacedOp,
    ProgramStep,
    Rank,
    ReportRecord,
    SuggestionRecord,
    best_first,
)
from placement_audit.support.iterables import grouped, unique
from placement_audit.support.phrases import count, duration, join_truncated, percent, place, size
from placement_audit.targets import live

_BASES = {
    "predicted": "predicted",
    "observed": "observed in a real run",
    "log": "read from a log",
    "environment": "read from the environment",
}


def title(report: ReportRecord) -> str:
    return " on ".join(filter(None, (report.subject, report.target)))


def basis(report: ReportRecord) -> str:
    return _BASES[report.basis]


def wrong_numbers(report: ReportRecord) -> list[FindingRecord]:
    return [finding for finding in report.findings if finding.verdict == "wrong-numbers"]


def outcome(report: ReportRecord) -> str:
    """What the verdict means, in a few words."""
    codes = Counter(finding.code for finding in report.findings)
    possible = sum(finding.certain is False for finding in wrong_numbers(report))
    wrong = len(wrong_numbers(report)) - possible
    risks = sum(finding.code == "known-defect" and finding.verdict == "unknown" for finding in report.findings)
    errors = sum(finding.severity == "error" for finding in report.findings)
    parts = [
        wrong and f"{count(wrong, 'cause')} of wrong numbers",
        possible and f"{count(possible, 'possible cause')} of wrong numbers",
        errors and count(errors, "error"),
        codes["cpu-fallback"] and count(codes["cpu-fallback"], "CPU fallback"),
        risks and f"{count(risks, 'defect')} that can crash it",
        codes["unknown-op"] and f"{count(codes['unknown-op'], 'finding')} that could not be judged",
        codes["no-gpu"] and "no GPU is visible",
        not report.judged and report.verdict == "unknown" and "too little is known to call it clean",
    ]
    if report.verdict == "clean":
        whole_step = report.basis in ("predicted", "observed")
        parts.append("no conflict and no CPU fallback" if whole_step else "nothing found that stops the GPU")
    said = ", ".join(part for part in parts if isinstance(part, str))
    accepted = sum(bool(finding.accepted) for finding in report.findings)
    return f"{said} ({'all' if report.passes else accepted} accepted)" if accepted else said


def headline(report: ReportRecord) -> str:
    return f"{report.verdict}: {outcome(report)}"


def times(report: ReportRecord) -> dict[str, float | None]:
    """The estimates of a step's time, by their keys in the formats that programs read."""
    return {name: getattr(report, name) for name in ("seconds", "seconds_on_cpu", "seconds_with_rewrites")}


def estimate(report: ReportRecord) -> str:
    """Such as "estimated 12 ms a step; 5.0 ms with enable_rewrites(); 1.0 ms on the CPU alone"."""
    ways = (
        (None if never_runs(report) else report.seconds, ""),
        (report.seconds_with_rewrites, " with enable_rewrites()"),
        (report.seconds_on_cpu, " on the CPU alone"),
    )
    known = [(duration(seconds), way) for seconds, way in ways if seconds is not None]
    return "; ".join(f"{time}{way}" if at else f"estimated {time} a step{way}" for at, (time, way) in enumerate(known))


def next_step(report: ReportRecord) -> str:
    """The one thing to do now: mend the worst finding, unless advice for the whole step gains more."""
    serious = (finding for finding in report.findings if finding.severity != "note" and not finding.accepted)
    worst = max(serious, key=lambda finding: finding.blocking, default=None)
    if worst is None and not report.judged:
        return "see what could not be checked, below"
    helps = best_first(report.advice) if worst is None else _helps_for(worst, report)
    if not helps:
        return f"read `placement-audit explain {worst.code}`" if worst else ""
    first, *rest = (f"{s.title} (this changes training)" if s.effect == "changes-training" else s.title for s in helps)
    return f"{first}; to stay on the GPU, {rest[0]}" if rest and helps[0].id == "hide-gpu" else first


def _helps_for(worst: FindingRecord, report: ReportRecord) -> tuple[SuggestionRecord, ...]:
    """Its first help, or one of its others that serves more findings; and the step's advice that may go before."""
    for_step = [each for each in report.advice if each.rank == Rank.FIRST or worst.consequence == "slow"]
    usable = [each for each in worst.suggestions if each.rank != Rank.LAST] or worst.suggestions
    if not usable:
        return best_first(for_step)
    # An audit's help has the added line first or second. In a log, the second may be to give up the GPU.
    depth = 2 if report.basis in ("predicted", "observed") else 1
    served = Counter(each for f in report.findings if f is not worst for each in f.suggestions[:depth])
    shared = (each for each in usable if served[each] > served[usable[0]] and each.effect != "changes-training")
    best = usable[0] if usable[0].rank in (Rank.FIRST, Rank.LINE) else next(shared, usable[0])
    return best_first([best, *for_step])


def further_advice(report: ReportRecord) -> list[SuggestionRecord]:
    """The advice for the whole step that no finding shows in full."""
    shown = {finding.suggestions[0].id for finding in report.findings if finding.suggestions and not finding.accepted}
    return [each for each in report.advice if each.id not in shown]


def how_to_confirm(report: ReportRecord) -> str:
    """On a Mac with the plugin, the command that runs what this report only reasons about."""
    if report.basis not in ("predicted", "observed") or report.verdict == "fails" or "metal-" not in report.target:
        return ""
    is_on_mac = report.target.startswith("live-") or live.installed_version("tensorflow-metal")
    return "`placement-audit compare` shows whether you get the CPU's numbers" if is_on_mac else ""


def by_prominence(report: ReportRecord) -> tuple[list[FindingRecord], list[FindingRecord], list[FindingRecord]]:
    """The findings that a short form shows in full, those that are accepted, and the host work."""
    accepted = [finding for finding in report.findings if finding.accepted]
    host_work = [finding for finding in report.findings if not finding.accepted and finding.code == "host-work"]
    others = [finding for finding in report.findings if not finding.accepted and finding.code != "host-work"]
    return one_for_each_cause(others), accepted, host_work


def one_for_each_cause(findings: Sequence[FindingRecord]) -> list[FindingRecord]:
    """Show a layer's lost fused kernel inside the fallback that it causes. A report keeps both, for `allow`."""
    causes = {f.cause.details: f for f in findings if f.code == "slow-recurrent" and f.cause and f.cause.details}
    shown, explained = [], set()
    for finding in findings:
        reason = causes.get(finding.cause.details) if finding.cause and finding.cause.kind == "rnn-loop" else None
        if reason is not None and set(reason.layers) <= set(finding.layers):
            explained.add(reason)
            notes = (f"the cause (slow-recurrent): {reason.message}", *finding.notes)
            suggestions = finding.suggestions + reason.suggestions
            finding = dataclasses.replace(finding, notes=notes, suggestions=suggestions)
        shown.append(finding)
    return [finding for finding in shown if finding.code != "slow-recurrent" or finding not in explained]


def step_row(step: ProgramStep) -> tuple[str, str, str, str]:
    time = f"estimated {duration(step.seconds)}" if step.seconds is not None and step.verdict != "fails" else ""
    return step.name, place(step.source) if step.source else "", step.verdict, time


def never_runs(report: ReportRecord) -> bool:
    """Whether the step raises, so that its ops have no device, cost or time to show."""
    return report.verdict == "fails" and report.basis == "predicted"


def op_totals(report: ReportRecord) -> str:
    """Such as "412 ops: 400 on the GPU, 2 falling back, 10 others on the CPU". The table of layers counts alike."""
    total = count(len(report.op_records), "op")
    if not report.op_records or never_runs(report):
        return total if report.op_records else ""
    places = Counter("fallback" if op.role == "fallback" else op.device for op in report.op_records)
    fallbacks, on_cpu = places.pop("fallback", 0), places.pop("CPU", 0)
    shares = [
        *(f"{number:,} on the {device}" for device, number in sorted(places.items()) if device),
        fallbacks and f"{fallbacks:,} falling back",
        on_cpu and f"{count(on_cpu, 'other') if fallbacks else f'{on_cpu:,}'} on the CPU",
    ]
    return f"{total}: {', '.join(share for share in shares if isinstance(share, str))}".rstrip(": ")


# Worst first.
STATUSES = ("wrong-numbers", "fails", "falls-back", "unknown", "warning", "clean")
_ROLE_STATUSES = {"conflict": "fails", "fallback": "falls-back", "unknown": "unknown"}
_PHASE_NAMES = {"input": "input pipeline", "backward": "gradients", "metric": "metrics", "forward": "other code"}


class LayerRow(NamedTuple):
    name: str
    kind: str
    device: str | None  # where it computes: "GPU", "CPU", "mixed", or None with no ops or in a step that fails
    status: str
    ops: int
    host_ops: int  # those that compute on the CPU or in host memory, be it a fallback or host work
    bytes: int  # estimate of what crosses in one step; a loop of unknown length counts once
    codes: tuple[str, ...]
    source: str | None
    fallback_ops: int
    other_cpu_ops: int
    seconds: float | None  # estimate of its time in one step

    @property
    def figures(self) -> tuple[str, ...]:
        """As the tables show them, with nothing for a zero."""
        counts = (f"{number:,}" if number else "" for number in (self.ops, self.fallback_ops, self.other_cpu_ops))
        return *counts, size(self.bytes) if self.bytes else "", duration(self.seconds) if self.seconds else ""


def phase_name(op: PlacedOp) -> str:
    """What the views call the part of the step that an op in no layer belongs to."""
    phase = op.phase or "forward"
    return _PHASE_NAMES.get(phase, phase)


def runs_on_host(op: PlacedOp) -> bool:
    return op.on_host or op.device == "CPU"


def best_status(report: ReportRecord) -> str:
    """With no GPU, or too little to go on, a layer without findings has not been shown to be clean."""
    return "unknown" if not report.judged or any(finding.code == "no-gpu" for finding in report.findings) else "clean"


def layer_rows(report: ReportRecord) -> list[LayerRow]:
    ops = {each[0].layer: each for each in grouped(report.op_records, lambda op: op.layer)}
    findings: dict[str, list[FindingRecord]] = defaultdict(list)
    for finding in report.findings:
        for name in finding.layers:
            findings[name].append(finding)
    layers = {layer.name: layer for layer in report.layer_records}
    layers.update({name: LayerInfo(name, "") for name in (*ops, *findings) if name is not None and name not in layers})
    best, runs = best_status(report), not never_runs(report)
    return [summarise(layer, ops.get(name, ()), findings[name], best, runs=runs) for name, layer in layers.items()]


def summarise(
    layer: LayerInfo, ops: Sequence[PlacedOp], findings: Sequence[FindingRecord], best: str, *, runs: bool
) -> LayerRow:
    """One row. In a step that never `runs`, nothing is on a device, and nothing is copied."""
    ran = ops if runs else ()
    statuses = {best, *(_ROLE_STATUSES.get(op.role, best) for op in ops)}
    statuses |= {"warning" if (f.verdict, f.severity) == ("clean", "warning") else f.verdict for f in findings}
    return LayerRow(
        name=layer.name,
        kind=layer.kind,
        device=_device(ran),
        status=min(statuses, key=STATUSES.index),
        ops=len(ops),
        host_ops=sum(runs_on_host(op) and op.role != "plumbing" for op in ran),
        bytes=sum(op.bytes * (op.repeats or 1) for op in ran),
        codes=unique(finding.code for finding in findings),
        source=layer.source or next((op.source for op in ops if op.source), None),
        fallback_ops=sum(op.role == "fallback" for op in ran),
        other_cpu_ops=sum(op.role != "fallback" and op.device == "CPU" for op in ran),
        seconds=_seconds(ran),
    )


def _seconds(ops: Sequence[PlacedOp]) -> float | None:
    known = [op.seconds for op in ops if op.seconds is not None]
    return sum(known) if known else None


class TimeRow(NamedTuple):
    name: str  # a layer, or a part of the step that is in none
    share: float  # of the step's time
    fallback_share: float  # the part of `share` that its fallbacks take


def time_rows(report: ReportRecord) -> list[TimeRow]:
    """Where the step's estimated time goes, the largest part first."""
    total, rows = _seconds(report.op_records), []
    if not total or never_runs(report):
        return []
    for ops in grouped(report.op_records, lambda op: (op.layer, op.layer or phase_name(op))):
        if seconds := _seconds(ops):
            falling_back = _seconds([op for op in ops if op.role == "fallback"]) or 0
            rows.append(TimeRow(ops[0].layer or phase_name(ops[0]), seconds / total, falling_back / total))
    return sorted(rows, key=lambda row: -row.share)


def _device(ops: Sequence[PlacedOp]) -> str | None:
    """Judged by real computation where there is any: a seed counter on the CPU does not make a layer mixed."""
    computing = (
        [op for op in ops if op.role not in ("plumbing", "host-work")]
        or [op for op in ops if op.role == "host-work" and op.bytes]
        or ops
    )
    return one_device({"CPU" if runs_on_host(op) and op.role != "plumbing" else op.device for op in computing})


def one_device(devices: set[str]) -> str | None:
    return "mixed" if len(devices) > 1 else next(iter(devices), None)


_EFFECTS = {"same": "same results", "changes-training": "changes training", "unknown": ""}


def layers_of(finding: FindingRecord, kinds: Mapping[str, str], most: int | None) -> str:
    """Such as `layer "embedding" (Embedding)`."""
    if not finding.layers:
        return ""
    classes = {kinds.get(name) for name in finding.layers}
    shared = classes.pop() if len(classes) == 1 else None
    names = join_truncated([f'"{name}"' for name in finding.layers], most)
    return f"{'layer' if len(finding.layers) == 1 else 'layers'} {names}{f' ({shared})' if shared else ''}"


class Names:
    """What a report knows about the layers, nodes and steps that its findings name."""

    def __init__(self, report: ReportRecord | None = None) -> None:
        self.kinds = {layer.name: layer.kind for layer in report.layer_records} if report else {}
        self.ops = {op.name: op for op in report.op_records} if report else {}
        self._step_count = len(report.steps) if report else 0

    def notes_of(self, finding: FindingRecord, *, chain: bool = True) -> list[str]:
        """A finding's notes, followed by its chain, its culprits and its cost."""
        notes = list(finding.notes)
        links = [self.ops[name].op if name in self.ops else name for name in finding.chain[1:]]
        if links and chain:
            start = finding.variables[0] if len(finding.variables) == 1 else finding.chain[0]
            notes.append(f"tied together by: {' → '.join([start, *links])}")
        said = " ".join([finding.message, *notes, *links])
        if finding.consequence != "wrong-numbers" and not all(op_type in said for op_type in finding.op_types):
            notes.append(f"ops: {', '.join(finding.op_types)}")
        costs = [f"{percent(finding.share)} of the step's time"] if finding.share is not None else []
        costs += [f"{size(finding.bytes)} copied between CPU and GPU in each step"] if finding.bytes else []
        return [*notes, f"estimated cost: {'; '.join(costs)}"] if costs else notes

    def steps_of(self, finding: FindingRecord) -> str:
        """Which of a program's steps have the finding. Empty where the program has only one."""
        if len(finding.steps) == self._step_count > 2:
            return f"all {self._step_count} steps"
        return join_truncated(finding.steps, 3) if self._step_count > 1 else ""


def message_of(finding: FindingRecord) -> str:
    return f"{finding.message} ({acceptance(finding)})" if finding.accepted else finding.message


def label_of(finding: FindingRecord) -> str:
    """The severity, unless the finding is about wrong numbers, which "warning" would undersell."""
    return "wrong numbers" if finding.consequence == "wrong-numbers" else finding.severity


def verification_label(suggestion: SuggestionRecord) -> str:
    """How far a suggestion can be trusted."""
    return ", ".join(filter(None, ("verified" if suggestion.verified else "", _EFFECTS[suggestion.effect])))


def acceptance(finding: FindingRecord) -> str:
    reasons = {"allow": "allowed", "min-share": "below the minimum share", "no-strict": "strict is off"}
    return reasons.get(finding.accepted or "", f"in the {finding.accepted}")

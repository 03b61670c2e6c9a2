"""What a report holds. The formats read these records, and `model` gives them their public names and their views."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeVar

from placement_audit.codes import CODES, VERDICTS, Cause, Code, Consequence, Severity, Verdict
from placement_audit.graph.trace import LayerInfo, Phase, Role
from placement_audit.support import phrases
from placement_audit.support.iterables import unique


class PlacedOp(NamedTuple):
    name: str
    op: str
    device: str  # "GPU" or "CPU", as TensorFlow's log would say
    supported: tuple[str, ...] = ()  # device types with a kernel for this node's dtypes
    role: Role = "compute"
    layer: str | None = None
    source: str | None = None  # "path:line"
    group: int | None = None  # ops that share a number must share a device
    phase: Phase | None = None
    dtype: str | None = None
    on_host: bool = False  # on the CPU, or logged on the GPU with all its data in host memory
    bytes: int = 0  # estimate of what crosses between host and device each time that a host op runs
    repeats: int | None = 1  # runs per step; None in a loop of unknown length
    function: str | None = None  # the call whose body this op is in, where that body is placed on its own
    observed: str | None = None  # the device in a real run
    seconds: float | None = None  # estimate of its time in one step, with its repeats and its copies between devices


class Edge(NamedTuple):
    tail: str
    head: str
    kind: Literal["data", "control", "resource", "colocation"] = "data"
    dtype: str | None = None
    shape: tuple[int | None, ...] | None = None
    bytes: int = 0  # estimate of the tensor's size


Effect = Literal["same", "changes-training", "unknown"]


class Rank(enum.IntEnum):
    """Where a suggestion stands among others. Equals keep the order in which they were made."""

    FIRST = 10  # it gains more than any other can, as hiding the GPU does for a small model
    EDIT = 20  # an edit of the user's own line that keeps the numbers
    LINE = 30  # `enable_rewrites()`
    REWRITE = 40  # a changed copy of the model
    OTHER = 50
    LAST = 60  # it is estimated to be slower, or needs an upgrade first


@dataclass(frozen=True)
class SuggestionRecord:
    title: str
    snippet: str = ""
    verified: bool = False
    effect: Effect = "unknown"
    detail: str = ""  # its cost, and what verification found
    id: str = ""  # which advice this is, whatever its wording; empty in a report that was stored without
    rank: int = Rank.OTHER


_Suggestion = TypeVar("_Suggestion", bound=SuggestionRecord)


def best_first(suggestions: Iterable[_Suggestion]) -> tuple[_Suggestion, ...]:
    """Each once. All advice is put in order here."""
    return tuple(sorted(dict.fromkeys(suggestions), key=lambda suggestion: suggestion.rank))


@dataclass(frozen=True)
class FindingRecord:
    code: Code
    message: str
    op_types: tuple[str, ...] = ()  # the culprits alone, sorted
    ops: tuple[str, ...] = ()  # names of the culprit nodes
    layers: tuple[str, ...] = ()  # every layer with this cause
    source: str | None = None  # "path:line"
    notes: tuple[str, ...] = ()
    suggestions: tuple[SuggestionRecord, ...] = ()  # best first
    variables: tuple[str, ...] = ()  # for a conflict, the variables that pin it
    chain: tuple[str, ...] = ()  # for a conflict, node names from the pinned node to a culprit
    bytes: int = 0  # estimate of what is copied between CPU and GPU in one step
    accepted: str | None = None  # what accepted it: "baseline", "allow", "min-share" or "no-strict"
    consequence: Consequence | None = None  # what the user will meet; by default, that of the code
    share: float | None = None  # for a fallback, the estimated share of the step's time that it costs, from 0 to 1
    steps: tuple[str, ...] = ()  # the names of the program's steps that have this finding
    cause: Cause | None = None
    source_line: str | None = None  # the text of the line at `source`, as it was at the audit
    certain: bool | None = None  # for a defect of the plugin, whether this step is known to meet it, or only may
    left_by_rewrites: bool | None = None  # for a fallback, whether it stays under `enable_rewrites()`, if that is known

    def __post_init__(self) -> None:
        object.__setattr__(self, "suggestions", best_first(self.suggestions))
        if self.consequence is None and self.code in CODES:
            object.__setattr__(self, "consequence", CODES[self.code].consequence)

    @property
    def severity(self) -> Severity:
        return CODES[self.code].severity

    @property
    def layer(self) -> str | None:
        return self.layers[0] if self.layers else None

    @property
    def verdict(self) -> Verdict:
        """The best verdict that a report with this finding can have."""
        if self.consequence == "wrong-numbers":  # even if it only may: nothing else would tell the user
            return "wrong-numbers"
        if self.code == "known-defect" and self.certain:  # it aborts, raises or trains wrongly, or by luck does none
            return "unknown"
        return CODES[self.code].verdict

    @property
    def blocking(self) -> bool:
        """Whether this finding fails a test or a command: it spoils the verdict, and nobody has accepted it."""
        return self.verdict != "clean" and not self.accepted


@dataclass(frozen=True)
class ProgramStep:
    """One distinct step of a program, such as a `fit`, its validation, or a `tf.function` in a loop."""

    name: str
    source: str | None = None  # "path:line" of the user's call
    verdict: Verdict = "unknown"
    seconds: float | None = None  # as in its own report


@dataclass(frozen=True, repr=False)
class ReportRecord:
    target: str  # in full, such as "metal-1.2.0+tf2.18"
    findings: tuple[FindingRecord, ...] = ()
    unchecked: tuple[str, ...] = ()
    subject: str = ""  # what was audited, such as 'train step of "sequential"'
    basis: Literal["predicted", "observed", "log", "environment"] = "predicted"
    judged: bool = True  # False where the input gave too little to call anything clean
    op_records: tuple[PlacedOp, ...] = ()
    edge_records: tuple[Edge, ...] = ()
    layer_records: tuple[LayerInfo, ...] = ()
    steps: tuple[ProgramStep, ...] = ()
    caveats: tuple[str, ...] = ()  # those of `unchecked` that hold for every report on this target
    # Estimates of one step's time. None where there is no graph.
    seconds: float | None = None  # on the target
    seconds_on_cpu: float | None = None  # with the GPU hidden
    seconds_with_rewrites: float | None = None  # under `enable_rewrites()`; None too off Metal, or if that is on
    advice: tuple[SuggestionRecord, ...] = ()  # what makes the whole step faster, whatever its findings

    def __post_init__(self) -> None:
        for name in ("unchecked", "op_records", "edge_records", "layer_records", "steps", "caveats"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        object.__setattr__(self, "findings", tuple(sorted(self.findings, key=_rank)))

    @property
    def verdict(self) -> Verdict:
        verdicts = [finding.verdict for finding in self.findings]
        return min([*verdicts, "clean" if self.judged else "unknown"], key=VERDICTS.index)

    @property
    def passes(self) -> bool:
        """Whether the verdict is clean, but for accepted findings. Accepting one never changes the verdict."""
        return self.judged and not any(finding.blocking for finding in self.findings)


AnyReport = TypeVar("AnyReport", bound=ReportRecord)


def portable(report: AnyReport) -> AnyReport:
    """The report as every format writes it: it is passed on to others, and must not name the folder it was made in."""
    plain = phrases.without_folder

    def reworded(each: SuggestionRecord) -> SuggestionRecord:
        return replace(each, title=plain(each.title), snippet=plain(each.snippet), detail=plain(each.detail))

    report = with_suggestions(with_paths(report, phrases.portable_path), reworded)
    findings = (
        replace(
            finding,
            message=plain(finding.message),
            notes=tuple(map(plain, finding.notes)),
            source_line=finding.source_line and plain(finding.source_line),
        )
        for finding in report.findings
    )
    return replace(
        report,
        subject=plain(phrases.portable_path(report.subject)),
        unchecked=tuple(map(plain, report.unchecked)),
        caveats=tuple(map(plain, report.caveats)),
        findings=tuple(findings),
    )


def with_suggestions(report: AnyReport, convert: Callable[[SuggestionRecord], SuggestionRecord | None]) -> AnyReport:
    """The report with each piece of its advice converted, or for None left out."""
    findings = (replace(finding, suggestions=unique(map(convert, finding.suggestions))) for finding in report.findings)
    return replace(report, findings=tuple(findings), advice=unique(map(convert, report.advice)))


def with_paths(report: AnyReport, convert: Callable[[str], str]) -> AnyReport:
    """The report with another spelling of the path in every `source`."""

    @functools.cache
    def moved(source: str | None) -> str | None:
        path = phrases.file_position(source or "")[0]
        return source and convert(path) + source.removeprefix(path)

    return replace(
        report,
        findings=tuple(replace(finding, source=moved(finding.source)) for finding in report.findings),
        steps=tuple(replace(step, source=moved(step.source)) for step in report.steps),
        layer_records=tuple(layer._replace(source=moved(layer.source)) for layer in report.layer_records),
        op_records=tuple(op._replace(source=moved(op.source)) if op.source else op for op in report.op_records),
    )


def _rank(finding: FindingRecord) -> tuple[bool, int, float, int]:
    """Wrong numbers first, since nothing else would tell the user of them; then by code, and by cost."""
    is_visible = finding.consequence != "wrong-numbers"
    return is_visible, list(CODES).index(finding.code), -(finding.share or 0), -finding.bytes

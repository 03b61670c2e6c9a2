"""Put together the report on a log."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from placement_audit import advice
from placement_audit.codes import CODES
from placement_audit.logs.excerpt import MAX_BYTES, Excerpt
from placement_audit.logs.findings import (
    colocation,
    crash,
    device_mismatch,
    fallbacks,
    installation,
    missing_kernel,
    startup,
)
from placement_audit.logs.findings.log_findings import LogFindings
from placement_audit.logs.findings.platform import Platform
from placement_audit.logs.parse import colocation_table, errors
from placement_audit.logs.parse.errors import Message
from placement_audit.logs.parse.placement_log import PlacementLog, without_placement_lines
from placement_audit.logs.read.normalize import WhitespaceFreeText, clean
from placement_audit.report.model import Finding, Report

if TYPE_CHECKING:
    from placement_audit.targets import Target

_READERS: dict[str, Callable[[Message, Platform], Finding | None]] = {
    "no-kernel-anywhere": missing_kernel.anywhere,
    "no-device-for-node": missing_kernel.anywhere,
    "no-kernel-here": missing_kernel.here,
    "pinned-without-kernel": missing_kernel.pinned,
    "hard-placement": missing_kernel.without_soft_placement,
    "duplicate-kernel": missing_kernel.duplicated,
    "no-such-device": device_mismatch.no_such_device,
    "resource-edge": device_mismatch.resource_edge,
    "cannot-colocate": device_mismatch.cannot_colocate,
    "resource-elsewhere": device_mismatch.resource_elsewhere,
    "no-xla": device_mismatch.no_xla,
}
_TOLD_APART_BY_MESSAGE = (
    "harmless-message",
    "incompatible-versions",
    "device-mismatch",
    "known-defect",
    "kernel-refusal",
)
_HOW_TO_LOG = "`placement-audit run train.py` shows where each op runs."


def diagnosis(excerpt: Excerpt, log: PlacementLog, target: Target | None, gaps: Sequence[str]) -> Report:
    """The report on a log's messages and its placement lines. `gaps` are the parts that could not be read."""
    whole = WhitespaceFreeText(without_placement_lines(clean(excerpt.text())))
    platform = Platform(whole.text, target)
    messages = errors.split(whole)
    result = _errors(messages[: errors.MAX_MESSAGES], platform)
    if excerpt.overflowed or len(messages) > errors.MAX_MESSAGES:
        limit = f"Only the first {errors.MAX_MESSAGES:,} distinct messages, in {MAX_BYTES >> 20} MB, were read."
        gaps = [*gaps, limit]
    result.unchecked += gaps
    result.incomplete = result.incomplete or bool(gaps)
    _add_failures(result, whole, platform)
    explained = any(finding.severity == "error" or finding.code == "no-gpu" for finding in result.findings)
    if placed := fallbacks.fallback_findings(log, platform):
        _add_placements(result, placed, explained)
    sees_gpu = platform.announced_gpu or any(op.device != "CPU" for op in result.ops)
    if not sees_gpu and (missing_gpu := startup.missing_gpu(whole.text)):
        result.findings.append(missing_gpu)
    result.findings += [*startup.slow_augmentation(whole.text), *startup.harmless(whole.text)]
    has_signal = placed is not None or any(CODES[finding.code].verdict != "clean" for finding in result.findings)
    if not has_signal:
        result.unchecked.append(_nothing_to_judge(result, platform))
    return Report(
        platform.name,
        tuple(
            dataclasses.replace(finding, suggestions=tuple(advice.usable_first(finding.suggestions, target)))
            for finding in _one_per_cause(result.findings)
        ),
        tuple(dict.fromkeys(result.unchecked)),
        basis="log",
        judged=has_signal and not result.incomplete,
        op_records=tuple(result.ops),
        edge_records=tuple(result.edges),
    )


def _errors(found: Sequence[Message], platform: Platform) -> LogFindings:
    others = [_READERS[message.kind](message, platform) for message in found if message.kind in _READERS]
    parsed = [colocation_table.parse(message) for message in found if message.kind == "colocation"]
    if any(others):  # "Cannot assign a device for operation X:" heads some of those too
        parsed = [group for group in parsed if group.supported or group.message.find("Couldnotsatisfy|explicitly")]
    result = colocation.conflict_findings(parsed, platform)
    result.findings += filter(None, others)
    if any(finding.code == "missing-kernel" and not finding.op_types for finding in result.findings):
        result.unchecked.append("The end of the error is cut off, and with it the name of the op.")
    return result


def _add_failures(result: LogFindings, whole: WhitespaceFreeText, platform: Platform) -> None:
    """Add a broken installation, the plugin's defects, a crash, and any exception that nothing explains."""
    causes = [*installation.findings(whole.text, platform), *crash.known_defects(whole, platform)]
    result.findings += causes
    explained = causes or any(finding.severity == "error" or finding.code == "no-gpu" for finding in result.findings)
    if any(finding.code == "known-defect" for finding in causes):
        result.unchecked.append("The program stopped at an error, so the text does not show the rest of it.")
        result.incomplete = True
    if crashed := crash.native_crash(whole, causes):
        result.findings.append(crashed)
    if not explained and (failure := _other_failure(whole)):
        result.unchecked.append(failure)
        result.incomplete = True


def _other_failure(whole: WhitespaceFreeText) -> str | None:
    traceback = whole.text.rfind(errors.TRACEBACK)
    if name := errors.last_exception(whole, max(traceback, 0)):
        return f"The text shows an error that is not about placement: {name}."
    return "The text has a traceback whose end is cut off." if traceback >= 0 else None


def _add_placements(result: LogFindings, placed: LogFindings, failed: bool) -> None:
    """Add what the placement lines show. Those before an error may be of a graph that never ran."""
    in_groups = {op.name for op in result.ops}
    told = {op for finding in result.findings for op in finding.op_types}
    result.ops += [op for op in placed.ops if op.name not in in_groups]
    result.findings += [
        finding
        for finding in placed.findings
        if not (finding.op_types and told.issuperset(finding.op_types)) and not (failed and finding.code == "no-gpu")
    ]
    if not failed:
        result.unchecked += placed.unchecked
        result.incomplete = result.incomplete or placed.incomplete


def _nothing_to_judge(result: LogFindings, platform: Platform) -> str:
    if platform.announced_gpu:
        return f"TensorFlow found the GPU, but the text does not show which ops ran there. {_HOW_TO_LOG}"
    if result.findings or result.unchecked:
        return f"The text does not show where any op ran. {_HOW_TO_LOG}"
    return "Nothing in the text is a placement error, a placement log or a start-up line of TensorFlow's."


def _one_per_cause(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Merge the copies of each finding.

    TensorFlow logs an error, raises it, and repeats it for each root cause; some of the copies say less.
    """
    causes: dict[tuple[object, ...], list[Finding]] = {}
    for finding in findings:
        by_message = finding.code in _TOLD_APART_BY_MESSAGE
        causes.setdefault((finding.code, finding.op_types, by_message and finding.message), []).append(finding)
    if any(code == "missing-kernel" and op_types for code, op_types, _ in causes):
        causes.pop(("missing-kernel", (), False), None)
    return tuple(map(_merged, causes.values()))


def _merged(copies: Sequence[Finding]) -> Finding:
    fullest = max(copies, key=lambda f: (f.cause != device_mismatch.UNKNOWN_XLA, len(f.notes), len(f.message)))
    return dataclasses.replace(
        fullest,
        ops=tuple(dict.fromkeys(name for copy in copies for name in copy.ops)),
        layers=tuple(dict.fromkeys(name for copy in copies for name in copy.layers)),
        variables=tuple(dict.fromkeys(name for copy in copies for name in copy.variables)),
        source=next((copy.source for copy in (fullest, *copies) if copy.source), None),
    )

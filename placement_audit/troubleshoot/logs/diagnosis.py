"""Put together the report on a log: on its messages, its losses and its placement lines."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from placement_audit.report import upgrades
from placement_audit.report.model import Finding, Report
from placement_audit.support.iterables import grouped, unique
from placement_audit.targets import Target
from placement_audit.troubleshoot.logs import causes, colocation, crashes, fallbacks, installers, messages
from placement_audit.troubleshoot.logs.colocation_table import ColocationGroup
from placement_audit.troubleshoot.logs.device_errors import READERS, UNKNOWN_XLA
from placement_audit.troubleshoot.logs.loss_curve import LossCurve
from placement_audit.troubleshoot.logs.normalize import WhitespaceFreeText, clean
from placement_audit.troubleshoot.logs.placement_log import PlacementLog, without_placement_lines
from placement_audit.troubleshoot.logs.platform import LogFindings, Platform

_TOLD_APART_BY_TEXT = ("harmless-message", "incompatible-versions", "device-mismatch", "known-defect", "kernel-refusal")
_HOW_TO_LOG = "`placement-audit run train.py` shows where each op runs."


def diagnosis(text: str, log: PlacementLog, losses: LossCurve, target: Target | None, gaps: Sequence[str]) -> Report:
    """`text` is the parts of the log that hold its messages, and `gaps` tell of those that could not be read."""
    whole = WhitespaceFreeText(without_placement_lines(clean(text)))
    platform = Platform(whole.text, target)
    result = _device_errors(whole, platform)
    result.add(*gaps)
    _add_known_causes(result, whole, platform)
    result.add(*losses.outcomes(platform))
    if placed := fallbacks.fallback_findings(log, platform):
        _add_placements(result, placed)
    sees_gpu = platform.announced_gpu or any(op.device != "CPU" for op in result.ops)
    if not sees_gpu and (missing_gpu := causes.missing_gpu(whole)):
        result.add(missing_gpu)
    if not placed and all(finding.verdict == "clean" for finding in result.findings):
        result.add(_nothing_to_judge(result, platform))
    return Report(
        platform.name,
        tuple(_merged(copies, target) for copies in _by_cause(result.findings)),
        unique(result.unchecked),
        basis="log",
        judged=not result.incomplete,
        op_records=tuple(result.ops),
        edge_records=tuple(result.edges),
    )


def _device_errors(whole: WhitespaceFreeText, platform: Platform) -> LogFindings:
    every = messages.split(whole, READERS)
    found = every[: messages.MAX_MESSAGES]
    others = [READERS[message.kind](message, platform) for message in found if message.kind in READERS]
    groups = [ColocationGroup(message) for message in found if message.kind == messages.COLOCATION]
    if any(others):  # "Cannot assign a device for operation X:" heads some of those too
        groups = [group for group in groups if group.supported or group.message.find("Couldnotsatisfy|explicitly")]
    result = colocation.conflict_findings(groups, platform)
    result.add(*filter(None, others))
    if any(finding.code == "missing-kernel" and not finding.op_types for finding in result.findings):
        result.unchecked.append("The end of the error is cut off, and with it the name of the op.")
    if len(every) > len(found):
        result.add(f"Only the first {len(found):,} distinct messages were read.")
    return result


def _add_known_causes(result: LogFindings, whole: WhitespaceFreeText, platform: Platform) -> None:
    """Add a broken installation, the plugin's defects, notices, a crash, and any exception that nothing explains."""
    known = [*installers.findings(whole, platform), *causes.findings(whole, platform)]
    errors = [finding for finding in known if finding.consequence == "crash"]
    result.add(*known)
    if any(finding.code == "known-defect" for finding in errors):
        result.add("The program stopped at an error, so the text does not show the rest of it.")
    # A warning whose consequence is not known may mean anything.
    result.incomplete |= any(finding.code == "known-defect" and not finding.consequence for finding in known)
    if not errors and not result.has_failed:
        traceback = whole.text.rfind(messages.TRACEBACK)
        if name := messages.last_exception(whole, max(traceback, 0)):
            result.add(f"The text shows an error that is not about placement: {name}.")
        elif traceback >= 0:
            result.add("The text has a traceback whose end is cut off.")
    if crashed := crashes.native_crash(whole, errors):
        result.add(crashed)


def _add_placements(result: LogFindings, placed: LogFindings) -> None:
    """Add what the placement lines show. Those before an error may be of a graph that never ran."""
    failed = result.has_failed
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
        result.incomplete |= placed.incomplete


def _nothing_to_judge(result: LogFindings, platform: Platform) -> str:
    if platform.announced_gpu:
        return f"TensorFlow found the GPU, but the text does not show which ops ran there. {_HOW_TO_LOG}"
    if result.findings or result.unchecked:
        return f"The text does not show where any op ran. {_HOW_TO_LOG}"
    return "Nothing in the text is a known error of TensorFlow or its installers, a placement log or a start-up line."


def _by_cause(findings: Sequence[Finding]) -> list[list[Finding]]:
    """TensorFlow logs an error, raises it, and repeats it for each root cause; some of the copies say less."""
    if any(each.code == "missing-kernel" and each.op_types for each in findings):
        findings = [each for each in findings if each.code != "missing-kernel" or each.op_types]
    return grouped(findings, lambda each: (each.code, each.op_types, each.code in _TOLD_APART_BY_TEXT and each.message))


def _merged(copies: Sequence[Finding], target: Target | None) -> Finding:
    fullest = max(copies, key=lambda copy: (copy.cause != UNKNOWN_XLA, len(copy.notes), len(copy.message)))
    return dataclasses.replace(
        fullest,
        ops=unique(name for copy in copies for name in copy.ops),
        layers=unique(name for copy in copies for name in copy.layers),
        variables=unique(name for copy in copies for name in copy.variables),
        source=next((copy.source for copy in (fullest, *copies) if copy.source), None),
        suggestions=tuple(upgrades.usable_first(fullest.suggestions, target)),
    )

"""The parent's side of `run`: read the placement log while the script runs, and report where its ops really ran."""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

from placement_audit.errors import AuditError
from placement_audit.program.jobs import (
    MACHINE_SNAPSHOT,
    Refused,
    RewritesEnabled,
    Run,
    Stopped,
    TensorFlowImported,
    Unchecked,
    WrongNumbers,
)
from placement_audit.program.supervisor import SILENCING_LEVELS, Outcome, Relay, scratch_folder, supervise, write_to
from placement_audit.report import advice
from placement_audit.report.model import Finding, Report
from placement_audit.support import phrases, process
from placement_audit.support.iterables import grouped, unique
from placement_audit.targets import snapshots
from placement_audit.troubleshoot.logs.reader import LogReader


class ScriptRun(NamedTuple):
    report: Report
    status: int  # as a shell would give it


def run_for_real(job: Run, *, stdout: int = 1) -> ScriptRun:
    """`stdout` is the descriptor that the script's own output goes to. Call this from the main thread."""
    reader = LogReader()
    relays = Relay(functools.partial(write_to, stdout)), Relay(functools.partial(write_to, 2), reader.feed)

    def follow_log_level(event: object) -> None:
        if isinstance(event, TensorFlowImported):
            relays[0].log_level = relays[1].log_level = event.log_level

    with scratch_folder() as scratch:
        outcome = supervise(job, scratch, relays, follow_log_level, stdout)
        snapshot = scratch / MACHINE_SNAPSHOT
        machine = snapshots.load(snapshot) if snapshot.exists() else None
    if refusal := outcome.first(Refused):
        raise AuditError(refusal.message)
    if (stopped := outcome.first(Stopped)) and stopped.traceback:
        reader.feed(f"\n{stopped.traceback}")
    if machine:
        name = f"live-metal-{machine.plugin}" if machine.plugin else "live"
        machine = dataclasses.replace(machine, kind="live", name=f"{name}+tf{machine.tensorflow}")
    report = dataclasses.replace(reader.report(machine), subject=job.program.name, basis="observed")
    if relays[1].log_level in SILENCING_LEVELS:  # the user never saw the lines that these explain
        findings = tuple(finding for finding in report.findings if finding.code != "harmless-message")
        report = dataclasses.replace(report, findings=findings)
    report = _with_defects(report, outcome)
    status = -outcome.signal if outcome.killed else outcome.status
    return ScriptRun(_with_ending(report, status, outcome), status if status >= 0 else 128 - status)


def _with_defects(report: Report, outcome: Outcome) -> Report:
    """Add the wrong numbers that the child predicted. It knows the graphs, so it overrules a guess from the log."""
    has_line, read, gaps = outcome.first(RewritesEnabled), outcome.all(WrongNumbers), outcome.all(Unchecked)
    report = advice.without(report, advice.LINE) if has_line else report
    findings = [finding for finding in report.findings if not (read and finding.verdict == "wrong-numbers")]
    predicted = [finding for event in read for finding in event.findings]
    findings += map(_as_one, grouped(predicted, lambda finding: finding.cause))
    unchecked = tuple(dict.fromkeys((*(gap.text for gap in gaps), *report.unchecked)))
    report = dataclasses.replace(
        report, findings=tuple(findings), unchecked=unchecked, judged=report.judged and not gaps
    )
    return advice.for_program_with_line(report) if has_line else report


def _as_one(alike: list[Finding]) -> Finding:
    """One defect in several functions."""
    first = max(alike, key=lambda finding: bool(finding.certain))
    elsewhere = unique(phrases.place(each.source) for each in alike if each.source and each.source != first.source)
    also = [f"also at {phrases.join_truncated(elsewhere, 3)}"] if elsewhere else []
    return dataclasses.replace(first, notes=(*first.notes, *also))


def _with_ending(report: Report, status: int, outcome: Outcome) -> Report:
    """Say why the run is not the whole story. A script that broke off cannot be called clean."""
    if not outcome.first(TensorFlowImported) and not status:
        return dataclasses.replace(report, judged=False, unchecked=("The script never imported TensorFlow.",))
    if stopped := outcome.first(Stopped):
        note = f"The script {stopped.reason}; what follows did not run."
    elif status:
        note = f"The script {process.ending(status)}."
    else:
        return report
    if report.verdict == "fails" and status:
        return report  # the finding says why it ended
    return dataclasses.replace(report, judged=report.judged and not status, unchecked=(note, *report.unchecked))

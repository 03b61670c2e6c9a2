"""Check, fix, compare or run a program in a child process, and make a result of what that tells.

Call these from the main thread. A guarded program's output goes to standard error: at once with `verbose`, else only if
the program fails.
"""

from __future__ import annotations

import contextlib
import functools
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import click

from placement_audit.compat.frames import owner_of
from placement_audit.errors import AuditError
from placement_audit.measure.compare.result import Comparison
from placement_audit.program import jobs, merge
from placement_audit.program.guards import broker
from placement_audit.program.jobs import Check, FixedModel, GuardedJob, Milestone, Stopped, Unchecked
from placement_audit.program.merge import ProgramReport
from placement_audit.program.source import Program
from placement_audit.program.supervisor import SILENCING_LEVELS, Outcome, Relay, scratch_folder, supervise, write_to
from placement_audit.report import advice
from placement_audit.report.model import Finding, Report
from placement_audit.support import files, phrases, process
from placement_audit.support.iterables import grouped, unique
from placement_audit.support.progress import progress
from placement_audit.targets import Target
from placement_audit.troubleshoot.logs.reader import LogReader

MAX_OUTPUT_BYTES = 1 << 16  # the end of a failed program's output that is shown

_Result = TypeVar("_Result")

_UNTRAINED = " It was not trained, which may be why."
_CRASH_FRAME = re.compile(r'^  File "(.+)", line (\d+) in ', re.MULTILINE)


def check(job: Check, *, verbose: bool) -> ProgramReport:
    with scratch_folder() as scratch:
        outcome = _run_guarded(job, scratch, verbose=verbose)
    if job.program.kind in ("function", "saved model"):
        return alone(_result(Report, job, outcome, "gave no model"), job)
    steps = merge.distinct(outcome.all(jobs.StepAudited))
    if not steps:
        missing = f"ran no {job.step} step" if job.step else "ran no step"
        raise _nothing_found(job, outcome, missing, "It never called fit, a model or a tf.function. ")
    result = merge.merged(steps, unique(outcome.all(jobs.FoundAcrossSteps)))
    endings = [
        Unchecked(f"The audit ended early: {each.reason}{_UNTRAINED if each.traceback else ''}")
        for each in outcome.all(Stopped)
    ]
    return result._replace(report=_completed(result.report, [*endings, *outcome.all(Unchecked)], outcome))


def fix(job: jobs.FixJob, destination: Path, *, verbose: bool) -> FixedModel:
    with scratch_folder() as scratch:
        fixed = _result(FixedModel, job, _run_guarded(job, scratch, verbose=verbose), "never called fit")
        with files.replacing(destination) as place:
            shutil.copyfile(scratch / jobs.FIXED_MODEL, place)
    return fixed


def compare(job: jobs.Compare, *, verbose: bool) -> Comparison:
    with scratch_folder() as scratch:
        return _result(Comparison, job, _run_guarded(job, scratch, verbose=verbose), "never called fit")


def sandbox_problem() -> str | None:
    """Why `check` and `compare` cannot confine a program here, or None if they can. It needs no TensorFlow."""
    with scratch_folder() as scratch:
        (script := scratch / "empty.py").touch()
        try:
            ending = _run_guarded(Check(program=Program("script", str(script))), scratch, verbose=False).first(Stopped)
        except AuditError as error:
            return str(error)
    return f"A confined Python does not run: {ending.reason}" if ending else None


def alone(report: Report, job: GuardedJob) -> ProgramReport:
    """The report on one model. A saved one has no source lines, and code scanning drops a finding without any."""
    if job.program.kind == "saved model":
        file = str(Path(job.program.name).absolute())
        report = replace(report, findings=tuple(replace(each, source=each.source or file) for each in report.findings))
    return ProgramReport(report, report.subject, report.layer_records)


def _run_guarded(job: GuardedJob, scratch: Path, *, verbose: bool) -> Outcome:
    """The outcome holds a `Stopped` unless the program reached its end."""
    output = bytearray()

    def keep(data: bytes) -> None:
        output.extend(data)
        del output[:-MAX_OUTPUT_BYTES]
        if verbose and data:
            click.echo(data.decode(errors="replace"), err=True, nl=False)

    with broker.serving(scratch), contextlib.ExitStack() as display:
        show = display.enter_context(progress("Auditing", log_stages=False))

        def follow(event: object) -> None:
            if isinstance(event, jobs.ProgressEvent):
                show(phrases.printable(event.text))
            elif event is Milestone.MODEL_FOUND and not isinstance(job, Check):
                display.close()  # `fix` and `compare` show their own progress

        outcome = supervise(job, scratch, [Relay(keep, log_level="3"), Relay(keep, log_level="3")], follow)
    if outcome.signal:
        sys.exit(128 + outcome.signal)
    text = output.decode(errors="replace")
    if Milestone.FINISHED not in outcome.events and all(ending.failed for ending in outcome.all(Stopped)):
        outcome.events.append(_sudden_ending(job, outcome, text))
    if verbose:
        click.echo("".join(ending.traceback for ending in outcome.all(Stopped)), err=True, nl=False)
    elif text.strip() and any(ending.failed for ending in outcome.all(Stopped)):
        click.echo("\n".join(map(phrases.printable, text.strip().splitlines())), err=True)
    return outcome


def _sudden_ending(job: GuardedJob, outcome: Outcome, output: str) -> Stopped:
    if outcome.killed:
        return Stopped(f"the program's {job.timeout:g} s were up; --timeout allows more.")
    crash = output.rpartition("Current thread")[2]
    lines = [f"{path}:{line}" for path, line in _CRASH_FRAME.findall(crash) if owner_of(path) == "user"]
    where = f"at {phrases.place(lines[0])} " if lines else ""
    return Stopped(f"{where}the program {process.ending(outcome.status)}.", failed=True)


def _result(kind: type[_Result], job: GuardedJob, outcome: Outcome, missing: str) -> _Result:
    result = outcome.first(kind)
    if result is None:
        had_model = Milestone.MODEL_FOUND in outcome.events
        raise _nothing_found(job, outcome, "could not be worked on" if had_model else missing)
    return result


def _nothing_found(job: GuardedJob, outcome: Outcome, missing: str, remark: str = "") -> AuditError:
    """The error for a program that gave nothing to work on. `missing` is such as "ran no step"."""
    name, notes = job.program.name, unique(note.text for note in outcome.all(Unchecked))
    if failures := [text for text in notes if " was not audited. " in text]:
        return AuditError(failures[0].partition(" was not audited. ")[2])
    if ending := outcome.first(Stopped):
        hint = " Its arguments go after `--`." if "the program exited" in ending.reason else ""
        return AuditError(" ".join([f"{name} {missing}: {ending.reason}{hint}", *notes]))
    file = name if job.program.kind == "script" else "file.py"
    hint = f"Name a function that returns the model, or a tf.function and its arguments: {file}:function."
    return AuditError(" ".join([f"{name} {missing}.", *notes, remark + hint]))


def _completed(report: Report, notes: list[Unchecked], outcome: Outcome) -> Report:
    """With what was left unchecked, and with no advice to add the line to a program that has it."""
    report = replace(
        report,
        unchecked=unique((*(note.text for note in notes), *report.unchecked)),
        judged=report.judged and not any(note.may_hide_steps for note in notes),
    )
    return advice.for_program_with_line(report) if Milestone.REWRITES_ENABLED in outcome.events else report


def run_for_real(job: jobs.Run, *, stdout: int) -> tuple[Report, int]:
    """Where the script's ops ran, and its status as a shell would give it. Its own output goes to `stdout`."""
    reader = LogReader()
    relays = Relay(functools.partial(write_to, stdout)), Relay(functools.partial(write_to, 2), reader.feed)

    def follow_log_level(event: object) -> None:
        if isinstance(event, jobs.TensorFlowImported):
            relays[0].log_level = relays[1].log_level = event.log_level

    with scratch_folder() as scratch:
        outcome = supervise(job, scratch, relays, follow_log_level, stdout)
    if (stopped := outcome.first(Stopped)) and stopped.traceback:
        reader.feed(f"\n{stopped.traceback}")
    report = replace(reader.report(outcome.first(Target)), subject=job.program.name, basis="observed")
    if Milestone.REWRITES_ENABLED in outcome.events:
        report = advice.without(report, advice.LINE)
    findings, predicted = list(report.findings), outcome.all(Finding)
    if relays[1].log_level in SILENCING_LEVELS:  # the user never saw the lines that these explain
        findings = [finding for finding in findings if finding.code != "harmless-message"]
    if predicted or Milestone.GRAPH_READ in outcome.events:  # the child's knowledge overrules a guess from the log
        findings = [finding for finding in findings if finding.verdict != "wrong-numbers"]
    findings += map(_as_one, grouped(predicted, lambda finding: finding.cause))
    report = _completed(replace(report, findings=tuple(findings)), outcome.all(Unchecked), outcome)
    status = -outcome.signal if outcome.killed else outcome.status
    return _with_ending(report, status, outcome), status if status >= 0 else 128 - status


def _as_one(alike: list[Finding]) -> Finding:
    """One defect in several functions."""
    first = max(alike, key=lambda finding: bool(finding.certain))
    elsewhere = unique(phrases.place(each.source) for each in alike if each.source and each.source != first.source)
    also = [f"also at {phrases.join_truncated(elsewhere, 3)}"] if elsewhere else []
    return replace(first, notes=(*first.notes, *also))


def _with_ending(report: Report, status: int, outcome: Outcome) -> Report:
    """Say why the run is not the whole story. A script that broke off cannot be called clean."""
    if not outcome.first(jobs.TensorFlowImported) and not status:
        return replace(report, judged=False, unchecked=("The script never imported TensorFlow.",))
    if stopped := outcome.first(Stopped):
        note = f"The script {stopped.reason}; what follows did not run."
    elif status:
        note = f"The script {process.ending(status)}."
    else:
        return report
    if report.verdict == "fails" and status:
        return report  # the finding says why it ended
    return replace(report, judged=report.judged and not status, unchecked=(note, *report.unchecked))

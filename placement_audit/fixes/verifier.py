"""Check a rewrite: execute its snippet on a copy, audit the result, and compare numbers on the CPU."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from placement_audit import errors
from placement_audit.compat import objects
from placement_audit.compat.frames import describe
from placement_audit.errors import AuditError
from placement_audit.fixes.cpu_run import EXTREMES, STEPS, CpuRun
from placement_audit.fixes.equivalence import Differences
from placement_audit.report.model import Effect, Finding, Report, Suggestion
from placement_audit.rewrites.editor import ModelEditor, finished_editors
from placement_audit.rewrites.equivalents import EQUIVALENTS
from placement_audit.rewrites.proposal import Proposal, Situation, defect_of, is_grave, remains
from placement_audit.support.garbage_collection import collector_paused
from placement_audit.support.iterables import unique
from placement_audit.support.phrases import join_truncated
from placement_audit.targets import Target
from placement_audit.transforms import gate
from placement_audit.transforms.engine import running
from placement_audit.transforms.selection import Change, Selection

HARMS = ("cpu-fallback", "unknown-op", "slow-recurrent")  # the codes, beside the grave ones, that a fix is for
_PLACES = "Placement succeeds"


@dataclass(frozen=True, eq=False)
class Verification:
    """What came of one rewrite."""

    rewrite: Proposal
    rejection_reason: str = ""  # if empty, the rest is set
    model: Any = None
    report: Report | None = None
    effect: Effect = "unknown"
    evidence: str = ""
    run: CpuRun | None = None
    adds_fallback: bool = False
    applied: set[str] | None = None  # for `enable_rewrites()`, the names of its rewrites that ran on the CPU

    @property
    def ops_on_cpu(self) -> int:
        return sum(op.device == "CPU" for op in self.report.op_records) if self.report else 0

    def fixes(self, finding: Finding) -> bool:
        return self.report is not None and not remains(finding, self.report)

    def helps(self) -> list[Finding]:
        """The rewrite's findings of which the part that it aims at is gone."""
        return [finding for finding in self.rewrite.findings if self.fixes(_aimed_at(finding, self.rewrite))]

    def uncompared(self) -> Verification:
        """As it stands for ops that did not run on the CPU."""
        evidence = f"{_PLACES}. These ops run on a GPU alone, so no numbers were compared."
        return replace(self, effect="unknown", evidence=evidence)

    def suggestion(self, finding: Finding | None = None) -> Suggestion:
        """As a suggestion for one finding, or by default for all that it fixes."""
        rewrite, effect = self.rewrite, self.effect
        if effect == "unknown" and rewrite.changes_training:
            return replace(rewrite.unverified(), detail=f"{self.evidence} {rewrite.unverified().detail}")
        whole = finding is None or self.fixes(finding)
        rest = "" if whole else "It fixes only a part of this finding."
        detail = " ".join(filter(None, (self.evidence, rest, rewrite.detail)))
        return Suggestion(rewrite.title, rewrite.snippet, whole and effect != "unknown", effect, detail, rewrite.id)


class Verifier:
    """Tries rewrites on one model, whose numbers are measured once for all of them."""

    def __init__(self, case: Situation, run: CpuRun | None = None) -> None:
        self.case, self.report, self._run = case, case.report, run

    def after(self, trial: Verification) -> Verifier:
        """The verifier for further rewrites on top of this one."""
        return Verifier(replace(self.case, model=trial.model, audited=trial.report), trial.run)

    @collector_paused()
    def attempt(self, rewrite: Proposal) -> Verification:
        trials = [self._attempt(rewrite)]
        if rewrite.second_snippet and (trials[0].effect != "same" or len(trials[0].helps()) < len(rewrite.findings)):
            trials.append(self._attempt(replace(rewrite, snippet=rewrite.second_snippet)))
        return max(trials, key=lambda trial: (trial.effect == "same", len(trial.helps())))

    def _attempt(self, rewrite: Proposal) -> Verification:
        # The user's code runs in each stage, and may raise anything.
        try:
            editor, report, enables_rewrites = self._pasted(rewrite)
        except Exception as error:
            return Verification(rewrite, f"it cannot be applied to this model ({_brief(error)})")
        trial = Verification(rewrite, model=editor.model, report=report)
        news = [finding for finding in report.findings if finding.severity != "note" and is_new(finding, self.report)]
        if reason := _objection_to_placement(trial.helps(), news, report):
            return Verification(rewrite, reason)
        if isinstance(self._original, str):
            return replace(trial, evidence=f"{_PLACES}, but no numbers could be compared: {self._original}.")
        try:
            trial = self._compared(trial, editor, self._original, enables_rewrites)
        except Exception as error:
            return Verification(rewrite, f"the rewritten model does not run on the CPU ({_brief(error)})")
        named = unique(f"{f.code} ({join_truncated(f.op_types, 3)})" if f.op_types else f.code for f in news)
        evidence = f"{trial.evidence} The audit then shows {join_truncated(named, 3)}." if news else trial.evidence
        return replace(trial, evidence=evidence, adds_fallback=any(f.code == "cpu-fallback" for f in news))

    def _pasted(self, rewrite: Proposal) -> tuple[ModelEditor, Report, bool]:
        """The editor of what `model` stands for after the snippet, its audit, and whether rewrites were enabled."""
        in_place = None if rewrite.rebinds_model else ModelEditor(self.case.model)
        names, before = {"model": in_place.model if in_place else self.case.model}, gate.enabled()
        with finished_editors() as editors:
            exec(rewrite.snippet, names)
        handle = None if gate.enabled() is before else gate.enabled()
        with handle or contextlib.nullcontext():
            editor = in_place or next(each for each in editors if each.model is names["model"])
            if rewrite.sets_jit_compile:
                objects.mark_jit_as_explicit(editor.model)
            return editor, self.case.reaudit(editor.model), handle is not None

    @functools.cached_property
    def _original(self) -> CpuRun | str:
        """Or why it cannot be run."""
        try:
            return self._run or CpuRun(self.case.model, self.case)
        except AuditError as error:
            return _brief(error)
        except Exception as error:
            return f"the original fails on this CPU ({_brief(error)})"

    def _compared(self, trial: Verification, editor: ModelEditor, original: CpuRun, with_line: bool) -> Verification:
        rewrite = trial.rewrite
        if rewrite.objection and (objection := rewrite.objection(editor.model, original.batch[0])):
            return Verification(rewrite, objection)
        with _rewriting_on_cpu(self.case.target) if with_line else contextlib.nullcontext() as applied:
            run = CpuRun(editor.model, self.case, original.batch)
        differences = Differences(original, run, editor)
        in_function = differences.in_function(rewrite.equivalents)
        skips_saving = in_function or with_line or not run.exact.responses
        problem = differences.in_freezing() or ("" if skips_saving else differences.in_saving())
        if problem := problem or (in_function if rewrite.keeps_outputs else ""):
            return Verification(rewrite, f"it is not equivalent: {problem}")
        in_training, doubt = (in_function, "") if in_function else differences.in_training()
        effect, evidence = _effect(rewrite, in_training, doubt, len(run.exact.responses))
        return replace(trial, effect=effect, evidence=evidence, run=run, applied=applied)


def _objection_to_placement(fixed: list[Finding], news: list[Finding], after: Report) -> str:
    if not fixed:
        return "the finding remains"
    if not after.judged:
        return "the rewritten model cannot be judged"
    # XLA hides what is inside it, so whatever shows once it is off was there all along.
    if any(finding.code == "xla-unsupported" for finding in fixed):
        return ""
    for finding in news:
        if is_grave(finding) or (finding.code in HARMS and not any(map(is_grave, fixed))):
            return f"it brings {finding.code} ({join_truncated(finding.op_types, 3) or finding.message})"
    return ""


def _aimed_at(finding: Finding, rewrite: Proposal) -> Finding:
    """The part of the finding that the rewrite is meant to fix."""
    op_types = tuple(op for op in finding.op_types if op in rewrite.only_ops) or finding.op_types
    layers = tuple(layer for layer in finding.layers if layer in rewrite.only_layers) or finding.layers
    return replace(finding, op_types=op_types, layers=layers)


def is_new(finding: Finding, before: Report) -> bool:
    """Wrong numbers are new in a further layer too. Layers are counted, since loading may number them anew."""
    earlier = [each for each in before.findings if (each.code, defect_of(each)) == (finding.code, defect_of(finding))]
    if finding.consequence == "wrong-numbers" and len(finding.layers) > sum(len(each.layers) for each in earlier):
        return True
    return not earlier or not set(finding.op_types) <= {op for each in earlier for op in each.op_types}


def _effect(rewrite: Proposal, difference: str, doubt: str, probes: int) -> tuple[Effect, str]:
    """`probes` counts the inputs at which outputs and gradients were compared."""
    if difference:
        return "changes-training", f"{_PLACES}. On the CPU, {difference}."
    if not rewrite.keeps_algorithm:
        return "changes-training", f"{_PLACES}. The sample shows no difference, but other data can."
    if doubt and not (rewrite.keeps_update and probes):
        return "unknown", f"{_PLACES}, but training could not be compared: {doubt}."
    if doubt:
        return "same", f"{_PLACES}. On the CPU, outputs and gradients agree. Training says little: {doubt}."
    if not probes:
        covered = f"weights after {STEPS} steps (the model has no `call` whose outputs to compare)"
    else:
        at_extremes = probes > len(EXTREMES) or any(EQUIVALENTS[name].elementwise for name in rewrite.equivalents)
        covered = f"outputs, gradients{' (also at 0 and ±100)' * at_extremes} and weights after {STEPS} steps"
    return "same", f"{_PLACES}. On the CPU, {covered} agree."


def _brief(error: Exception) -> str:
    errors.logger.info("Trying a rewrite failed", exc_info=error)
    return (str(error) if isinstance(error, AuditError) else describe(error)).rstrip(".")


class _AsIfOnTheGpu(running.Runner):
    """Rewrites what this thread calls, although it runs on the CPU."""

    thread: int

    def choose(self, name: bytes, on_cpu: bool, arguments: Sequence[Any]) -> bytes:
        return super().choose(name, False, ()) if threading.get_ident() == self.thread else name


@contextlib.contextmanager
def _rewriting_on_cpu(target: Target) -> Iterator[set[str]]:
    """Run the functions that the target would run. Yields the names of the rewrites that get applied."""
    applied: set[str] = set()

    def record(changes: Sequence[Change], told: object, estimate: object = None) -> None:
        applied.update(change.rewrite for change in changes if change.reason is None)

    runner = _AsIfOnTheGpu(lambda: target, Selection(), record)
    runner.thread = threading.get_ident()
    with running.redirecting(runner):
        yield applied

"""Apply the rewrites that pass their check."""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from placement_audit.errors import AuditError
from placement_audit.fixes.model_files import steps_taken
from placement_audit.fixes.plan import proposals
from placement_audit.fixes.verifier import HARMS, Verification, Verifier
from placement_audit.report import summary
from placement_audit.report.model import Finding, Report, Suggestion
from placement_audit.rewrites import saved
from placement_audit.rewrites.copy import copy_model
from placement_audit.rewrites.proposal import Proposal, Situation, is_grave
from placement_audit.support import phrases
from placement_audit.support.progress import Progress, progress

MAX_REWRITES = 50  # each one fixes a finding for good, so a real model needs a handful


class Unfixed(NamedTuple):
    finding: Finding
    reason: str


@dataclass(frozen=True, repr=False)
class Fixed:
    """What `fix` returns."""

    model: Any  # a new model, even if nothing was applied
    applied: tuple[Suggestion, ...]
    unfixed: tuple[Unfixed, ...]
    report: Report  # the audit of the new model
    needs_package: bool  # whether loading the saved model needs placement-audit
    _reaudit: Callable[[Any], Report] = field(compare=False)
    _restarts_optimizer: bool

    def __repr__(self) -> str:
        entries = [
            (f"applied: {done.title} ({summary.verification_label(done) or 'not verified'})", done.detail)
            for done in self.applied
        ]
        if self._restarts_optimizer:
            entries.append(("the optimizer starts afresh", "Its step count, and so any schedule, is back at 0."))
        entries += [(f"not fixed: [{finding.code}] {finding.message}", reason) for finding, reason in self.unfixed]
        entries.append((f"{summary.title(self.report)}: {self.report.verdict}", ""))
        if self.applied:
            loading = " Run `import placement_audit.rewrites` before loading it from a file." * self.needs_package
            use = "The original, and the layers or optimizer that you hold in other variables, are not part of it."
            entries.append(("next: train and save the fixed model (in Python, `.model`)", use + loading))
        else:
            entries.append((f"nothing was changed{'' if self.unfixed else ': nothing to fix'}", ""))
        lines = []
        for headline, detail in entries:
            lines.append(phrases.printable(headline))
            lines += textwrap.wrap(phrases.printable(detail), 100, initial_indent="  ", subsequent_indent="  ")
        return "\n".join(lines)


def fixed_copy(case: Situation, allow_changes: bool) -> Fixed:
    """A copy of the case's model, with each rewrite that passes its check."""
    applied: list[Suggestion] = []
    with progress("fix") as show:
        show("auditing the model")
        verifier = Verifier(case)  # first, since its audit builds the model
        while True:
            trials = _trials(verifier, allow_changes, show)
            same = [trial for trial in trials if trial.effect == "same"]
            changing = [trial for trial in trials if allow_changes and not trial.rejection_reason]
            if not (same or changing) or len(applied) == MAX_REWRITES:
                break
            chosen = min(same, key=lambda trial: trial.ops_on_cpu) if same else changing[0]
            applied.append(chosen.suggestion())
            verifier = verifier.after(chosen)
    fixed = verifier.case.model if applied else copy_model(case.model)
    unfixed = tuple(Unfixed(finding, _why_not(finding, trials)) for finding in _open(verifier.report))
    restarts = steps_taken(fixed) < steps_taken(case.model)
    if restarts and not allow_changes:
        raise AuditError("The fixed model's optimizer would lose its state; allow_changes=True accepts that.")
    return Fixed(fixed, tuple(applied), unfixed, verifier.report, saved.is_used_by(fixed), case.reaudit, restarts)


def _trials(verifier: Verifier, allow_changes: bool, show: Progress) -> list[Verification]:
    """Try rewrites until one will do: those for the worst finding first, and those that change the algorithm last."""
    findings = verifier.report.findings
    rewrites = proposals(verifier.case, [])  # the report already lists any proposer that fails
    trials: list[Verification] = []
    for rewrite in sorted(rewrites, key=lambda r: (not r.keeps_algorithm, min(map(findings.index, r.findings)))):
        if not (rewrite.keeps_algorithm or allow_changes):
            named = replace(rewrite, title="train with another algorithm") if rewrite.last_resort else rewrite
            trials.append(Verification(named, "it changes training; allow_changes=True tries it"))
        elif _is_worth_trying(rewrite, trials):
            show(phrases.printable(f"checking: {rewrite.title}"))
            trials.append(verifier.attempt(rewrite))
    return trials


def _is_worth_trying(rewrite: Proposal, trials: list[Verification]) -> bool:
    """After one that keeps the numbers, only its rivals are, and only if it sends other work to the CPU."""
    if not rewrite.keeps_algorithm:
        return all(trial.rejection_reason for trial in trials)
    same = next((trial for trial in trials if trial.effect == "same"), None)
    if same is None:
        return True
    return same.adds_fallback and not rewrite.last_resort and bool({*rewrite.findings} & {*same.rewrite.findings})


def _open(report: Report) -> list[Finding]:
    """What is still wrong, and one note for each piece of advice that is not given already."""
    findings: list[Finding] = []
    for finding in report.findings:
        advised = {suggestion for earlier in findings for suggestion in earlier.suggestions}
        has_new_advice = finding.code == "host-work" and not advised.issuperset(finding.suggestions)
        if is_grave(finding) or finding.code in HARMS or has_new_advice:
            findings.append(finding)
    return findings


def _why_not(finding: Finding, trials: list[Verification]) -> str:
    reasons = []
    for trial in (trial for trial in trials if finding in trial.rewrite.findings):
        outcome = trial.rejection_reason or f"{trial.evidence.rstrip('.')}; allow_changes=True applies it"
        reasons.append(f'"{trial.rewrite.title}": {outcome[0].lower()}{outcome[1:]}.')
    what_else = [f"What can be done: {suggestion.title}." for suggestion in finding.suggestions[:1]]
    return " ".join([*dict.fromkeys(reasons or ["No rewrite of the model is known for it."]), *what_else])

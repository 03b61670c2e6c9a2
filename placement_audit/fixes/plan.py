"""Attach suggestions to a report's findings, and check them if asked to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from placement_audit import errors
from placement_audit.codes import CODES, MAX_NEGLIGIBLE_SHARE, kind_of
from placement_audit.fixes import line_edits
from placement_audit.predict.rules.context import listed
from placement_audit.predict.rules.cpu_work import ON_INPUTS_ALONE
from placement_audit.report import advice, upgrades
from placement_audit.report.model import Finding, Rank, Report, Suggestion
from placement_audit.rewrites import compiling, embedding, ops, precision, preprocessing, recurrent
from placement_audit.rewrites.equivalents import EQUIVALENTS, replacing
from placement_audit.rewrites.proposal import Proposal, Situation, defect_of, literal
from placement_audit.support.phrases import ADDED_LINE
from placement_audit.targets.defects.fixes import REWRITE
from placement_audit.transforms import selection

if TYPE_CHECKING:
    from placement_audit.fixes.verifier import Verification

_EQUIVALENT_OPS = "equivalent-ops"  # the id of advice to write an op with others
_FIXABLE = [code for code, record in CODES.items() if record.fixable]

# By the id of their advice. Best first: what leaves the model as it is, then what keeps the work on the GPU.
_PROPOSERS = {
    "no-jit": compiling.propose_without_xla,
    "float32": precision.propose,
    "counterpart-optimizer": compiling.propose_counterpart,
    "recurrent-layer": recurrent.propose,
    _EQUIVALENT_OPS: ops.propose,
    "embedding-update": embedding.propose,
    "embedding-fallback": embedding.propose_for_fallbacks,
    "other-optimizer": compiling.propose_others,
}
_BARE_CELLS = {f"RNN({name}Cell)": f"use {name} for RNN({name}Cell)" for name in ("LSTM", "GRU")}
_BY_CAUSE: dict[str | None, Suggestion] = {"mask": advice.PAD_ON_THE_RIGHT, "loss-scaling": advice.FULL_PRECISION}


def suggest(case: Situation, verify: bool = False) -> Report:
    """The report with suggestions on its findings, best first. Without `verify`, nothing is copied or traced."""
    report = case.report
    faults: list[str] = []
    rewrites = proposals(case, faults)
    with errors.reported("Looking for rewrites of ops", faults):
        rewrites += _the_line(case)
    rewrites.sort(key=lambda rewrite: rewrite.rank)
    trials = _try_all(case, rewrites) if verify and case.model is not None else None
    faster = [advice.FASTER_WITH_LINE] if not case.rewritten and advice.line_is_faster(report) else []
    findings = []
    for finding in report.findings:
        offered, notes = _unverified(finding, rewrites) if trials is None else _verified(finding, case, trials)
        with errors.reported("Looking for an edit of the line", faults):
            rank = Rank.OTHER if any(each.effect == "same" for each in offered) else Rank.EDIT  # after what was checked
            offered = [*(replace(each, rank=rank) for each in line_edits.propose(finding, case)), *offered]
        # The line that all findings share takes the place of a rule's own.
        offered += [line_edits.on_the_users_line(finding, case, s) for s in finding.suggestions if s.id != advice.LINE]
        is_about_a_loop = finding.code == "slow-recurrent" or kind_of(finding.cause) == "rnn-loop"
        if is_about_a_loop and not any(each.id == advice.LINE for each in offered):
            offered += faster
        offered = [_unless_slower(finding, each, case) for each in (*offered, *_advice(finding, case, faults))]
        if all(each.rank == Rank.LAST for each in offered):
            offered += _without_a_fix(finding, case)
        suggestions = upgrades.usable_first(offered, case.target)
        findings.append(replace(finding, suggestions=tuple(suggestions), notes=(*finding.notes, *notes)))
    has_line = any(rewrite.id == advice.LINE for rewrite in rewrites)
    for_step = [advice.FASTER_ON_CPU] * _cpu_is_fastest(case) + ([] if has_line else faster)
    return replace(
        report,
        findings=tuple(findings),
        advice=tuple(upgrades.usable_first(for_step, case.target)),
        unchecked=(*report.unchecked, *dict.fromkeys(faults)),
    )


def proposals(case: Situation, faults: list[str]) -> list[Proposal]:
    """The rewrites that may help. A proposer that raises adds a sentence to `faults`."""
    rewrites: list[Proposal] = []
    if case.model is not None and (case.report.wrong_numbers or case.findings(*_FIXABLE)):
        for name, propose in _PROPOSERS.items():
            # An optimizer or a layer of the user's may raise anything, and the audit is worth having without advice.
            with errors.reported("Looking for a rewrite", faults):
                rewrites += (replace(rewrite, id=name) for rewrite in propose(case))
    return rewrites


def _cpu_is_fastest(case: Situation) -> bool:
    """The rule for small workloads tells whether the CPU clearly beats the step as it is."""
    on_cpu, with_line = case.report.seconds_on_cpu, case.report.seconds_with_rewrites
    return bool(case.findings("small-workload")) and (on_cpu is None or with_line is None or on_cpu <= with_line)


def _unless_slower(finding: Finding, suggestion: Suggestion, case: Situation) -> Suggestion:
    """Where the plan would rather leave an op on the CPU than replace it, replacing it in the model loses too."""
    was_left = case.rewritten and selection.is_metal(case.target) and finding.code == "cpu-fallback"
    loses = (was_left or finding.left_by_rewrites) and suggestion.id == _EQUIVALENT_OPS
    if not loses or suggestion.verified:  # a verified one was timed by its own audit
        return suggestion
    return _as_last(suggestion, "is not estimated to beat the fallback")


def _as_last(suggestion: Suggestion, why: str) -> Suggestion:
    detail = suggestion.detail if suggestion.rank == Rank.LAST else f"It {why}. {suggestion.detail}".strip()
    return replace(suggestion, rank=Rank.LAST, detail=detail)


def _unverified(finding: Finding, rewrites: Sequence[Proposal]) -> tuple[list[Suggestion], list[str]]:
    """Of the last resorts, only the first other algorithm: which of them place is found by trying."""
    own = [rewrite for rewrite in rewrites if finding in rewrite.findings]
    others = [rewrite for rewrite in own if rewrite.last_resort and not rewrite.keeps_algorithm]
    return [rewrite.unverified() for rewrite in own if not rewrite.last_resort or rewrite in others[:1]], []


def _try_all(case: Situation, rewrites: Sequence[Proposal]) -> list[Verification]:
    from placement_audit.fixes.verifier import Verifier  # it imports the planner, which a plain audit does without

    verifier = Verifier(case)
    trials: list[Verification] = []
    for rewrite in rewrites:
        same = [trial for trial in trials if trial.effect == "same"]
        if not rewrite.last_resort or not all(any(t.fixes(finding) for t in same) for finding in rewrite.findings):
            trials.append(verifier.attempt(rewrite))
    return trials


def _verified(finding: Finding, case: Situation, trials: Sequence[Verification]) -> tuple[list[Suggestion], list[str]]:
    """The trials that help the finding, and a note on each that does not."""
    suggestions, notes = [], []
    for trial in (trial for trial in trials if finding in trial.rewrite.findings):
        rewrite = trial.rewrite
        if trial.fixes(finding) or (not trial.rejection_reason and (rewrite.only_ops or rewrite.only_layers)):
            ran = trial.applied is None or trial.applied & _rewrites_for(finding, case)
            suggestions.append(_after_trial(finding, case, trial if ran else trial.uncompared()))
        elif not rewrite.last_resort:
            notes.append(f'tried "{rewrite.title}": {trial.rejection_reason or "the finding remains"}')
    return sorted(suggestions, key=lambda each: (each.effect == "changes-training", not each.verified)), notes


def _after_trial(finding: Finding, case: Situation, trial: Verification) -> Suggestion:
    suggestion = trial.suggestion(finding)
    if suggestion.id == advice.LINE:
        return replace(suggestion, rank=Rank.LINE)
    if finding.consequence == "slow" and trial.report and advice.is_slower(trial.report.seconds, than=case.report):
        return _as_last(suggestion, "is estimated to make the step slower")
    keeps_numbers = suggestion.verified and suggestion.effect == "same"
    return replace(suggestion, rank=trial.rewrite.rank if keeps_numbers else Rank.OTHER)


# The added line.


def _the_line(case: Situation) -> list[Proposal]:
    """For the findings that it removes. It may cost time only to stop a crash or wrong numbers."""
    findings = [] if case.rewritten else [each for each in case.report.findings if _goes_with_line(each, case)]
    is_for_speed = all(finding.consequence == "slow" for finding in findings)
    if not findings or (is_for_speed and advice.is_slower(case.report.seconds_with_rewrites, than=case.report)):
        return []
    title = advice.title_of_line(len(findings))
    detail = "The model, and what it saves, stay as they are. `--rewrite` shows the result."
    keeps_update = not any(op.phase == "optimizer" for op in case.culprits(*findings))
    return [Proposal(title, ADDED_LINE, findings, detail, keeps_update=keeps_update, id=advice.LINE)]


def _goes_with_line(finding: Finding, case: Situation) -> bool:
    """The plan has the last word: it leaves an op on the CPU where its replacement would be slower."""
    if case.target.measurements.fix_works(defect_of(finding) or "", REWRITE.name) is False:
        return False
    if finding.left_by_rewrites is None:
        return bool(_rewrites_for(finding, case))
    return not finding.left_by_rewrites


def _rewrites_for(finding: Finding, case: Situation) -> set[str]:
    """The names of the rewrites that together fix the whole finding. Empty if any part would be left."""
    records = selection.rewrites_for(finding, case.target)
    names = {record.name for record in records}
    if finding.code in ("known-defect", "kernel-refusal"):
        return names
    if not names or case.involves_float64(finding):
        return set()
    if any(record.causes for record in records):  # it goes whole, and not op by op
        return names
    ops = [op for op in case.culprits(finding) if not any(each.takes_along(op.op, op.dtype) for each in records)]
    left = {op.op for op in ops}.intersection(finding.op_types)
    return names if len(selection.fixable(left, case.target)) == len(left) else set()


# Advice that no rewrite can carry out.


def _advice(finding: Finding, case: Situation, faults: list[str]) -> list[Suggestion]:
    found: list[Suggestion] = []
    if case.model is not None:
        with errors.reported("Looking for preprocessing layers to move", faults):
            found += filter(None, [preprocessing.advise(finding, case)])
    elif finding.code in _FIXABLE:
        found += _without_model(finding, case)
    found += filter(None, [_BY_CAUSE.get(kind_of(finding.cause))])
    if finding.share is not None and finding.share < MAX_NEGLIGIBLE_SHARE:
        return [*found, advice.ACCEPT_NEGLIGIBLE]  # not worth an upgrade, let alone the GPU
    if case.model is not None and finding.cause and ON_INPUTS_ALONE in finding.cause.details and not found:
        found.append(advice.INTO_THE_PIPELINE)
    if finding.code in _FIXABLE:
        found += _upgrade(finding, case)
    return found


def _without_a_fix(finding: Finding, case: Situation) -> list[Suggestion]:
    is_explanation = finding.code == "slow-recurrent" and case.caused_by("rnn-loop")
    if is_explanation or finding.code not in _FIXABLE:  # the loop's fallback has the help
        return []
    return [advice.RUN_ON_CPU if finding.severity == "error" else advice.MEASURE]


def _upgrade(finding: Finding, case: Situation) -> list[Suggestion]:
    """If a later tensorflow-metal has a kernel for every op type that the finding blames."""
    if finding.code in ("xla-unsupported", "slow-recurrent", "device-mismatch"):
        return []
    nodes = case.culprits(finding)
    needs: list[upgrades.Need] = []
    for op_type in finding.op_types:
        # An op that Grappler brings in is not among the nodes, and has the dtype of those that it replaces.
        dtypes = {op.dtype for op in [op for op in nodes if op.op == op_type] or nodes}
        needs += [(op_type, {"T": dtype, "dtype": dtype} if dtype else {}) for dtype in dtypes]
    return upgrades.upgrade(needs, case.target)


def _without_model(finding: Finding, case: Situation) -> list[Suggestion]:
    """What the op types alone allow, for a function or a SavedModel."""
    if case.involves_float64(finding):
        return [advice.FLOAT32_FUNCTION]
    if finding.code == "slow-recurrent" and finding.cause and finding.cause.details:
        changes = listed(_BARE_CELLS.get(obstacle, f"drop {obstacle}") for obstacle in finding.cause.details)
        regain = Suggestion(f"{changes}, to regain the fused kernel", id="fused-rnn")
        return [] if recurrent.would_lose_mask(finding.layers, case) else [regain]
    if kind_of(finding.cause) == "op-needs-xla":
        return []
    if finding.code == "xla-unsupported":
        return [_decorate(["no-xla"], "remove jit_compile=True, and run nested compiled functions without XLA")]
    if names := replacing(finding.op_types):
        return [_decorate(list(names), "; ".join(EQUIVALENTS[name].title for name in names))]
    if kind_of(finding.cause) == "compiled-on-other-device":
        return [advice.ONE_DEVICE]
    if finding.code in ("colocation-conflict", "device-mismatch"):
        return [advice.VARIABLES_ON_CPU]
    return []


def _decorate(names: list[str], title: str) -> Suggestion:
    decorator = f"rewrites.equivalent_ops({', '.join(map(literal, names))})"
    code = (
        "import tensorflow as tf\nfrom placement_audit import rewrites\n\n\n"
        "def rewritten(function):  # in place of @tf.function\n"
        f"    return tf.function({decorator}(function))"
    )
    detail = "It acts while Python is traced, so a SavedModel must be exported anew."
    return Suggestion(title, code, detail=detail, id=_EQUIVALENT_OPS)

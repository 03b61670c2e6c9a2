"""Take an embedding table out of a colocation conflict.

A gather gives a sparse gradient, whose update needs ops that the target may lack. Either the gradient is made
dense, or the table and its slots move to the CPU, where those ops are.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from placement_audit.compat import optimizers
from placement_audit.compat.layers import descendants, own_weights
from placement_audit.compat.types import Model
from placement_audit.compat.variables import recreate, storage, variables_of, weight_name
from placement_audit.errors import AuditError
from placement_audit.report.model import Finding, PlacedOp
from placement_audit.rewrites import ops, proposal, saved
from placement_audit.rewrites.compiling import sparse_update_difference
from placement_audit.rewrites.editor import ModelEditor
from placement_audit.rewrites.proposal import Proposal, Situation
from placement_audit.support.iterables import unique
from placement_audit.support.phrases import size

_SPARSE = re.compile("Gather|Scatter|SparseApply|Unique|SegmentSum")


def pin_to_cpu(model: Model, weights: Iterable[str]) -> Any:
    """A copy of the model that keeps the named weights, and their optimizer slots, on the CPU."""
    names = {weights} if isinstance(weights, str) else set(weights)
    editor = ModelEditor(model)
    optimizer = optimizers.unwrapped(getattr(editor.model, "optimizer", None))
    held = [(layer, *each) for layer in descendants(editor.model) for each in enumerate(own_weights(layer))]
    if missing := names - {weight_name(weight) for _, _, weight in held}:
        raise AuditError(f'The model "{model.name}" has no weight "{min(missing)}": build the model first.')
    for layer, position, weight in held:
        if weight_name(weight) in names:
            saved.pin(layer, position, list(weight.shape))
            saved.remember(editor.model, layer, "pin", position=position, shape=list(weight.shape))
            slots = optimizers.slots_of(optimizer, weight) if optimizer is not None else {}
            for slot in {id(slot): slot for slot in slots.values()}.values():
                recreate(slot, on_cpu=True)
    return editor.finished()


def propose_for_fallbacks(case: Situation) -> Iterator[Proposal]:
    """The update places, but its handling of the sparse gradient runs on the CPU."""
    findings = [
        finding
        for finding in case.report.fallbacks
        if all(_SPARSE.search(op) or op == "IsNan" for op in finding.op_types)  # Keras 3 divides slices with it
        and all(op.phase == "optimizer" for op in case.culprits(finding))
    ]
    readers = unique(_readers(case.report.op_records)) if findings else ()
    if labels := [label for label in readers if label in case.layers and case.layers[label].trainable_weights]:
        tables = [weight for label in labels for weight in own_weights(case.layers[label]) if weight.trainable]
        yield _dense(case, labels, tables, findings)


def propose(case: Situation) -> Iterator[Proposal]:
    conflicts = [finding for finding in case.report.conflicts if _is_sparse(finding, case)]
    findings = conflicts + case.findings("device-mismatch")
    named = {name.removesuffix(":0") for finding in findings for name in finding.variables}
    tables = [weight for weight in variables_of(case.model) if weight_name(weight) in named]
    if not tables:
        return
    if conflicts:
        labels = [label or case.model.name for label in _readers(_colocated(conflicts, case))]
        yield _dense(case, labels or _holders(tables, case), tables, conflicts)
    yield Proposal(
        title=f"keep {'the table and its' if len(tables) == 1 else 'the tables and their'} slots on the CPU",
        snippet=proposal.rewrite_call("pin_to_cpu", case.model, unique(map(weight_name, tables))),
        findings=findings,
        detail=f"{_cost(tables)} of weights stay in host memory, and each batch's rows are copied to the GPU and back.",
    )


def _dense(case: Situation, labels: list[str], tables: list[Any], findings: list[Finding]) -> Proposal:
    optimizer = case.optimizer
    # A sparse update applies momentum only to the rows in the batch, which the sample might not show.
    is_lazy = optimizer is not None and optimizers.is_legacy(optimizer) and bool(optimizer.get_config().get("momentum"))
    difference = "" if optimizer is None else sparse_update_difference(optimizer)
    detail = f"Each training step then writes a gradient of {_cost(tables)} and updates every row."
    settings = {"detail": detail, "keeps_algorithm": not is_lazy, "may_change_training": difference}
    return ops.replacing_ops(case.model, ["dense-gradient"], labels, findings, **settings)


def _cost(tables: list[Any]) -> str:
    return size(sum(math.prod(table.shape) * storage(table).dtype.size for table in tables))


def _readers(placed: Iterable[PlacedOp]) -> list[str | None]:
    """The layers that look rows up with these ops."""
    return [op.layer for op in placed if "Gather" in op.op and op.phase == "forward"]


def _colocated(findings: Iterable[Finding], case: Situation) -> list[PlacedOp]:
    groups = {op.group for op in case.culprits(*findings)} - {None}
    return [op for op in case.report.op_records if op.group in groups]


def _is_sparse(finding: Finding, case: Situation) -> bool:
    op_types = {*finding.op_types, *(op.op for op in _colocated([finding], case))}
    return any(map(_SPARSE.search, op_types)) and not case.involves_float64(finding)


def _holders(tables: list[Any], case: Situation) -> list[str]:
    wanted = set(map(id, tables))
    labels = [label for label, layer in case.layers.items() if wanted & set(map(id, own_weights(layer)))]
    return labels or [case.model.name]

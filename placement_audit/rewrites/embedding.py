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
from placement_audit.compat.layers import descendants, named_layers, own_weights
from placement_audit.compat.types import Model
from placement_audit.compat.variables import recreate, storage, variables_of, weight_name
from placement_audit.errors import AuditError
from placement_audit.report.model import Finding, Report
from placement_audit.rewrites import ops, proposal, saved
from placement_audit.rewrites.editor import ModelEditor
from placement_audit.rewrites.optimizer import sparse_update_difference
from placement_audit.rewrites.proposal import Proposal, Situation, culprits, involves_float64
from placement_audit.support.iterables import unique
from placement_audit.support.phrases import size
from placement_audit.tracing.emulation import optimizer_on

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


def propose_for_fallbacks(report: Report, case: Situation) -> Iterator[Proposal]:
    """The update places, but its handling of the sparse gradient runs on the CPU."""
    findings = [
        finding
        for finding in report.fallbacks
        if all(_SPARSE.search(op) or op == "IsNan" for op in finding.op_types)  # Keras 3 divides slices with it
        and all(op.phase == "optimizer" for op in culprits(report, finding))
    ]
    layers = named_layers(case.model) if findings else {}
    readers = dict.fromkeys(op.layer for op in report.op_records if "Gather" in op.op and op.phase == "forward")
    labels = [label for label in readers if label in layers and layers[label].trainable_weights]
    if labels:
        tables = [weight for label in labels for weight in own_weights(layers[label]) if weight.trainable]
        yield _dense(case, labels, tables, findings)


def propose(report: Report, case: Situation) -> Iterator[Proposal]:
    findings = [
        finding
        for finding in report.findings
        if finding.code == "device-mismatch" or (finding.code == "colocation-conflict" and _is_sparse(report, finding))
    ]
    named = {name.removesuffix(":0") for finding in findings for name in finding.variables}
    tables = [weight for weight in variables_of(case.model) if weight_name(weight) in named]
    if not tables:
        return
    conflicts = [finding for finding in findings if finding.code == "colocation-conflict"]
    if conflicts:
        readers = [op.layer for op in _bystanders(report, conflicts) if "Gather" in op.op and op.phase == "forward"]
        labels = [label or case.model.name for label in readers] or _holders(case.model, tables)
        yield _dense(case, labels, tables, conflicts)
    yield Proposal(
        title=f"keep {'the table and its' if len(tables) == 1 else 'the tables and their'} slots on the CPU",
        snippet=proposal.rewrite_call("pin_to_cpu", case.model, unique(map(weight_name, tables))),
        findings=tuple(findings),
        detail=f"{_cost(tables)} of weights stay in host memory, and each batch's rows are copied to the GPU and back.",
    )


def _dense(case: Situation, labels: list[str], tables: list[Any], findings: list[Finding]) -> Proposal:
    optimizer = optimizers.unwrapped(optimizer_on(case.model, case.target))
    # A sparse update applies momentum only to the rows in the batch, which the sample might not show.
    is_lazy = optimizer is not None and optimizers.is_legacy(optimizer) and bool(optimizer.get_config().get("momentum"))
    difference = "" if optimizer is None else sparse_update_difference(optimizer)
    detail = f"Each training step then writes a gradient of {_cost(tables)} and updates every row."
    settings = {"detail": detail, "keeps_algorithm": not is_lazy, "may_change_training": difference}
    return ops.replacing_ops(case.model, ["dense-gradient"], labels, findings, **settings)


def _cost(tables: list[Any]) -> str:
    return size(sum(math.prod(table.shape) * storage(table).dtype.size for table in tables))


def _bystanders(report: Report, findings: Iterable[Finding]) -> list[Any]:
    groups = {op.group for finding in findings for op in culprits(report, finding)} - {None}
    return [op for op in report.op_records if op.group in groups]


def _is_sparse(report: Report, finding: Finding) -> bool:
    if involves_float64(report, finding):
        return False
    return any(map(_SPARSE.search, {*finding.op_types, *(op.op for op in _bystanders(report, [finding]))}))


def _holders(model: Model, tables: list[Any]) -> list[str]:
    wanted = set(map(id, tables))
    labels = [label for label, layer in named_layers(model).items() if wanted & set(map(id, own_weights(layer)))]
    return labels or [model.name]

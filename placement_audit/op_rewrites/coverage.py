"""What `enable_rewrites()` can fix, for advice. This works without TensorFlow.

A rewrite may still refuse a given node, so `audit(..., rewrite=True)` has the last word.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from placement_audit.op_rewrites import registry
from placement_audit.op_rewrites.records import Rewrite
from placement_audit.op_rewrites.selection import is_metal
from placement_audit.targets import Target

if TYPE_CHECKING:
    from placement_audit.report.model import Finding

_TOO_WIDE = frozenset({"float64", "complex128"})  # the GPU has no arithmetic for these, and no rewrite narrows
_PLACEMENT_CODES = ("cpu-fallback", "colocation-conflict", "missing-kernel")
# The rewrites that keep Grappler from bringing in an op, by that op or by the one that it replaces.
_AVOID_GRAPPLER = {"grappler-exponentials": {"Expm1", "Log1p"}, "constant-masks": {"LogicalAnd", "LogicalOr"}}


def fixable(op_types: Iterable[str], target: Target | None = None) -> tuple[str, ...]:
    """Those of the op types, which lack a GPU kernel, that a rewrite takes off the CPU."""
    return tuple(op for op in dict.fromkeys(op_types) if rewrites_of(op, target))


def rewrites_of(op_type: str, target: Target | None = None) -> tuple[Rewrite, ...]:
    """The rewrites for an op that lacks a GPU kernel, without those that `selftest` ruled out on the target."""
    return tuple(record for record in rewrites_touching(op_type, target) if record.replaces_missing_kernel)


def rewrites_touching(op_type: str, target: Target | None = None) -> tuple[Rewrite, ...]:
    """Those too that avoid a defect of the op's kernel."""
    return tuple(record for record in registry.by_op().get(op_type, ()) if _usable(record, target))


def fixes_defect(name: str, target: Target | None = None) -> bool:
    return any(name in record.defects and _usable(record, target) for record in registry.rewrites().values())


def rewrites_for(
    finding: Finding, target: Target | None = None, dtypes: Iterable[str | None] = ()
) -> tuple[Rewrite, ...]:
    """The rewrites that deal with a finding, or with some of its ops. `dtypes` are those of the ops that it blames."""
    records = registry.rewrites()
    kind, details = (finding.cause.kind, finding.cause.details) if finding.cause else ("", ())
    if finding.code == "xla-unsupported" and kind not in ("op-needs-xla", "no-xla-kernel"):
        found = [records["forced-xla"]]
    elif kind == "grappler-rewrite":
        found = [records[name] for name, ops in _AVOID_GRAPPLER.items() if not ops.isdisjoint(details)]
    elif kind == "single-device-body":
        found = [records["single-device-loops"]]
    elif finding.code in _PLACEMENT_CODES or kind == "op-needs-xla":
        found = [record for op in finding.op_types for record in rewrites_of(op)[:1]]
    elif finding.code in ("known-defect", "kernel-refusal"):
        found = [record for record in records.values() if kind == "defect" and details[0] in record.defects]
    else:
        found = []
    if not _TOO_WIDE.isdisjoint(dtypes):
        found = [record for record in found if record.fixes != "slow"]
    return tuple(record for record in dict.fromkeys(found) if _usable(record, target))


def _usable(record: Rewrite, target: Target | None) -> bool:
    if target is None:
        return True
    measured = target.measurements
    is_slower = record.fixes == "slow" and measured.rewrite_is_slower(record.name)
    return is_metal(target) and not is_slower and not measured.rewrite_is_wrong(record.name)

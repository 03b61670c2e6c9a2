"""What tensorflow-metal is known to compute wrongly or to refuse. Nothing here imports TensorFlow.

Each defect is one record, in the file for its kind. `audit`, `diagnose`, `selftest`, the rewrites and the manual all
read these records, so a new one needs no change elsewhere.
"""

from __future__ import annotations

from placement_audit.targets.defects import graph_pass, ignored_arguments, refusals, reported
from placement_audit.targets.defects.record import Defect, Fix, OpCall, ProbeUnavailable
from placement_audit.targets.target import Target

__all__ = ["DEFECTS", "Defect", "Fix", "OpCall", "ProbeUnavailable", "by_name", "defects_of"]

DEFECTS: tuple[Defect, ...] = tuple(
    record
    for module in (graph_pass, ignored_arguments, refusals, reported)
    for record in vars(module).values()
    if isinstance(record, Defect)
)


def by_name(name: str) -> Defect:
    return {defect.name: defect for defect in DEFECTS}[name]


def defects_of(target: Target) -> tuple[Defect, ...]:
    """The defects of the target's release of the plugin. What `selftest` measured there overrules the records."""
    presences = ((defect, target.measurements.defect(defect.name)) for defect in DEFECTS)
    return tuple(
        defect
        for defect, presence in presences
        if presence == "present" or (presence == "untried" and target.plugin in defect.plugins)
    )

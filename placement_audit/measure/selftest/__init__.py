"""Measure this machine's GPU against all that the library believes, in an order in which no part disturbs another."""

from __future__ import annotations

from dataclasses import replace

from placement_audit.errors import AuditError
from placement_audit.measure.selftest import beliefs, costs, defect_probes, kernels
from placement_audit.measure.selftest.session import anonymous, describe, probe_worker
from placement_audit.measure.worker import START_SECONDS, Failure
from placement_audit.support.progress import progress
from placement_audit.targets import Target
from placement_audit.targets.defects import DEFECTS
from placement_audit.targets.measurements import Measurements
from placement_audit.transforms.registry import rewrites


def selftest(timeout: float, sandbox_problem: str | None) -> Target:
    """This machine as a target, with its measurements. `timeout` is the seconds after which a probe is said to hang.

    `sandbox_problem` is what came of confining a program, which this package cannot try.

    Raises:
        AuditError: TensorFlow does not start, or sees no GPU.
    """
    with progress("selftest") as show, probe_worker(START_SECONDS) as worker:
        show("starting TensorFlow")
        try:
            target, versions = worker.run(describe)
        except Failure as failure:
            raise AuditError(f"TensorFlow's devices and kernels could not be read ({failure}).") from None
        if not target.has_gpu:
            raise AuditError(
                "TensorFlow sees no GPU here, so there is nothing to test; `placement-audit doctor` says why."
            )
        worker.timeout = timeout
        shipped = beliefs.shipped_target(target)
        found = Measurements(
            machine=versions,
            table=shipped.name if shipped else None,
            differences=beliefs.differences(shipped, target) if shipped else (),
            beliefs=(*beliefs.measure(worker, shipped or target, show), beliefs.sandbox(sandbox_problem)),
            kernels=tuple(kernels.measure(worker, target, show)),
        )
        show("costs")
        try:
            found = replace(found, costs=worker.run(costs.measure))
        except Failure as failure:
            found = replace(found, costs_failure=anonymous(failure))
        found = replace(found, rewrites=tuple(kernels.measure_rewrites(worker, rewrites(), show)))
        found = replace(found, defects=defect_probes.measure(worker, DEFECTS, target.plugin, found, show))
    return replace(target, measurements=found)

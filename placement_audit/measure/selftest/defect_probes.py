"""Try each known defect's probe, and then its fixes."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence
from unittest import mock

from placement_audit.compat.lazy import np, tf
from placement_audit.measure.selftest.render import applicable_fixes
from placement_audit.measure.selftest.session import anonymous, grappler_options
from placement_audit.measure.worker import Failure, Worker
from placement_audit.support import numerics
from placement_audit.support.progress import Progress
from placement_audit.targets.defects import Defect, ProbeUnavailable, by_name
from placement_audit.targets.measurements import DefectResult, FixResult, Measurements, Presence


def measure(
    worker: Worker, defects: Sequence[Defect], plugin: str | None, so_far: Measurements, show: Progress
) -> tuple[DefectResult, ...]:
    """Fixes are tried for the defects that are present."""
    # If a kernel aborts on ordinary arguments, a probe's abort says nothing about its defect.
    kernels_abort = any((result.outcome, result.dtype) == ("aborts", "float32") for result in so_far.kernels)

    def attempt(defect: Defect, fix: str | None) -> tuple[Presence, str, bool]:
        """Whether the defect shows, how, and whether the probe aborted or hung."""
        if defect.probe is None:
            return "untried", "it has no probe", False
        show("defects", f"{defect.name} with {fix}" if fix else defect.name)
        if defect.probe.own_process:
            worker.restart()
        try:
            outcome, detail = worker.run(_probe, defect.name, fix)
        except Failure as failure:
            shows_defect = failure.died and not failure.timed_out and not kernels_abort
            return "present" if shows_defect else "untried", anonymous(failure), failure.died
        return outcome, anonymous(detail), False

    results = {}
    # Those that share a process come first, since each of the others leaves none to share.
    for defect in sorted(defects, key=lambda defect: bool(defect.probe and defect.probe.own_process)):
        outcome, detail, stopped = attempt(defect, None)
        fixes = applicable_fixes(defect, plugin, so_far.machine) if outcome == "present" else ()
        tried = tuple(FixResult(fix.name, *attempt(defect, fix.name)[:2]) for fix in fixes if fix.testable)
        results[defect.name] = DefectResult(defect.name, outcome, detail, tried, stopped)
    return tuple(results[defect.name] for defect in defects)


def _probe(name: str, fix_name: str | None) -> tuple[Presence, str]:
    """In the child: whether the defect shows, and how."""
    from placement_audit.transforms.gate import enable_rewrites

    defect = by_name(name)
    fix = next((fix for fix in defect.fixes if fix.name == fix_name), None)
    assert defect.probe is not None
    try:
        with contextlib.ExitStack() as undo:
            if fix:  # as its snippet applies it, but in a process that has already started
                undo.enter_context(mock.patch.dict(os.environ, fix.environment))
                undo.enter_context(grappler_options(fix.grappler))
                undo.enter_context(enable_rewrites() if fix.rewrite else contextlib.nullcontext())
            got, expected = ((fix and fix.run) or defect.probe.run)()
    except ProbeUnavailable as reason:
        return "untried", str(reason)
    except tf.errors.OpError as error:
        is_known = defect.log_pattern and re.search(defect.log_pattern, error.message)
        lacks_kernel = isinstance(error, tf.errors.UnimplementedError | tf.errors.NotFoundError)
        return "untried" if lacks_kernel and not is_known else "present", str(Failure.of(error))
    found, wanted = numerics.as_real(got), numerics.as_real(expected)
    if found.shape == wanted.shape and np.allclose(found, wanted, defect.probe.rtol, defect.probe.atol):
        return "absent", ""
    return "present", numerics.describe_error(numerics.relative_error(got, expected))

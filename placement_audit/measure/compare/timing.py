"""Run a model's own step on both sides, at each batch size: its time, and whether it gives the same results."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from placement_audit.compat.layers import named_layers
from placement_audit.errors import AuditError
from placement_audit.measure import graph_jobs
from placement_audit.measure.compare.accuracy import NumberCheck, Side
from placement_audit.measure.compare.differences import update_errors
from placement_audit.measure.compare.result import Comparison, Divergence, Spread, Timing
from placement_audit.measure.packing import pack, without_randomness
from placement_audit.measure.worker import Failure
from placement_audit.support import numerics, phrases

_SLOW_STEP_MS = 2000  # of the default batch sizes, none is tried after a step this slow
_SHARE_OF_MEMORY = 0.25

_TRAINED_CALLS = 3  # an optimizer's momentum shows from the second
_NUDGE, _ROUGH_NUDGE = 1e-5, 4e-3  # a little more than two devices' rounding differs by, in 32 and in 16 bits
_SPREADS_ALLOWED = 3

_OUT_OF_MEMORY = re.compile(
    r"ResourceExhausted|MemoryError|SIGKILL|bad_alloc|OutOfMemory|Insufficient ?Memory|> 2\*\*32"
)


@dataclass(eq=False)
class _StepFailed(Exception):
    device: str
    failure: Failure


class _TimedStep:
    """The model's step on one side, which is timed when this is made. Whatever runs it raises `_StepFailed`."""

    def __init__(self, check: NumberCheck, side: Side, size: int, stage: str) -> None:
        self._device = "GPU" if side.target.has_gpu else "CPU"
        check.show(f"timing batches of {size:,} on the {self._device} ({stage})")
        batch = check.sample.batch(size)
        self.trace = side.trace(check.model, batch, batch_size=size)
        self._worker, self._program = side.worker, pack(self.trace, batch)
        # The position among the arguments of each float variable of a layer, by the variable's identity.
        self.weights = {
            id(each.value): position
            for position, each in enumerate(self.trace.arguments)
            if each.kind == "variable" and each.layer and each.value is not None and "float" in each.dtype
        }
        # With `steps_per_execution`, a function that is given the iterator runs several steps.
        loops = any(argument.kind == "iterator" for argument in self.trace.arguments)
        steps = int(getattr(check.model, "steps_per_execution", None) or 1) if loops else 1
        seconds = self._run(graph_jobs.measure, self._program)
        self.time = Spread(*(float(quartile) * 1000 / steps for quartile in np.percentile(seconds, (25, 50, 75))))

    def outputs(self) -> list[Any]:
        return self._run(graph_jobs.call, without_randomness(self._program))

    def changes(self, weights: Sequence[int], nudge: float = 0) -> list[Any]:
        """How a few calls change these weights, each of which first moves by about `nudge` of its value."""
        positions, feeds = [self.weights[weight] for weight in weights], list(self._program.feeds)
        random = np.random.default_rng(0)
        for position in positions if nudge else ():
            (value,) = feeds[position].arrays
            nudged = np.asarray(value * random.normal(1, nudge, value.shape), value.dtype)
            feeds[position] = feeds[position]._replace(arrays=(nudged,))
        program = without_randomness(self._program._replace(feeds=tuple(feeds)))
        values = self._run(graph_jobs.train, program, _TRAINED_CALLS, positions)
        before = (feeds[position].arrays[0] for position in positions)
        return [np.ravel(new).astype("float32") - np.ravel(old) for new, old in zip(values, before, strict=True)]

    def _run(self, job: Callable[..., list[Any]], *arguments: object) -> list[Any]:
        try:
            return self._worker.run(job, *arguments)
        except Failure as failure:
            raise _StepFailed(self._device, failure) from None


def with_steps(
    found: Comparison, check: NumberCheck, gpu: Side, sizes: Sequence[int], *, are_named: bool
) -> Comparison:
    """Add the time at each size and, up to the first that diverge, what the step's results show."""
    for position, size in enumerate(sizes):
        if position and not are_named and (cost := _excessive_cost(found.timing_records[-1], size, check)):
            return found.noting(f"Batches of {size:,} and up were left out, to save {cost}; name them to time them.")
        stage = f"{position + 1} of {len(sizes)}"
        try:
            on_cpu = _TimedStep(check, check.cpu, size, stage)  # first: what fails there is not the GPU's fault
            found = replace(found, subject=on_cpu.trace.subject)
            on_gpu = _TimedStep(check, gpu, size, stage)
            if found.agrees:
                check.show(f"comparing the results for batches of {size:,}")
                compared = _with_updates if on_cpu.trace.step == "train" else _with_outputs
                found = compared(found, check, on_cpu, on_gpu, size)
        except _StepFailed as failed:
            return _after_failure(found, failed.failure, failed.device, size)
        found = replace(found, timing_records=(*found.timing_records, Timing(size, on_cpu.time, on_gpu.time)))
    return found


def _excessive_cost(last: Timing, size: int, check: NumberCheck) -> str:
    if max(last.cpu.median, last.gpu.median) > _SLOW_STEP_MS:
        return "time"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return "memory" if size * check.bytes_per_row > _SHARE_OF_MEMORY * memory else ""


def _after_failure(found: Comparison, failure: Failure, device: str, size: int) -> Comparison:
    """A later batch that is merely too large for memory does not count against the GPU."""
    is_first = not found.timing_records
    if device == "CPU" and is_first and found.agrees:
        raise AuditError(
            f"The layers of {found.subject} agree, but its step does not run on the CPU in a process of its own "
            f"({failure}), so it cannot be compared."
        )
    if device == "GPU" and (is_first or not _OUT_OF_MEMORY.search(failure.message)):
        return replace(found, failure=str(failure) if is_first else f"with a batch of {size:,}, {failure}")
    return found.noting(f"A batch of {size:,} failed on the {device}: {failure}.")


def _with_outputs(found: Comparison, check: NumberCheck, cpu: _TimedStep, gpu: _TimedStep, size: int) -> Comparison:
    pairs = zip(gpu.outputs(), cpu.outputs(), strict=True)
    error = max((numerics.relative_error(mine, right) for mine, right in pairs if right is not None), default=0)
    if error <= check.tolerances.tolerance["output"]:
        return found
    label = next(iter(named_layers(check.model)))  # the model's own
    return replace(found, divergence=Divergence(label, "output", error), diverges_at=size)


def _with_updates(found: Comparison, check: NumberCheck, cpu: _TimedStep, gpu: _TimedStep, size: int) -> Comparison:
    """Training can amplify rounding without bound, so the CPU runs twice, to show how far this model does."""
    weights = [weight for weight in cpu.weights if weight in gpu.weights]
    got, expected = gpu.changes(weights), cpu.changes(weights)
    spreads = update_errors(cpu.changes(weights, _ROUGH_NUDGE if check.tolerances.is_rough else _NUDGE), expected)
    limits = [check.tolerances.tolerance["gradient"] + _SPREADS_ALLOWED * spread for spread in spreads]
    if loose := sum(limit >= 1 for limit in limits):
        found = found.noting(f"Rounding alone decides the update of {phrases.count(loose, 'weight')}.")
    for weight, error, limit in zip(weights, update_errors(got, expected), limits, strict=True):
        if error > limit:
            layer = str(cpu.trace.arguments[cpu.weights[weight]].layer)
            return replace(found, divergence=Divergence(layer, "update", error), diverges_at=size)
    return found

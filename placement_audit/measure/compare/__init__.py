"""Measure this machine's GPU against its CPU: the numbers, then the speed."""

from __future__ import annotations

import itertools
import numbers
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from placement_audit import errors
from placement_audit.compat.keras import adapter_for
from placement_audit.compat.types import Model, is_a
from placement_audit.errors import AuditError
from placement_audit.measure.compare.result import Comparison
from placement_audit.measure.graph_jobs import graph_worker
from placement_audit.support.progress import progress
from placement_audit.targets import live

BATCH_SIZES = (8, 32, 128, 512, 2048)
MAX_BATCH_SIZES = 32
MAX_BATCH_SIZE = 1 << 20


def compare(model: Model, *inputs: Any, batch_sizes: Iterable[int] | None = None, rewrite: bool = False) -> Comparison:
    """Run a Keras model on this machine's CPU and on its GPU, from equal weights, each in a process of its own.

    Args:
        model: A Keras model, or the path of a saved one. It is not trained or changed.
        inputs: `x, y, sample_weight`, as `fit` takes them. Left out, they are made up.
        batch_sizes: The sizes to time. By default 8, 32, 128, 512 and 2048, as far as time and memory allow.
        rewrite: Run the GPU's side as `enable_rewrites()` would, as every comparison does while rewrites are enabled.

    Raises:
        AuditError: There is no GPU, or the model or its step does not run on the CPU.
    """
    named = () if batch_sizes is None else checked_batch_sizes(batch_sizes)
    from placement_audit.measure.compare.accuracy import NumberCheck, Side, fixed_batch_size
    from placement_audit.measure.compare.timing import with_steps
    from placement_audit.tracing.inputs import sample_of
    from placement_audit.tracing.saved_model import load, require_tensorflow_backend
    from placement_audit.transforms import gate, selection

    model = load(model) if isinstance(model, str | os.PathLike) else model
    if not is_a(model, "Model"):
        raise AuditError(f"compare() takes a Keras model, not a {type(model).__name__}.")
    require_tensorflow_backend(adapter_for(model).api)
    if not live.has_gpu():
        raise AuditError(
            "TensorFlow sees no GPU here, so there is nothing to compare; `placement-audit doctor` says why."
        )
    sample, machine = sample_of(model, inputs), live.read()
    # The CPU's side is traced with the GPU hidden: under a mere device scope, Keras 3 still emits the fused RNN op.
    without_gpu = replace(machine, has_gpu=False, has_xla=False)
    rewritten = (rewrite or gate.enabled() is not None) and selection.is_metal(machine)
    unchecked = ["Nothing was rewritten: the rewrites are for Apple's GPU alone."] if rewrite and not rewritten else []
    with progress("compare") as show, graph_worker(with_gpu=False) as on_cpu, graph_worker(with_gpu=True) as on_gpu:
        check = NumberCheck(model, sample, Side(without_gpu, on_cpu), machine, show)
        gpu = Side(machine, on_gpu, rewritten)
        show("outputs and gradients on the GPU")
        found = check.against(gpu)
        if not found.agrees:
            with errors.reported("Looking for a known defect", unchecked):
                found = replace(found, defect=check.matching_defect(gpu, found.divergence))
        if not found.failure:
            fixed = fixed_batch_size(model)
            sizes = named or ((fixed,) if fixed else BATCH_SIZES)
            found = with_steps(found, check, gpu, sizes, are_named=bool(named))
    return found.noting(*unchecked)


def checked_batch_sizes(given: Any) -> tuple[int, ...]:
    is_listed = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    sizes = list(itertools.islice(given, MAX_BATCH_SIZES + 1)) if is_listed else [given]
    if not 1 <= len(sizes) <= MAX_BATCH_SIZES:
        raise AuditError(f"Give between 1 and {MAX_BATCH_SIZES} batch sizes.")
    for size in sizes:
        if isinstance(size, bool) or not isinstance(size, numbers.Integral) or not 1 <= int(size) <= MAX_BATCH_SIZE:
            raise AuditError(f"A batch size is a whole number from 1 to {MAX_BATCH_SIZE:,}, not {size!r}.")
    return tuple(sorted(set(map(int, sizes))))

"""Run Keras's float kernels and each op rewrite on the GPU, against the CPU."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from placement_audit.compat.lazy import np, tf
from placement_audit.measure.graph_jobs import sample_times, wait_for
from placement_audit.measure.selftest.kernel_cases import CASES, ELEMENTWISE, KernelDraw
from placement_audit.measure.selftest.session import Series, gpu_device, this_machine
from placement_audit.measure.worker import Failure, Worker
from placement_audit.support import numerics
from placement_audit.support.progress import Progress
from placement_audit.targets import Target
from placement_audit.targets.measurements import Agreement, KernelResult, RewriteResult, is_failure
from placement_audit.transforms import registry
from placement_audit.transforms.cases import Draw, Mode
from placement_audit.transforms.op import Refusal

if TYPE_CHECKING:
    from placement_audit.transforms.trials import Trial

TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 8e-2}
"""The largest difference that counts as rounding, over an output's largest value."""

_DTYPE_ATTRS = ("T", "dtype", "Tparams", "SrcT", "DstT")


def measure(worker: Worker, machine: Target, show: Progress) -> Iterator[KernelResult]:
    hung: set[str] = set()
    for dtype in TOLERANCES:
        series = Series(worker)  # a chip or a macOS may lack a whole dtype
        for op in sorted(op for op in CASES if has_kernel(machine, op, dtype)):
            show("kernels", f"{op} in {dtype}")
            if op in hung:
                yield KernelResult(op, dtype, "untried", "it hung in another dtype")
                continue
            result = KernelResult(op, dtype, *series.compare(compare_kernel, op, dtype, machine.device_type))
            hung |= {op} if result.outcome == "hangs" else set()
            yield result


def has_kernel(machine: Target, op: str, dtype: str) -> bool:
    attrs = dict.fromkeys(("Tidx",) if op == "Range" else _DTYPE_ATTRS, dtype)
    return machine.kernels.find(op, "GPU", attrs) is not None


def compare_kernel(op: str, dtype: str, device_type: str) -> tuple[Agreement, str]:
    """In the child. The calls are eager, so that no graph pass can be to blame."""
    case = CASES[op]
    conditions: dict[str, tuple[Mode, bool]] = {"": ("ordinary", False)}
    if dtype == "float32":  # in 16 bits, the CPU's own long sums are too rough to judge by
        conditions["on large tensors: "] = "ordinary", True
    if op in ELEMENTWISE:
        conditions["on large values: "] = "huge", False
    for where, (mode, is_large) in conditions.items():
        expected = _results(case.reference or case.run, KernelDraw(op, "float32", mode, is_large), "CPU")
        try:
            got = _results(case.run, KernelDraw(op, dtype, mode, is_large), device_type)
        except tf.errors.OpError as error:
            return "raises", f"{where}{Failure.of(error)}"
        if size := _excess_error(got, expected, max(TOLERANCES[dtype], case.tolerance), mode):
            return "wrong", where + numerics.describe_error(size)
    return "same", ""


def _results(run: Callable[[KernelDraw], Any], draw: KernelDraw, device_type: str) -> list[Any]:
    with tf.device(f"/device:{device_type}:0"):
        return [np.array(output) for output in tf.nest.flatten(run(draw)) if output is not None]


def _excess_error(got: Sequence[Any], expected: Sequence[Any], tolerance: float, mode: Mode) -> float:
    """The largest relative error that is more than rounding, or zero."""
    worst = 0.0
    for found, wanted in zip(got, expected, strict=True):
        is_exact = wanted.dtype.kind in "biu"
        if mode == "huge" and not is_exact and found.shape == wanted.shape:
            # Each element is judged by its own size, or the largest would hide the others. 16 bits overflow sooner.
            with np.errstate(over="ignore"):
                found, wanted = numerics.as_real(found), numerics.as_real(wanted.astype(found.dtype))
            sizes = 1 + np.abs(np.nan_to_num(wanted, posinf=0, neginf=0))
            found, wanted = found / sizes, wanted / sizes
        if (error := numerics.relative_error(found, wanted)) > (0 if is_exact else tolerance):
            worst = max(worst, error)
    return worst


LARGE_BATCH = 128
_MAX_SEEDS = 3  # to find a case that the target needs rewritten, and that the rewrite accepts
_SAMPLING_SECONDS = 0.01


class _LargeDraw(Draw):
    """The tests' tensors are so small that they would time the launches alone."""

    def batch(self) -> int:
        return LARGE_BATCH


def measure_rewrites(worker: Worker, names: Iterable[str], show: Progress) -> Iterator[RewriteResult]:
    series = Series(worker)
    for name in names:
        show("rewrites", name)
        outcome, detail = series.compare(_compare_rewrite, name)
        ratio = None
        # A whole function's example is too small to say whether its rewrite pays.
        if outcome == "same" and isinstance(registry.rewrites()[name], registry.OpRewrite):
            with contextlib.suppress(Failure):
                ratio = worker.run(_time_ratio, name)
        yield RewriteResult(name, outcome, detail, ratio)


def _compare_rewrite(name: str) -> tuple[Agreement, str]:
    """In the child: a case for each of its ops, in the first dtype for which the GPU needs it; then larger ones."""
    from placement_audit.transforms.trials import trials

    compared, refusal = set(), ""
    for trial in trials(registry.rewrites()[name], range(_MAX_SEEDS)):
        if trial.op in compared:
            continue
        outcome, detail = _compare_trial(trial)
        if outcome == "untried":
            refusal = detail
            continue
        compared.add(trial.op)
        large_batch, large_values = dataclasses.replace(trial, draw=_LargeDraw), dataclasses.replace(trial, mode="huge")
        for condition, larger in (("a large batch", large_batch), ("large values", large_values)):
            if not is_failure(outcome):
                outcome, detail = _compare_trial(larger)
                detail = f"with {condition}, {detail}"
        if is_failure(outcome):
            return outcome, f"{trial.op} in {trial.dtype}: {detail}"
    return ("same", "") if compared else ("untried", refusal)


def _compare_trial(trial: Trial) -> tuple[Agreement, str]:
    try:
        expected = trial.original()
    except (ValueError, tf.errors.OpError) as error:  # not every kind of case can be made larger
        return "untried", f"the CPU does not run its case ({Failure.of(error)})"
    try:
        got = trial.rewritten(this_machine())
    except Refusal as reason:
        return "untried", str(reason)
    except Exception as error:  # the user's step would meet it too
        return "raises", str(Failure.of(error))
    # The trial's own tolerance is for a CPU's arithmetic. A GPU's functions may be less exact.
    tolerance = TOLERANCES.get(trial.dtype, TOLERANCES["float32"]) * trial.record.tolerance
    if trial.mismatch(got, expected) and (size := _excess_error(got, expected, tolerance, trial.mode)):
        return "wrong", numerics.describe_error(size)
    return "same", ""


def _time_ratio(name: str) -> float | None:
    """In the child: the rewrite's time over the original's, from inputs on the GPU to a result there.

    An original that merely falls back is timed as TensorFlow places it. One that fails on the GPU runs on the CPU.
    """
    from placement_audit.transforms.trials import trials

    record = registry.rewrites()[name]
    falls_back = record.fixes == "slow"
    # Only for a fallback does the time decide anything. Not every kind of case can be made with a large batch.
    draws = (_LargeDraw, Draw) if falls_back else (Draw,)
    for small, draw in itertools.product(trials(record, range(_MAX_SEEDS)), draws):
        trial = dataclasses.replace(small, draw=draw)
        with contextlib.suppress(Refusal, ValueError, tf.errors.OpError):
            with trial.function(this_machine()) as run:
                rewritten = _seconds(run)
            with tf.device(None if falls_back else "CPU"), trial.function(None) as run:
                return float(f"{rewritten / _seconds(run):.3g}")
    return None


def _seconds(run: Callable[[], Any]) -> float:
    def call() -> None:
        outputs = [output for output in tf.nest.flatten(run()) if tf.is_tensor(output)]
        with tf.device(gpu_device()):
            wait_for(map(tf.identity, outputs[:1]))

    return statistics.median(sample_times(call, _SAMPLING_SECONDS))

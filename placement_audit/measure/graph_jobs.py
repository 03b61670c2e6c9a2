"""Traced graphs in a worker: the process is set up as its caller is, and rebuilds, runs and times each program."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from placement_audit.compat.lazy import tf
from placement_audit.errors import AuditError, logger
from placement_audit.measure.worker import Worker
from placement_audit.targets.defects import Fix

WARM_UP_CALLS = 3
MIN_SAMPLES, MAX_SAMPLES = 7, 200
_SAMPLING_SECONDS = 0.5

# Importing one of these registers ops.
_OP_LIBRARIES = [f"tensorflow_{name}" for name in ("addons", "compression", "decision_forests", "io", "text")]


class Feed(NamedTuple):
    """One argument of a program."""

    kind: Literal["tensor", "variable", "iterator", "table", "opaque"]
    on_cpu: bool
    arrays: tuple[Any, ...]  # the value; an iterator's one element; a table's keys and values


class GraphProgram(NamedTuple):
    """A traced function with its arguments."""

    entry: str
    functions: tuple[bytes, ...]  # serialized FunctionDefs
    feeds: tuple[Feed, ...]
    soft_placement: bool
    device_scope: str | None


def graph_worker(*, with_gpu: bool, log_placement: bool = False, fix: Fix | None = None) -> Worker:
    """A worker with this process's settings, and on top of them the variables and Grappler options of `fix`."""
    visible = [device.name for device in tf.config.get_visible_devices() if with_gpu or device.device_type == "CPU"]
    settings = [get() for get, _ in _settings()]
    settings[0].update(fix.grappler if fix else {})
    libraries = [name for name in _OP_LIBRARIES if name in sys.modules]
    prepare = functools.partial(_prepare, visible, settings, libraries, with_gpu, log_placement)
    return Worker(prepare, {**os.environ, **(fix.environment if fix else {}), "TF_CPP_MIN_LOG_LEVEL": "0"}, None)


def _settings() -> list[tuple[Callable[[], Any], Callable[[Any], None]]]:
    """How to get and set whatever changes how TensorFlow runs a graph. Grappler's options come first."""
    optimizer, threading, experimental = tf.config.optimizer, tf.config.threading, tf.config.experimental
    return [
        (optimizer.get_experimental_options, optimizer.set_experimental_options),
        (optimizer.get_jit, optimizer.set_jit),
        (experimental.tensor_float_32_execution_enabled, experimental.enable_tensor_float_32_execution),
        (threading.get_inter_op_parallelism_threads, threading.set_inter_op_parallelism_threads),
        (threading.get_intra_op_parallelism_threads, threading.set_intra_op_parallelism_threads),
    ]


def _prepare(visible: list[str], settings: list[Any], libraries: list[str], with_gpu: bool, logs: bool) -> None:
    tf.debugging.set_log_device_placement(logs)  # it has no effect once any op has run
    for module in libraries:
        try:
            importlib.import_module(module)
        except Exception:  # if the graph needs its ops, running it will say so
            logger.info("%s does not import", module, exc_info=True)
    tf.config.set_visible_devices([device for device in tf.config.list_physical_devices() if device.name in visible])
    for (get, set_to), value in zip(_settings(), settings, strict=True):
        if get() != value:
            set_to(value)
    if with_gpu and all(device.device_type == "CPU" for device in tf.config.list_logical_devices()):
        raise AuditError(
            "A fresh process does not see this one's GPU: if you load its plugin by hand, "
            "name the library in TF_PLUGGABLE_DEVICE_LIBRARY_PATH instead."
        )


def sample_times(call: Callable[[], object], seconds: float) -> list[float]:
    """The seconds that each call took, after some to warm up, for about `seconds` in all. `call` must wait."""
    for _ in range(WARM_UP_CALLS):
        call()
    samples: list[float] = []
    while len(samples) < MIN_SAMPLES or (sum(samples) < seconds and len(samples) < MAX_SAMPLES):
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return samples


def wait_for(outputs: Iterable[Any], spare: Callable[[], Any] | None = None) -> None:
    """Wait for the GPU, by reading back the smallest output that lies in its memory.

    A call returns once its kernels are queued, and `sync_devices` does nothing on a plugin's GPU. The copy of a result
    is queued behind them. If every output is in host memory, `spare` gives a tensor to read instead.
    """
    plain = (output for output in outputs if output.dtype.is_numpy_compatible and output.shape.num_elements())
    if on_gpu := [output for output in plain if "CPU:" not in output.backing_device]:
        min(on_gpu, key=lambda output: output.shape.num_elements()).numpy()
    elif spare:
        spare().numpy()


def call(program: GraphProgram) -> list[Any]:
    """The outputs of one call; None for those that are no plain array."""
    with _loaded(program) as (run, _):
        return [output.numpy() if output.dtype.is_numpy_compatible else None for output in run()]


def train(program: GraphProgram, calls: int, variables: Sequence[int]) -> list[Any]:
    """The values of the variables at these positions among the arguments, after so many calls."""
    with _loaded(program) as (run, owners):
        for _ in range(calls):
            run()
        return [owners[position].numpy() for position in variables]


def measure(program: GraphProgram) -> list[float]:
    """The seconds that each of several calls took, after some to warm up."""
    # On the default device, for a step that returns nothing from the GPU. Each read gives a tensor not yet copied.
    marker = tf.Variable(0.0)
    with _loaded(program) as (run, _):
        return sample_times(lambda: wait_for(run(), marker.read_value), _SAMPLING_SECONDS)


@contextlib.contextmanager
def _loaded(program: GraphProgram) -> Iterator[tuple[Callable[[], list[Any]], list[Any]]]:
    """A way to call the program, and the object that owns each argument."""
    from placement_audit.compat.tf_functions import registered

    tf.config.set_soft_device_placement(True)
    owned = [_rebuilt(feed) for feed in program.feeds]
    arguments = [argument for argument, _ in owned]
    tf.config.set_soft_device_placement(program.soft_placement)
    with registered(program.functions, program.entry) as function, tf.device(program.device_scope):
        yield lambda: function(arguments), [owner for _, owner in owned]


def _rebuilt(feed: Feed) -> tuple[Any, Any]:
    """The tensor to pass, and the object that keeps its resource alive."""
    from placement_audit.compat.objects import iterator_handle

    with tf.device("CPU"):
        tensors = [tf.constant(array, tf.string if array.dtype.kind in "OSU" else None) for array in feed.arrays]
        if feed.kind == "iterator":
            iterator = iter(tf.data.Dataset.from_tensors(tuple(tensors) or 0).repeat())
            return iterator_handle(iterator), iterator
        if feed.kind == "table":
            keys, values = tensors
            contents = tf.lookup.KeyValueTensorInitializer(keys, values)
            table = tf.lookup.StaticHashTable(contents, tf.zeros([], values.dtype))
            return table.resource_handle, table
    with tf.device("CPU" if feed.on_cpu else None):
        if feed.kind == "tensor":
            return (tensors[0] if feed.on_cpu else tf.identity(tensors[0])), None
        # An opaque resource is only a handle on the right device: enough to be placed with, not to be used.
        variable = tf.Variable(tensors[0] if tensors else 0.0)
        return variable.handle, variable

"""Set up one trace: simulate the target, isolate the subject, and record where each op comes from."""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import io
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from placement_audit.compat import eager_ops, hooks, interception
from placement_audit.compat.devices import machine_has_gpu
from placement_audit.compat.frames import callers
from placement_audit.compat.graph_building import without_needless_work
from placement_audit.compat.keras import adapter_for, keras_of, loaded_kerases
from placement_audit.compat.layers import LayerIndex
from placement_audit.compat.patch import LOCK, patched
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.tf_functions import Function, custom_gradients_released
from placement_audit.compat.types import ConcreteFunction, Layer, Model, TfFunction, Variable, is_framework_class
from placement_audit.compat.variables import (
    first_copy,
    handle_of,
    is_pinned,
    is_strategy,
    no_strategy,
    outside_strategies,
    remember_scope,
    scope_is_known,
    storage,
)
from placement_audit.errors import AuditError
from placement_audit.graph.trace import MAX_NESTING, Trace
from placement_audit.support.phrases import place
from placement_audit.targets import Target
from placement_audit.tracing.emulation import as_target, as_this_machine
from placement_audit.tracing.isolation import Snapshot, fresh_function_caches, restoring_state
from placement_audit.tracing.lazy_variables import VariableMaker, unallocated_slots
from placement_audit.tracing.op_provenance import OriginRecorder, written_at
from placement_audit.tracing.specs import made_up

_FRAMES_PER_CALL = 40  # TensorFlow's and AutoGraph's, between one traced function and the next


class _TooDeep(BaseException):
    """Not an `Exception`, which AutoGraph would reword at every level."""


@contextlib.contextmanager
def room_for_nested_calls() -> Iterator[None]:
    """A program may have traced its functions one by one, but an audit traces them all again, one inside the other."""
    limit = sys.getrecursionlimit()
    under_way: list[TfFunction] = []

    def call(original: Callable[..., Any], function: TfFunction, /, *args: Any, **kwargs: Any) -> Any:
        under_way.append(function)
        try:
            depth = len(set(map(id, under_way)))  # a function that calls itself gets no more room
            if depth > MAX_NESTING:
                raise _TooDeep
            sys.setrecursionlimit(max(sys.getrecursionlimit(), limit + depth * _FRAMES_PER_CALL))
            return original(function, *args, **kwargs)
        finally:
            under_way.pop()

    try:
        with patched(Function, "__call__", call):
            yield
    except _TooDeep:
        raise AuditError(f"Functions nest more than {MAX_NESTING} deep, which is the limit.") from None
    finally:
        sys.setrecursionlimit(limit)


@contextlib.contextmanager
def one_replica(snapshot: Snapshot) -> Iterator[list[str]]:
    """Swap each distributed variable for its first copy, until `snapshot` is restored. Yields notes."""
    names = {type(tf.distribute.get_strategy()).__name__} if tf.distribute.has_strategy() else set()
    first_copies = []
    for holder in snapshot.holders():
        put: Any = dict.__setitem__ if isinstance(holder, dict) else list.__setitem__
        for key, value in list(dict.items(holder) if isinstance(holder, dict) else enumerate(list.copy(holder))):
            if is_strategy(value):
                names.add(type(value).__name__)
                put(holder, key, no_strategy(holder, key))
            elif (first := first_copy(value)) is not None:
                first_copies.append(first)
                put(holder, key, first)
    with outside_strategies(first_copies):
        yield [
            f"{name} is audited as one replica on one GPU: what passes between replicas is not checked."
            for name in sorted(names)
        ]


# Find the variables that a layer's own code creates on the CPU.
#
# This is for variables made before the hooks started. With no GPU they are all on the CPU whatever their scope, so a
# layer whose code mentions a device is built once more, with nothing allocated.


def discover_pins(layers: Iterable[Layer]) -> list[str]:
    """Record the scopes of these layers' variables, and return the names of the layers where that fails.

    Call under `as_target`.
    """
    unknown = []
    for layer in layers:
        if not _mentions_device(type(layer)) or machine_has_gpu():
            continue
        variables = _variables(layer)
        if all(scope_is_known(handle_of(variable)) for variable in variables):
            continue
        rebuilt = _variables_when_rebuilt(layer)
        if [each.shape for each in rebuilt] != [variable.shape for variable in variables]:
            unknown.append(layer.name)
            continue
        for variable, again in zip(variables, rebuilt, strict=True):
            if not scope_is_known(handle_of(variable)):
                remember_scope(variable, "CPU" if is_pinned(again) else None)
    return unknown


def _mentions_device(cls: type) -> bool:
    own = [base for base in cls.__mro__ if not is_framework_class(base)]
    methods: list[Any] = [vars(base).get(name) for base in own for name in ("__init__", "build")]
    return any("device" in method.__code__.co_names for method in methods if hasattr(method, "__code__"))


def _variables(layer: Layer) -> list[Variable]:
    found = [each for part in LayerIndex([layer]).everything for each in adapter_for(layer).own_variables(part)]
    return [storage(variable) for variable in found if handle_of(variable) is not None]


def _variables_when_rebuilt(layer: Layer) -> list[Variable]:
    maker = VariableMaker()
    # The layer's own code runs here, on a config that it may not support. The caller reports a failure as unchecked.
    with contextlib.suppress(Exception), restoring_state(layer), tf.variable_creator_scope(maker), maker.making_slots():
        rebuilt = type(layer).from_config(layer.get_config())
        if build_config := layer.get_build_config():
            rebuilt.build_from_config(build_config)
        return _variables(rebuilt)
    return []


class Capture:
    """The state of one trace. It is valid inside `capturing` alone, since the subject is put back afterwards."""

    def __init__(self, target: Target, objects: list[object], has_gpu: bool) -> None:
        self.target = target
        self.objects = objects
        self.has_gpu = has_gpu
        self.maker = VariableMaker()
        self.origins = OriginRecorder()
        self.unchecked: list[str] = []

    def concrete(self, function: TfFunction, args: Sequence[object], kwargs: Mapping[str, object]) -> ConcreteFunction:
        with tf.variable_creator_scope(self.maker), self.origins.recording(), without_needless_work():
            concrete = function.get_concrete_function(*args, **kwargs)
            if self.maker.needs_retrace:
                with fresh_function_caches():
                    concrete = function.get_concrete_function(*args, **kwargs)
        return concrete


@contextlib.contextmanager
def capturing(
    target: Target, *roots: object, model: Model | None = None, taken: Snapshot | None = None
) -> Iterator[Capture]:
    """Simulate the target for a trace of what `roots` lead to, and put all of that back afterwards."""
    if not tf.executing_eagerly():
        raise AuditError("An audit needs eager mode: call it outside any graph, and without disable_eager_execution().")
    with (
        as_target(target) as machine,
        functions_traced(),
        restoring_state(*roots, taken=taken) as snapshot,
        one_replica(snapshot) as notes,
        _quiet(),
    ):
        capture = Capture(target, snapshot.objects, machine.gpu_visible)
        capture.unchecked += [*notes, *dict.fromkeys(hooks.faults)]
        for keras in loaded_kerases():
            own_model = model if isinstance(model, keras.Model) else None
            capture.unchecked += keras.retarget(snapshot.objects, own_model, as_this_machine)
        capture.unchecked += [
            f'Layer "{name}" mentions a device and could not be built again from its config, so whether it pins its '
            "variables is not known: they are taken to be on the GPU."
            for name in discover_pins(LayerIndex(filter(keras_of, snapshot.objects)).everything)
        ]
        with unallocated_slots(snapshot, capture.maker), custom_gradients_released(), room_for_nested_calls():
            yield capture


@contextlib.contextmanager
def functions_traced() -> Iterator[None]:
    """Undo `run_functions_eagerly(True)` for a block."""
    runs_eagerly = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(False)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(runs_eagerly)


_KERAS_STEPS = ("one_step_on_data", "multi_step_on")
MAX_READS = 10_000  # of tensors' values in one step: with made-up ones, a loop may never end


class EagerStep:
    """Traces code that was written to run eagerly. Where it reads a tensor's value, it gets a made-up one."""

    def __init__(self) -> None:
        self._reads: list[str | None] = []
        self._functions: set[str] = set()  # the user's own `tf.function`s, which stay graphs

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with (
            LOCK,
            eager_ops.values_supplied(self._value),
            interception.suspended(),
            patched(Function, "__call__", self._call),
            patched(builtins, "open", self._open),
            patched(io, "open", self._open),
            patched(Path, "open", self._open),  # Python 3.10's keeps its own reference to `io.open`
        ):
            yield

    def described(self, trace: Trace, *, functions_run_eagerly: bool) -> Trace:
        """No Grappler runs, unless one of the user's functions has a bias, which the plugin's pass may fuse."""
        names = () if functions_run_eagerly else tuple(f"__inference_{name}_" for name in self._functions)
        nodes = (node for name, each in trace.functions.items() if name.startswith(names) for node in each.nodes)
        eager = dataclasses.replace(as_eager(trace), value_read_at=next(iter(self._reads), None))
        if any(node.kind.op == "BiasAdd" for node in nodes):
            eager = dataclasses.replace(eager, grappler=trace.grappler)
        if not self._reads:
            return eager
        where = f" at {place(self._reads[0])}" if self._reads[0] else ""
        note = (
            f"The step reads a tensor's value{where}, and got a made-up one: branches that it rules out were not seen."
        )
        return dataclasses.replace(eager, unchecked=(*eager.unchecked, note))

    def _value(self, tensor: Any) -> Any:
        lines = (written_at(frame) for frame in callers() if "__array_function__" not in frame.f_code.co_filename)
        self._reads.append(next((line for owner, line in lines if owner != "framework"), None))
        if len(self._reads) > MAX_READS:
            raise AuditError(f"The step reads more than {MAX_READS:,} tensors' values: pass one turn of its loop.")
        known = tf.get_static_value(tensor)
        if known is not None:
            return np.asarray(known)
        # Stored, so that its ops count as the step's work although no output needs them.
        tf.raw_ops.AssignVariableOp(resource=tf.raw_ops.VarHandleOp(dtype=tensor.dtype, shape=None), value=tensor)
        return made_up(tensor, rows=1, other=1)

    def _open(self, original: Callable[..., Any], file: object, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        """What is made up must not reach the user's files. AutoGraph writes files of its own."""
        writes = bool(self._reads) and not set(mode).isdisjoint("wax+") and not isinstance(file, int)
        if writes and not any("/autograph/pyct/" in frame.f_code.co_filename.replace("\\", "/") for frame in callers()):
            file, mode = Path(os.devnull), mode.replace("x", "w")
        return original(file, mode, *args, **kwargs)

    def _call(self, original: Callable[..., Any], function: TfFunction, /, *args: Any, **kwargs: Any) -> Any:
        name = getattr(function.python_function, "__name__", "")
        if not name.startswith(_KERAS_STEPS):
            self._functions.add(name)
        return original(function, *args, **kwargs)


def as_eager(trace: Trace) -> Trace:
    return dataclasses.replace(trace, eager=True, grappler={"disable_meta_optimizer": True})


class _Intercepted(BaseException):
    """Not an `Exception`, so that no handler of Keras's or the user's swallows it."""


def first_function_call(call: Callable[[], object]) -> tuple[TfFunction, tuple[object, ...], dict[str, object]] | None:
    """Run `call` up to its first call of a `tf.function`, and return that function and its arguments."""

    def intercept(original: object, function: TfFunction, /, *args: Any, **kwargs: Any) -> None:
        raise _Intercepted(function, args, kwargs)

    try:
        with patched(Function, "__call__", intercept):
            call()
    except _Intercepted as intercepted:
        function, args, kwargs = intercepted.args
        return function, args, kwargs
    return None


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Drop this thread's log messages, which are about the target: that an optimizer is slow on a Mac, say."""
    thread = threading.get_ident()

    def from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.levelno >= logging.ERROR

    loggers = [logging.getLogger("absl"), logging.getLogger("tensorflow")]
    for logger in loggers:
        logger.addFilter(from_elsewhere)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(from_elsewhere)

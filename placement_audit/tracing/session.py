"""Set up one trace: simulate the target, isolate the subject, and record where each op comes from."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from placement_audit.compat import hooks
from placement_audit.compat.graph_building import without_needless_work
from placement_audit.compat.keras import loaded_kerases
from placement_audit.compat.keras_steps import retarget
from placement_audit.compat.layers import LayerIndex
from placement_audit.compat.patch import patched
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.tf_functions import Function, custom_gradients_released
from placement_audit.compat.types import ConcreteFunction, Model, TfFunction
from placement_audit.compat.variables import one_replica
from placement_audit.errors import AuditError
from placement_audit.graph.trace import MAX_NESTING
from placement_audit.targets import Target
from placement_audit.tracing.emulation import SimulatedMachine, as_target, as_this_machine
from placement_audit.tracing.isolation import Snapshot, fresh_function_caches, restoring_state
from placement_audit.tracing.lazy_variables import VariableMaker, unallocated_slots
from placement_audit.tracing.op_provenance import OriginRecorder
from placement_audit.tracing.unseen_scopes import discover_pins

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


class Capture:
    """The state of one trace. It is valid inside `capturing` alone, since the subject is put back afterwards."""

    def __init__(self, machine: SimulatedMachine) -> None:
        self.machine = machine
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
        one_replica(snapshot.holders()) as strategies,
        _quiet(),
    ):
        capture = Capture(machine)
        capture.unchecked += [
            f"{name} is audited as one replica on one GPU: what passes between replicas is not checked."
            for name in sorted(strategies)
        ]
        capture.unchecked += dict.fromkeys(hooks.faults)
        for keras in loaded_kerases():
            own_model = model if isinstance(model, keras.Model) else None
            capture.unchecked += retarget(keras, snapshot.objects, own_model, as_this_machine)
        capture.unchecked += discover_pins(LayerIndex(snapshot.objects).everything)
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


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Drop this thread's log messages, which are about the target: that an optimizer is slow on a Mac, say."""
    thread = threading.get_ident()

    def from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.levelno >= logging.ERROR

    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, ("absl", "tensorflow")):
            logger.addFilter(from_elsewhere)
            stack.callback(logger.removeFilter, from_elsewhere)
        yield

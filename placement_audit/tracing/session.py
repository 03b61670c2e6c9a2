"""Set up one trace: simulate the target, isolate the subject, and record where each op comes from."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from placement_audit import hooks
from placement_audit.compat.graph_building import without_needless_work
from placement_audit.compat.keras import keras_of, loaded_kerases
from placement_audit.compat.layers import LayerIndex
from placement_audit.compat.patch import patched
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.tf_functions import Function, custom_gradients_released
from placement_audit.compat.types import ConcreteFunction, Model, TfFunction
from placement_audit.errors import AuditError
from placement_audit.targets import Target
from placement_audit.tracing.emulation.pinned_variables import discover_pins
from placement_audit.tracing.emulation.platform import as_target, as_this_machine
from placement_audit.tracing.emulation.strategy import one_replica
from placement_audit.tracing.isolation.context import (
    fresh_function_caches,
    restoring_state,
)
from placement_audit.tracing.isolation.lazy_variables import VariableMaker
from placement_audit.tracing.isolation.optimizer_slots import unallocated_slots
from placement_audit.tracing.nesting import room_for_nested_calls
from placement_audit.tracing.op_provenance import OriginRecorder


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
def capturing(target: Target, roots: Sequence[object], model: Model | None = None) -> Iterator[Capture]:
    """Simulate the target for a trace of what `roots` lead to, and put all of that back afterwards."""
    if tf.config.functions_run_eagerly() or not tf.executing_eagerly():
        raise AuditError(
            "An audit needs eager mode with tf.function at work: call it outside any graph, "
            "and without run_functions_eagerly(True) or disable_eager_execution()."
        )
    with as_target(target) as machine, restoring_state(*roots) as snapshot, one_replica(snapshot) as notes, _quiet():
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

"""Put in place all that catches a program's steps. Import this once the program has imported TensorFlow."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from placement_audit.compat.frames import owner_of
from placement_audit.compat.keras import for_each_keras, keras_of
from placement_audit.compat.patch import patch
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.tf_functions import ConcreteFunction, Function, is_restored
from placement_audit.compat.types import Nest
from placement_audit.program.guards import tensorflow_files
from placement_audit.program.guards.native_libraries import NativePaths
from placement_audit.program.loop_watcher import Novelty
from placement_audit.program.session import Session
from placement_audit.program.steps import placeholders
from placement_audit.program.steps.auditor import (
    Audited,
    StepAuditor,
    StepCall,
    is_housekeeping,
    is_program_code,
    running,
    state,
)
from placement_audit.program.steps.eager_recorder import EagerRecorder
from placement_audit.program.steps.keras_calls import KerasCalls
from placement_audit.tracing.saved_model import watching_saves


@functools.cache
def install(session: Session) -> StepAuditor:
    tensorflow_files.install(NativePaths(session), lambda: state.is_auditing)
    auditor = StepAuditor(session)
    recorder = EagerRecorder(auditor)
    keras_calls = KerasCalls(auditor, recorder)
    _FunctionCalls(auditor, recorder)
    watching_saves(auditor.audit_saved)
    session.loops.is_model = _is_model
    session.before_end += [recorder.close_all, auditor.audit_across_steps]
    for_each_keras(recorder.attach).__enter__()
    for_each_keras(keras_calls.attach).__enter__()
    return auditor


class _FunctionCalls:
    def __init__(self, auditor: StepAuditor, recorder: EagerRecorder) -> None:
        self._auditor = auditor
        self._recorder = recorder
        self._functions: weakref.WeakKeyDictionary[Any, dict[Hashable, Audited]] = weakref.WeakKeyDictionary()
        patch(Function, "__call__", self._call)
        patch(ConcreteFunction, "__call__", self._call)

    def _call(self, original: Callable[..., object], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_program_code() or (isinstance(function, Function) and tf.config.functions_run_eagerly()):
            return original(function, *args, **kwargs)

        @running()
        def run() -> Any:
            return original(function, *args, **kwargs)

        is_step = not is_housekeeping(direct_only=not (is_restored(function) or _is_programs_own(function)))
        if self._recorder.is_within_a_step():
            if is_step:  # it is a graph, which Grappler and the plugin's pass do see
                self._audited(function, args, kwargs)
            return self._recorder.record_function(function, args, kwargs, run)
        if not is_step:
            return run()
        self._recorder.close()
        audited = self._audited(function, args, kwargs)
        shapes = (getattr(leaf, "shape", None) for leaf in tf.nest.flatten((args, kwargs)))
        rows = next((shape[0] for shape in shapes if isinstance(shape, tuple | tf.TensorShape) and len(shape)), 1)
        return placeholders.run_if_possible(audited, run, lambda: placeholders.tensors(audited.outputs, rows or 1))

    def _audited(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Audited:
        known = self._functions.setdefault(function, {})
        novelty = Novelty.REPEATED if known else Novelty.REBUILT
        key = _signature((args, kwargs)), self._auditor.circumstances()
        if key not in known:
            known[key] = self._auditor.audit(_step_call(function, args, kwargs))
            if known[key].trains and state.met_unbuilt_layer:
                with running():
                    function.get_concrete_function(*args, **kwargs)  # builds them, as the call would have
        if not self._recorder.is_within_a_step():  # leaving a loop under a tape would cut the step short
            self._auditor.session.loops.saw_step(novelty)
        return known[key]


def _step_call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> StepCall:
    if is_restored(function):
        if isinstance(function, Function):
            with running():
                function = function.get_concrete_function(*args, **kwargs)
        return StepCall("function of a loaded SavedModel", function)
    if not isinstance(function, Function):
        return StepCall(f'function "{function.graph.name}"', function)
    name = getattr(function, "__name__", None) or getattr(function.python_function, "name", "function")
    return StepCall(f'function "{name}"', function, args, kwargs)


def _is_programs_own(function: Any) -> bool:
    """Whether the user or a library wrote it, so that it is a step even if the framework calls it."""
    code = getattr(inspect.unwrap(getattr(function, "python_function", None)), "__code__", None)  # type: ignore[arg-type]
    return code is not None and owner_of(code.co_filename) != "framework"


def _signature(arguments: Nest) -> Hashable:
    """What makes `tf.function` trace again: how the arguments are named and nested, and what each is."""
    layout = repr(tf.nest.map_structure(lambda leaf: None, arguments))
    return layout, *map(_leaf_signature, tf.nest.flatten(arguments))


def _leaf_signature(leaf: object) -> object:
    if isinstance(leaf, bool | int | float | str | bytes | None):
        return type(leaf), leaf
    if hasattr(leaf, "element_spec"):
        return repr(leaf.element_spec)
    if hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
        return type(leaf), str(leaf.dtype), str(leaf.shape), id(leaf) if hasattr(leaf, "assign") else None
    with contextlib.suppress(TypeError):
        return weakref.ref(leaf) if hash(leaf) else None
    return repr(leaf)


def _is_model(value: object) -> bool:
    """Whether calling it may be a step: a layer, a function, a `tf.Module`, or a loaded SavedModel."""
    if keras_of(value) is not None:
        return not hasattr(value, "update_state")  # Keras 2's metrics are layers
    cls = type(value)
    is_loaded = cls.__module__.startswith("tensorflow") and cls.__name__ in ("_UserObject", "_SignatureMap")
    return is_loaded or issubclass(cls, (Function, ConcreteFunction, tf.Module))

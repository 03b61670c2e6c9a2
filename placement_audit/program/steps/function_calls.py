"""Stand in for the calls of `tf.function`s and concrete functions."""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from placement_audit.compat.patch import patch
from placement_audit.compat.program_calls import ConcreteFunction, is_restored
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.tf_functions import Function
from placement_audit.hooks.frames import owner_of
from placement_audit.program.loops.watcher import Novelty
from placement_audit.program.steps import placeholders
from placement_audit.program.steps.auditor import Audited, StepAuditor, StepCall
from placement_audit.program.steps.eager_recorder import EagerRecorder
from placement_audit.program.steps.state import is_housekeeping, is_program_code, running


class FunctionCalls:
    def __init__(self, auditor: StepAuditor, recorder: EagerRecorder) -> None:
        self._auditor = auditor
        self._recorder = recorder
        self._functions: weakref.WeakKeyDictionary[Any, dict[Hashable, Audited]] = weakref.WeakKeyDictionary()
        patch(Function, "__call__", self._call)
        patch(ConcreteFunction, "__call__", self._call)

    def _call(self, original: Callable[..., object], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_program_code() or (isinstance(function, Function) and tf.config.functions_run_eagerly()):
            return original(function, *args, **kwargs)

        def run() -> Any:
            with running():
                return original(function, *args, **kwargs)

        if self._recorder.is_within_a_step():
            return self._recorder.record_function(function, args, kwargs, run)
        if is_housekeeping(direct_only=not (is_restored(function) or _is_programs_own(function))):
            return run()
        self._recorder.close()
        audited = self._audited(function, args, kwargs)
        shapes = (getattr(leaf, "shape", None) for leaf in tf.nest.flatten((args, kwargs)))
        rows = next((shape[0] for shape in shapes if isinstance(shape, tuple | tf.TensorShape) and len(shape)), 1)
        return placeholders.run_if_possible(audited, run, lambda: placeholders.tensors(audited.outputs, rows or 1))

    def _audited(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Audited:
        known = self._functions.setdefault(function, {})
        novelty = Novelty.REPEATED if known else Novelty.REBUILT
        key = tuple(map(_signature, tf.nest.flatten((args, kwargs)))), self._auditor.circumstances()
        if key not in known:
            known[key] = audited = self._auditor.audit(_step_call(function, args, kwargs))
            novelty = Novelty.NEW if audited.is_new else novelty
            if audited.trains and audited.has_unbuilt_layers:
                with running():
                    function.get_concrete_function(*args, **kwargs)  # builds them, as the call would have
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


def _signature(leaf: object) -> object:
    """What makes `tf.function` trace again for an argument."""
    if isinstance(leaf, bool | int | float | str | bytes | None):
        return type(leaf), leaf
    if hasattr(leaf, "element_spec"):
        return repr(leaf.element_spec)
    if hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
        return type(leaf), str(leaf.dtype), str(leaf.shape), id(leaf) if hasattr(leaf, "assign") else None
    with contextlib.suppress(TypeError):
        return weakref.ref(leaf) if hash(leaf) else None
    return repr(leaf)

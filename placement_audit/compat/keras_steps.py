"""Repeat for the target the choices that `compile` made for this machine, and find the function of a model's step."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from placement_audit.compat.errors import NO_LEGACY_COUNTERPART
from placement_audit.compat.keras import JIT_IS_EXPLICIT, Keras, adapter_for
from placement_audit.compat.objects import compile_arguments
from placement_audit.compat.optimizers import unwrapped
from placement_audit.compat.patch import patched
from placement_audit.compat.rnn import obstacles_to_fusing
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.tf_functions import Function
from placement_audit.compat.types import Model, Nest, Optimizer, TfFunction
from placement_audit.errors import AuditError
from placement_audit.graph.trace import Step

Scope = Callable[[], contextlib.AbstractContextManager[None]]

_NO_JIT = "jit_compile=True has no effect: on the target, Keras turns it off with a warning."


def retarget(keras: Keras, objects: Sequence[object], model: Model | None, as_this_machine: Scope) -> list[str]:
    """Choose the optimizer's class and `jit_compile` again, for the target. Returns what was assumed.

    Call under `as_target` and `restoring_state`. `objects` are the Keras objects that the subject leads to.
    """
    if keras.major == 2:
        return _retarget_keras_2(keras, objects, model, as_this_machine)
    return [] if model is None else _retarget_keras_3(keras, model, as_this_machine)


def optimizer_on_target(model: Model) -> Optimizer | None:
    """The optimizer that `compile` would have chosen. Call under `as_target`.

    To Keras 2 on Apple silicon a name such as "adam" means the legacy class, and 2.13 turns an object into that too.
    """
    current: Optimizer | None = getattr(model, "optimizer", None)
    given, inner = compile_arguments(model).get("optimizer"), unwrapped(current)
    by_name = isinstance(given, str) and type(inner).__name__.lower() == given.lower()
    if adapter_for(model).major == 3 or current is None or not (by_name or given is current or given is inner):
        return current
    try:
        resolved = model._get_optimizer(given)
    except ValueError:
        resolved = None
    if not hasattr(resolved, "apply_gradients"):
        reason = NO_LEGACY_COUNTERPART.format(type(inner).__name__)
        raise AuditError(f"On Apple silicon `compile` itself fails. {reason}")
    return current if type(unwrapped(resolved)) is type(inner) else resolved


def _retarget_keras_2(keras: Keras, objects: Sequence[Any], model: Model | None, as_this_machine: Scope) -> list[str]:
    notes = []
    can_jit = keras.internal("utils.tf_utils").can_jit_compile
    with as_this_machine():
        compiles_here = bool(can_jit() and tf.config.list_physical_devices("GPU"))
    compiles_there = bool(can_jit() and tf.config.list_physical_devices("GPU"))
    is_explicit = model is not None and vars(model).get(JIT_IS_EXPLICIT)
    if compiles_there != compiles_here and not (compiles_there and is_explicit):
        for optimizer in objects:
            if isinstance(optimizer, keras.internal("optimizers.optimizer")._BaseOptimizer):
                optimizer.jit_compile = compiles_there
                if compiles_there:
                    notes = ["The optimizer is taken to have its default, jit_compile=True."]
    if model is None:
        return notes
    chosen = optimizer_on_target(model)
    if chosen is not None and chosen is not model.optimizer:
        model.optimizer = chosen
    if model._jit_compile and not can_jit():
        model._jit_compile = False
        notes.append(_NO_JIT)
    if getattr(model, "_compiled_trainable_state", None) and keras.is_compiled(model):
        model._set_trainable_state(model._compiled_trainable_state)
    return notes


def _retarget_keras_3(keras: Keras, model: Model, as_this_machine: Scope) -> list[str]:
    chosen = getattr(model, "_jit_compile", None)
    with as_this_machine():
        automatic_here = model._resolve_auto_jit_compile()
    if tf.config.list_logical_devices("GPU"):
        for layer in model._flatten_layers():
            if obstacles_to_fusing(keras, layer, constructor_only=True) == ():
                layer.supports_jit = False
    if chosen is None or (chosen == automatic_here and not vars(model).get(JIT_IS_EXPLICIT)):
        model._jit_compile = model._resolve_auto_jit_compile()
        if chosen is not None and model._jit_compile != chosen:
            return [
                f'jit_compile is taken to be "auto", which is {chosen} here and {model._jit_compile} on the '
                "target: Keras 3 does not keep the argument itself."
            ]
    elif chosen and not keras.internal("trainers.trainer").model_supports_jit(model):
        model._jit_compile = False
        return [_NO_JIT]
    return []


class _SpecIterator(tf.data.Iterator):  # type: ignore[misc]
    """Yields specs, for the releases of Keras 3 that fetch each batch eagerly and then call the step."""

    element_spec: Nest = None  # both are abstract in the base class
    _type_spec: object = None

    def __init__(self, element_spec: Nest, first: Nest) -> None:
        self.element_spec, self.first = element_spec, first
        self._type_spec = tf.data.IteratorSpec(element_spec)

    def get_next(self) -> Nest:
        return self.first

    __next__ = get_next

    def get_next_as_optional(self) -> object:
        return SimpleNamespace(has_value=lambda: True, get_value=self.get_next)


class _Intercepted(BaseException):
    """Not an `Exception`, so that no handler of Keras's or the user's swallows it."""


def step_call(model: Model, step: Step, spec: Nest, first: Nest) -> tuple[TfFunction, list[object], dict[str, object]]:
    """The first `tf.function` that `fit`, `evaluate` or `predict` calls for a step, and what to trace it with.

    `spec` is that of every batch, and `first` that of the first.
    """

    def intercept(original: object, function: TfFunction, /, *args: Any, **kwargs: Any) -> None:
        raise _Intercepted(function, args, kwargs)

    made = getattr(model, f"make_{step}_function")(force=True)
    if adapter_for(model).major == 2:
        run, data = made, tf.data.IteratorSpec(spec)
    else:
        run = getattr(model, f"{step}_function")
        data = [first] * model.steps_per_execution if step == "predict" else _SpecIterator(spec, first)
    try:
        with patched(Function, "__call__", intercept):
            run(data)
    except _Intercepted as intercepted:
        function, args, kwargs = intercepted.args
        return function, [each._type_spec if isinstance(each, _SpecIterator) else each for each in args], kwargs
    raise AuditError(f'The {step} function of "{model.name}" calls no tf.function, so there is no graph.')

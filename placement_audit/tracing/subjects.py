"""Trace each kind of subject: a Keras model, a function, or a saved model."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import os
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, get_args

from placement_audit.compat import devices, objects
from placement_audit.compat.frames import as_audit_error
from placement_audit.compat.keras import adapter_for, keras_of
from placement_audit.compat.keras_steps import step_call
from placement_audit.compat.patch import patched
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.tf_functions import Function
from placement_audit.compat.types import ConcreteFunction, Layer, Model, Nest, TfFunction
from placement_audit.errors import AuditError
from placement_audit.graph.trace import REMAPPER_SWITCH, Step, Trace, device_name
from placement_audit.targets import Target
from placement_audit.tracing.build_ir import describe_trace
from placement_audit.tracing.eager_step import EagerStep
from placement_audit.tracing.emulation import SimulatedMachine, as_target
from placement_audit.tracing.inputs import build_if_unbuilt, inferred_batch
from placement_audit.tracing.isolation import Snapshot
from placement_audit.tracing.repeated_updates import updates_copied
from placement_audit.tracing.saved_model import load, require_tensorflow_backend
from placement_audit.tracing.session import capturing, functions_traced
from placement_audit.tracing.specs import Batch

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class _Kept(NamedTuple):
    model: weakref.ref[Model]
    circumstances: Hashable
    machine: SimulatedMachine
    trace: Trace
    served: list[Target]


_last: list[_Kept] = []  # one at most, and only while its model lives


def trace_subject(
    subject: object,
    inputs: tuple[Any, ...],
    kwargs: dict[str, Any],
    batch_size: int | None,
    step: Step | None,
    target: Target,
    copy_updates: bool,
) -> Trace:
    if step is not None and step not in get_args(Step):
        raise AuditError(f'step must be "train", "test" or "predict", not {step!r}.')
    is_whole = hasattr(batch_size, "__index__") and not isinstance(batch_size, bool)
    if batch_size is not None and not (is_whole and batch_size > 0):
        raise AuditError(f"batch_size must be a whole number above 0, not {batch_size!r}.")
    if isinstance(subject, str | os.PathLike):
        subject = load(subject)
    keras = keras_of(subject)
    if keras is not None:
        require_tensorflow_backend(keras.api)
    if keras is not None and isinstance(subject, keras.Model):
        if kwargs:
            raise AuditError("kwargs is for functions: a model takes x, y and sample_weight, in that order.")
        step = step or ("train" if keras.is_compiled(subject) else "predict")
        return _trace_model(subject, inputs, batch_size and int(batch_size), step, target, copy_updates)
    if step not in (None, "predict"):
        raise AuditError(f'step="{step}" needs a compiled Keras model, and this is a {type(subject).__name__}.')
    subject = _signature_of(subject, bool(inputs or kwargs))
    if isinstance(subject, tf.types.experimental.ConcreteFunction):
        return _describe_concrete(subject, target)
    if inspect.isclass(subject) or not callable(subject):
        raise AuditError(
            f"Cannot audit a {type(subject).__name__}: pass a Keras model, a function, or the path of a saved model."
        )
    return _trace_callable(subject, inputs, kwargs, target)


def _trace_model(
    model: Model, inputs: Sequence[Any], batch_size: int | None, step: Step, target: Target, copy_updates: bool
) -> Trace:
    keras, subject = adapter_for(model), f'{step} step of "{model.name}"'
    if step != "predict" and not keras.is_compiled(model):
        raise AuditError(f'"{model.name}" has no {step} step until it is compiled: compile it, or pass step="predict".')

    def built_for_batch() -> Batch:
        batch = inferred_batch(keras, model, inputs, batch_size, step)
        build_if_unbuilt(keras, model, batch.x, training=step == "train")
        return batch

    def traced(batch: Batch, taken: Snapshot | None = None, *, is_eager: bool = False) -> Trace:
        with capturing(target, model, model=model, taken=taken) as capture:
            if is_eager:
                objects.amend_compilation(model, jit_compile=False)
            function, args, kwargs = step_call(model, step, batch.spec, batch.first)
            with updates_copied(capture.origins) if copy_updates and not is_eager else contextlib.nullcontext():
                concrete = capture.concrete(function, args, kwargs)
            given = tf.nest.flatten(args)
            return describe_trace(capture, concrete, subject, step, given, model=model, batch_size=batch.size)

    with as_audit_error(f"trace the {subject}"), as_target(target) as machine:
        if not (model.run_eagerly or tf.config.functions_run_eagerly()):
            batch = built_for_batch()
            return _reused_or(functools.partial(traced, batch), model, (step, batch, copy_updates), machine)
        eager = EagerStep()
        with functions_traced(), eager.tracing(), patched(keras.Model, "run_eagerly", lambda original, model: False):
            batch = built_for_batch()
            trace = traced(Batch(batch.first, batch.size), is_eager=True)  # eager code knows every size
        return eager.described(trace)


def _reused_or(trace: Callable[[Snapshot], Trace], model: Model, request: object, machine: SimulatedMachine) -> Trace:
    """The last trace if a further target would trace the same, else a new one. `request` is all else that matters.

    A target that was already served is traced again: no fingerprint sees a patched function, say.
    """
    snapshot = Snapshot(model)
    placement = machine.gpu_visible, devices.soft_placement_is_on(), devices.scope_device_name()
    passes = devices.grappler_options(), os.environ.get(REMAPPER_SWITCH)
    circumstances = repr((request, placement, passes)), snapshot.fingerprint()
    for kept in _last[:]:
        is_same = kept.model() is model and kept.circumstances == circumstances
        if is_same and machine.target not in kept.served and machine.answers_like(kept.machine):
            kept.served.append(machine.target)
            return kept.trace
    _last.clear()
    fresh = trace(snapshot)
    _last.append(_Kept(weakref.ref(model, lambda _: _last.clear()), circumstances, machine, fresh, [machine.target]))
    return fresh


def _trace_callable(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], target: Target) -> Trace:
    """A plain callable is judged as a `tf.function`, unless it can only run eagerly."""
    failure = None
    if not tf.config.functions_run_eagerly():
        try:
            return _trace_function(function, args, kwargs, target)
        except AuditError as error:
            if isinstance(function, Function):
                raise
            failure = error
    eager = EagerStep()
    with eager.tracing():
        trace = _trace_function(function, args, kwargs, target, autograph=False)
    trace = eager.described(trace)
    if failure and not trace.value_read_at:
        raise failure
    return trace


def _trace_function(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], target: Target, *, autograph: bool = True
) -> Trace:
    name = getattr(function, "__name__", None) or getattr(function, "name", None) or type(function).__name__
    subject = f'function "{name}"'
    with as_audit_error(f"trace {subject}"), capturing(target, function, args, kwargs) as capture:
        if not isinstance(function, Function):
            plain = _as_function(function, bool(kwargs)) if keras_of(function) else function
            function = tf.function(plain, autograph=autograph)
        given = tf.nest.flatten(_arguments_in_order(function, name, args, kwargs))
        return describe_trace(capture, capture.concrete(function, args, kwargs), subject, "call", given)


def _as_function(layer: Layer, has_keywords: bool) -> Callable[..., object]:
    """Without keywords it names its first argument, so that a call with none is told what it lacks."""
    if has_keywords:
        return lambda *args, **kwargs: layer(*args, **kwargs)
    return lambda inputs, *args: layer(inputs, *args)


def _arguments_in_order(function: TfFunction, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Nest:
    if not args and not kwargs and function.input_signature is not None:
        return function.input_signature
    try:
        signature = inspect.signature(function.python_function)
    except (TypeError, ValueError):
        return args, kwargs
    try:
        return list(signature.bind(*args, **kwargs).arguments.values())
    except TypeError as error:
        if args or kwargs:
            return args, kwargs  # if this is a mistake, tracing will report it
        named = [each for each in signature.parameters.values() if each.kind not in _VARIADIC]
        wanted = ", ".join(each.name for each in named if each.default is each.empty)
        raise AuditError(
            f'"{name}" has no input_signature, so it needs its arguments: call audit({name}, {wanted}) '
            'with values, or specs such as tf.TensorSpec([None, 16], "float32").'
        ) from error


def _describe_concrete(concrete: ConcreteFunction, target: Target) -> Trace:
    name = getattr(concrete.graph, "name", "function")
    with as_audit_error(f'read function "{name}"'), capturing(target) as capture:
        given = tf.nest.flatten(concrete.structured_input_signature)
        trace = _retargeted(describe_trace(capture, concrete, f'function "{name}"', "call", given))
    note = (
        "This function was traced before the audit, so choices that Keras made for that machine stand, such as the "
        "fused RNN op. Pass the model or the tf.function itself to have it traced for the target."
    )
    return dataclasses.replace(trace, unchecked=(*trace.unchecked, note))


def _signature_of(subject: object, has_inputs: bool) -> Any:
    """The function to audit of a loaded SavedModel. Any other subject is returned as it is."""
    signatures = getattr(subject, "signatures", None)
    if not isinstance(signatures, Mapping) or (has_inputs and callable(subject)):
        return subject
    if "serving_default" in signatures or len(signatures) == 1:
        function = signatures.get("serving_default") or next(iter(signatures.values()))
        function.loaded_object = subject  # its variables live as long as the loaded object does
        return function
    choice = f"signatures[{next(iter(signatures))!r}]" if signatures else "some_function, *inputs"
    raise AuditError(
        f"This SavedModel has no default signature: pass one of its functions, as in "
        f"audit(tf.saved_model.load(path).{choice})."
    )


def _retargeted(trace: Trace) -> Trace:
    """Undo what `colocate_with` wrote on a machine with no GPU: the full name of the CPU, beside a `_class`."""
    if any(argument.pinned for argument in trace.arguments) or all(a.device == "CPU" for a in trace.arguments):
        return trace
    cpu = device_name("CPU")
    functions = {
        name: dataclasses.replace(
            function,
            nodes=tuple(
                node._replace(device="") if node.colocate and node.device == cpu else node for node in function.nodes
            ),
        )
        for name, function in trace.functions.items()
    }
    return dataclasses.replace(trace, functions=functions)

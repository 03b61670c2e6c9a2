"""Correct the ops that run eagerly: in `model(x)`, under `run_eagerly` or in a loop with no `tf.function`.

They never reach `Context.call_function`. Fallbacks are left alone there, and the plugin's fusions need a graph. What
remains is a kernel that would give wrong numbers, and an optimizer's update that would crash.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from placement_audit.compat import eager_ops, layers
from placement_audit.compat.eager_ops import Arguments
from placement_audit.compat.graphs import op_def, shape_of
from placement_audit.compat.keras import adapter_for
from placement_audit.compat.patch import patch
from placement_audit.compat.tensorflow import tf
from placement_audit.errors import AuditError
from placement_audit.targets import Target
from placement_audit.targets.defects import DEFECTS, OpCall, defects_of
from placement_audit.targets.defects.ignored_arguments import IGNORED_MASK
from placement_audit.transforms import registry
from placement_audit.transforms.op import Refusal
from placement_audit.transforms.patterns import masks, recurrent_layers
from placement_audit.transforms.selection import Change, Recorder, Selection

_Run = Callable[[Arguments], Any]
_FUSED_RNNS = ("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3")
_RNN_INPUTS = ("input", "input_h", "input_c", "params", "sequence_lengths")
_RNN_CURE = "Use keras.layers.RNN with a cell, which runs as a loop."
_padding_repeats = ContextVar("padding_repeats", default=False)  # in the layer that is being called


def patches(
    target: Callable[[], Target | None], selection: Selection, record: Recorder
) -> Iterator[contextlib.AbstractContextManager[Any]]:
    corrector = _Corrector(target, selection, record)
    yield from eager_ops.intercept(corrector.handlers.__contains__, corrector.run)
    if selection(registry.rewrites()["ignored-mask"]):
        yield layers.recurrent_calls_patched(corrector.call_layer)
        # Above the op's own function, which would have a tape record it as the source of what `masked` computes.
        for module in {id(each): each for each in (tf.raw_ops, tf.compat.v1.raw_ops, tf.compat.v2.raw_ops)}.values():
            for op_type in _FUSED_RNNS:
                yield patch(module, op_type, functools.partial(corrector.fused_rnn, op_type))


class _Corrector:
    def __init__(self, target: Callable[[], Target | None], selection: Selection, record: Recorder) -> None:
        self._target = target
        self._record = record
        self._noted: set[Change] = set()
        records = registry.rewrites().values()
        skipped = {op for each in records for op in each.ops if not selection(each, op)}
        faulty = (defect for defect in DEFECTS if defect.consequence != "crash" and not defect.in_pass)
        handlers = {op: self._avoid_defects for defect in faulty for op in defect.ops if "CudnnRNN" not in op}
        handlers |= {each.name: _update for each in records if each.family == "optimizers"}
        self.handlers = {op: handler for op, handler in handlers.items() if op not in skipped}

    def run(self, op_type: str, arguments: Arguments, run: _Run) -> Any:
        target = self._target() if tf.executing_eagerly() else None
        return run(arguments) if target is None else self.handlers[op_type](op_type, arguments, run, target)

    def _note(self, change: Change) -> None:
        if change not in self._noted:  # once, not for each step
            self._noted.add(change)
            self._record([change], set())

    def _avoid_defects(self, op_type: str, arguments: Arguments, run: _Run, target: Target) -> Any:
        """Run on the CPU a call that may have a defect."""
        defects = [defect for defect in defects_of(target) if op_type in defect.ops]
        if defects:
            inputs = (tf.convert_to_tensor(arguments[each.name]) for each in op_def(op_type).input_arg)
            call = OpCall(op_type, eager_ops.dtypes_of(op_type, arguments), tuple(map(shape_of, inputs)))
            if any(defect.applies(call) is not False for defect in defects):
                self._note(Change(op_type, op_type))
                with tf.device("CPU"):
                    return run(arguments)
        return run(arguments)

    def call_layer(self, original: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Tell the fused op what the layer gives at a padded step, and give that for a last output."""
        given = inspect.signature(original).bind(layer, *args, **kwargs).arguments
        mask, is_eager = next(iter(tf.nest.flatten(given.get("mask"))), None), tf.executing_eagerly()
        # What Keras 2 traces shows all this by itself.
        if mask is None or not (is_eager or adapter_for(layer).major == 3) or self._target() is None:
            return original(layer, *args, **kwargs)
        repeats = not layer.zero_output_for_mask
        # Eagerly, only right padding reaches the fused op. Going backwards that comes first, with nothing to repeat.
        token = _padding_repeats.set(repeats and not layer.go_backwards)
        try:
            with tf.name_scope(recurrent_layers.SCOPES[repeats]):
                result = original(layer, *args, **kwargs)
        finally:
            _padding_repeats.reset(token)
        if layer.return_sequences or (repeats and given.get("initial_state") is None and not layer.stateful):
            return result
        if layer.return_state:
            return type(result)([_last_output(layer, result[0], mask), *result[1:]])
        return _last_output(layer, result, mask)

    def fused_rnn(self, op_type: str, original: Callable[..., Any], /, **arguments: Any) -> Any:
        target = self._target() if tf.executing_eagerly() else None
        if target is None:
            return original(**arguments)
        attrs = {name: value for name, value in arguments.items() if name not in _RNN_INPUTS}
        x, h, c, params = (arguments[name] for name in _RNN_INPUTS[:4])
        x, h, axis = tf.convert_to_tensor(x), tf.convert_to_tensor(h), masks.time_axis(attrs)
        lengths = tf.convert_to_tensor(arguments.get("sequence_lengths", x.shape[axis]))
        is_padded = bool((lengths.numpy() != x.shape[axis]).any())
        try:
            if IGNORED_MASK in defects_of(target):
                masks.check_layout(attrs, h.shape)
            if is_padded and target.measurements.rewrite_is_wrong("ignored-mask"):
                raise Refusal("selftest found this rewrite wrong on this machine")
        except Refusal as refusal:
            self._note(Change("ignored-mask", op_type, 1, str(refusal)))
            raise AuditError(f"{op_type} would give wrong numbers on this GPU: {refusal}. {_RNN_CURE}") from None
        if not is_padded:
            return original(**arguments)
        self._note(Change("ignored-mask", op_type))
        note = masks.note_of_lengths(x, lengths, axis, _padding_repeats.get())
        return masks.masked(original, x, h, c, tf.convert_to_tensor(params), note, attrs)


def _last_output(layer: Any, state: Any, mask: Any) -> Any:
    """With the fused op, Keras gives the final state. Its loop gives zero where the last step shows no output."""
    with tf.device("CPU"):
        valid = tf.cast(mask, tf.bool)
        valid = tf.transpose(valid) if getattr(layer, "time_major", False) else valid
        last = valid[:, 0 if layer.go_backwards else -1]
        is_shown = tf.reshape(last if layer.zero_output_for_mask else tf.reduce_any(valid, 1), [-1, 1])
    return tf.where(is_shown, state, tf.constant(0, state.dtype))


def _update(op_type: str, arguments: Arguments, run: _Run, target: Target) -> Any:
    """Run the update as a function of one op, which the gate then rewrites."""
    if ":CPU:" in arguments["var"].device:
        return run(arguments)
    attrs = {name: value for name, value in arguments.items() if isinstance(value, bool)}
    dtype = tf.convert_to_tensor(arguments.get("grad", arguments.get("delta"))).dtype
    is_ignored = any(defect.applies(OpCall(op_type, attrs)) for defect in defects_of(target) if not defect.in_pass)
    if target.kernels.find(op_type, "GPU", {"T": dtype.name}) is not None and not is_ignored:
        return run(arguments)
    inputs = {
        each.name: tf.convert_to_tensor(arguments[each.name], dtype_hint=None if each.name == "indices" else dtype)
        for each in op_def(op_type).input_arg
    }
    specs = tuple((name, tensor.dtype) for name, tensor in inputs.items())
    return _as_function(op_type, tuple(attrs.items()), specs)(*inputs.values())


@functools.lru_cache(maxsize=64)
def _as_function(op_type: str, attrs: tuple[tuple[str, Any], ...], specs: tuple[tuple[str, Any], ...]) -> Any:
    def update(*tensors: Any) -> None:
        inputs = {name: tensor for (name, _), tensor in zip(specs, tensors, strict=True)}
        getattr(tf.raw_ops, op_type)(**inputs, **dict(attrs))

    signature = (tf.TensorSpec(None, dtype) for _, dtype in specs)
    return tf.function(update, autograph=False).get_concrete_function(*signature)

"""Inputs for a model: those that were left out, a call on specs, and batches of any size."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from placement_audit.compat.keras import Keras, keras_of
from placement_audit.compat.layers import layer_seeds_kept, training_option
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Model, Nest, Spec, is_framework_class, is_stock_module
from placement_audit.errors import AuditError
from placement_audit.tracing.isolation import Snapshot, fresh_function_caches, restoring_state
from placement_audit.tracing.lazy_variables import VariableMaker
from placement_audit.tracing.specs import (
    Batch,
    batch_of,
    first_values,
    is_stream,
    leaves_of,
    map_leaves,
    pack,
    unpack,
    with_batch,
)

MAX_ROWS = 64  # of a sample; larger batches repeat these


def build_if_unbuilt(keras: Keras, model: Model, x: Nest, *, training: bool) -> None:
    """Build the model: the one change that an audit makes. One that only its custom step can call stays unbuilt."""
    if model.built or not keras.has_call(model):
        return
    before = Snapshot(model)
    maker = VariableMaker(to_keep=True)
    try:
        with fresh_function_caches(), layer_seeds_kept(model):
            _call(model, x, training, maker)
    except Exception:
        before.restore()
        if _has_own_step(model):
            return
        raise
    if maker.unallocated:  # its variables start from values computed in the graph, which only a real call can supply
        before.restore()


def _call(model: Model, x: Nest, training: bool, maker: VariableMaker) -> Nest:
    """The outputs of a traced call."""
    options = training_option(model, training)
    function = tf.function(lambda batch: model(batch, **options), autograph=False)
    with tf.variable_creator_scope(maker):
        return function.get_concrete_function(x).structured_outputs


def _has_own_step(model: Model) -> bool:
    return not is_framework_class(next(cls for cls in type(model).__mro__ if "train_step" in vars(cls)))


def inferred_batch(
    keras: Keras, model: Model, inputs: Sequence[Any], batch_size: int | None, step: str, *, lenient: bool = False
) -> Batch:
    """One batch's specs, completed from the model. With `lenient`, targets that cannot be inferred are left out."""
    given = bool(inputs) and inputs[0] is not None
    batch = batch_of(keras, inputs if given else (_input_specs(keras, model, step), *inputs[1:]), batch_size)
    x, y, sample_weight = unpack(batch.spec)
    if step == "predict" and not lenient:
        return batch if given and is_stream(inputs[0]) else Batch(pack(x), batch.size)
    loss = getattr(model, "loss", None)
    if y is not None or (given and is_stream(inputs[0])):
        return batch
    if not loss or (given and not _is_plain(model, step)):
        return Batch(pack(x), batch.size)  # with no targets, `fit` drops the weights too
    try:
        return Batch(pack(x, _target_specs(keras, model, x, loss), sample_weight), batch.size)
    except NotImplementedError:  # the model has a step of its own, and no `call`
        if lenient:
            return batch
        raise _cannot_infer(model, "targets", step) from None


def _is_plain(model: Model, step: str) -> bool:
    """Whether Keras's own step and loss are in use: a custom one may well need no targets."""
    methods = [getattr(type(model), name) for name in (f"{step}_step", "compute_loss") if hasattr(type(model), name)]
    return all(is_stock_module(method.__module__) for method in methods)  # a rewritten model's only wrap Keras's


def _input_specs(keras: Keras, model: Model, step: str) -> Nest:
    structure = keras.inputs_and_outputs(model)[0]
    if structure is not None:
        specs = map_leaves(_spec_of_symbol, structure)
        return specs[0] if type(specs) is tuple and len(specs) == 1 else specs
    if (saved := keras.recorded_input_specs(model)) is not None:
        return saved
    raise _cannot_infer(model, "inputs", step)


def _spec_of_symbol(symbol: Any) -> Any:
    spec = getattr(symbol, "type_spec", None)
    if isinstance(spec, tf.SparseTensorSpec | tf.RaggedTensorSpec):
        return spec
    if getattr(symbol, "ragged", False):
        return tf.RaggedTensorSpec(symbol.shape, symbol.dtype, symbol.ragged_rank)
    return (tf.SparseTensorSpec if getattr(symbol, "sparse", False) else tf.TensorSpec)(symbol.shape, symbol.dtype)


def _target_specs(keras: Keras, model: Model, x: Nest, loss: Nest) -> Nest:
    batch = tf.nest.flatten(x)[0].shape[0]
    outputs = keras.inputs_and_outputs(model)[1]
    if outputs is None:
        with restoring_state(model):
            outputs = _call(model, x, False, VariableMaker())
    flat = tf.nest.flatten(outputs)
    if isinstance(loss, Mapping):
        named = outputs if isinstance(outputs, Mapping) else dict(zip(model.output_names or (), flat, strict=False))
        return {name: _target_spec(output, loss.get(name), batch) for name, output in named.items()}
    losses = list(loss) if isinstance(loss, list | tuple) and len(loss) == len(flat) else [loss] * len(flat)
    specs = [_target_spec(output, each, batch) for output, each in zip(flat, losses, strict=True)]
    if len(specs) == 1 and not isinstance(outputs, Mapping):
        return specs[0]
    return map_leaves(lambda spec: spec, tf.nest.pack_sequence_as(outputs, specs))  # lists become tuples


def _target_spec(output: Spec, loss: object, batch: int | None) -> Any:
    name = (loss_name(loss) or "").lower()
    if "sparse" in name and "categorical" in name:
        return with_batch(tf.TensorSpec(output.shape[:-1], tf.int64), batch)
    is_half = tf.as_dtype(output.dtype) in (tf.float16, tf.bfloat16)
    return with_batch(tf.TensorSpec(output.shape, tf.float32 if is_half else output.dtype), batch)


def loss_name(loss: object) -> str | None:
    """None where there is no loss, or one for each output."""
    if isinstance(loss, str):
        return loss
    return getattr(loss, "__name__", type(loss).__name__) if callable(loss) else None


def _cannot_infer(model: Model, what: str, step: str) -> AuditError:
    call = "audit(model, x)" if step == "predict" else "audit(model, x, y)"
    return AuditError(
        f'Cannot tell the {what} of "{model.name}" from the model alone: call {call} with arrays, a dataset, '
        'or specs such as tf.TensorSpec([None, 16], "float32").'
    )


def sample_batch(model: Model, inputs: Sequence[object], batch_size: int | None) -> tuple[Nest, Nest, Nest]:
    """`x, y, sample_weight` as NumPy: the user's first batch, and made-up values wherever only a spec is known."""
    keras = keras_of(model)
    if keras is None:
        raise AuditError(f"Expected a Keras model, not a {type(model).__name__}.")
    step = "train" if keras.is_compiled(model) else "predict"
    return first_values(inferred_batch(keras, model, inputs, batch_size, step, lenient=True), inputs)


@dataclass(frozen=True)
class Sample:
    parts: tuple[Nest, Nest, Nest]  # x, y and sample_weight
    unchecked: tuple[str, ...] = ()

    def batch(self, size: int) -> Nest:
        return map_leaves(lambda rows: rows[np.arange(size) % len(rows)], self.parts)


def sample_of(model: Model, inputs: Sequence[object]) -> Sample:
    x, y, sample_weight = sample_batch(model, inputs, MAX_ROWS)
    unchecked = []
    if not all(isinstance(leaf, np.ndarray | None) for leaf in tf.nest.flatten((x, y, sample_weight))):
        raise AuditError("compare() takes dense inputs, and one of these is sparse or ragged.")
    if all(isinstance(leaf, tf.TypeSpec) for leaf in leaves_of(inputs[0] if inputs else None)):
        # Zeros among made-up tokens would be padding in the wrong place.
        x = map_leaves(lambda leaf: np.maximum(leaf, 1) if leaf.dtype.kind in "iu" else leaf, x)
        unchecked.append("The inputs were made up: pass real ones to cover your masks and ranges.")
    elif all(leaf.dtype.kind == "f" and not leaf.any() for leaf in tf.nest.flatten(x)):
        generator = np.random.default_rng(0)
        x = map_leaves(lambda leaf: generator.random(leaf.shape).astype(leaf.dtype), x)
        unchecked.append("The inputs were all zero, which hides faults: random ones were used.")
    return Sample((x, y, sample_weight), tuple(unchecked))

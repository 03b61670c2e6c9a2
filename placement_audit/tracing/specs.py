"""Turn what a user would pass to `fit` into the specs of one batch. Only shapes and dtypes are read."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from placement_audit.compat.keras import Keras
from placement_audit.compat.objects import declared_batch_size, spec_of_one_replica
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Nest, Spec
from placement_audit.errors import AuditError

DEFAULT_BATCH_SIZE = 32


@dataclass(frozen=True)
class Batch:
    spec: Nest  # `x` or `(x, y[, sample_weight])`, as the dataset that Keras iterates over would declare it
    size: int

    @property
    def first(self) -> Nest:
        """The spec of the first batch, whose size is known."""
        return map_leaves(lambda spec: spec if _leading(spec) else with_batch(spec, self.size), self.spec)

    @property
    def x(self) -> Nest:
        return unpack(self.first)[0]


def map_leaves(function: Callable[[Any], Any], structure: Nest) -> Nest:
    """Map over the leaves, making lists tuples and mappings dicts as a dataset does. A list of numbers is a leaf."""
    if structure is None:
        return None
    if isinstance(structure, Mapping):
        return {key: map_leaves(function, value) for key, value in structure.items()}
    if isinstance(structure, tuple) and hasattr(structure, "_fields"):
        return type(structure)(*(map_leaves(function, value) for value in structure))
    if isinstance(structure, tuple) or (isinstance(structure, list) and not _holds_plain_values(structure)):
        return tuple(map_leaves(function, value) for value in structure)
    return function(structure)


def leaves_of(structure: Nest) -> list[Any]:
    """In the order of `map_leaves`."""
    leaves: list[Any] = []
    map_leaves(leaves.append, structure)
    return leaves


def unpack(element: Nest) -> tuple[Nest, Nest, Nest]:
    parts = element if type(element) is tuple else (element,)
    if not 1 <= len(parts) <= 3:
        raise AuditError(f"Each batch must be x, (x, y) or (x, y, sample_weight), and this one has {len(parts)} parts.")
    x, y, sample_weight = (*parts, None, None)[:3]
    return x, y, sample_weight


def pack(x: Nest, y: Nest = None, sample_weight: Nest = None) -> Nest:
    if sample_weight is not None:
        return x, y, sample_weight
    return (x, y) if y is not None else (x,) if tf.nest.is_nested(x) else x


def batch_of(keras: Keras, inputs: Sequence[Any], batch_size: int | None) -> Batch:
    if len(inputs) > 3:
        raise AuditError(f"A model takes x, y and sample_weight, and {len(inputs)} inputs were given.")
    source = inputs[0]
    if is_stream(source):
        if any(extra is not None for extra in inputs[1:]):
            raise AuditError(f"A {type(source).__name__} must yield the targets itself: pass it alone.")
        return _batch_of_stream(keras, source, batch_size)

    data = pack(*inputs)
    rows: list[int] = []
    size = batch_size or DEFAULT_BATCH_SIZE

    def batched(leaf: object) -> Any:
        spec = _spec_of(leaf, keras)
        if spec.shape.rank == 0:
            raise AuditError(f"Each input needs a batch dimension, and one is the scalar {leaf!r}.")
        if isinstance(leaf, tf.TypeSpec) or _leading(spec) is None:
            return spec
        if spec.shape[0] == 0:
            raise AuditError("The inputs hold no samples.")
        rows.append(spec.shape[0])
        return with_batch(spec, None if rows[-1] % size else size)

    spec = map_leaves(batched, data)
    if len(set(rows)) > 1:
        raise AuditError(f"The inputs differ in their number of samples: {', '.join(map(str, rows))}.")
    if not leaves_of(spec):
        raise AuditError("The inputs hold no arrays.")
    return Batch(spec, min([size, *rows]) if rows else _known_leading(spec) or size)


def _batch_of_stream(keras: Keras, source: Any, batch_size: int | None) -> Batch:
    if hasattr(source, "element_spec"):
        spec = tf.nest.map_structure(spec_of_one_replica, source.element_spec)
        declared = _known_leading(spec) or declared_batch_size(source)
        return Batch(spec, declared or batch_size or DEFAULT_BATCH_SIZE)
    spec = map_leaves(lambda leaf: _spec_of(leaf, keras), _first_of(source))
    size = _known_leading(spec) or DEFAULT_BATCH_SIZE
    return Batch(map_leaves(lambda leaf: with_batch(leaf, None), spec), size)


def first_values(batch: Batch, inputs: Sequence[Any]) -> tuple[Nest, Nest, Nest]:
    """`x, y, sample_weight` as NumPy: the first batch of `inputs`, with made-up values for what they leave out."""
    given = unpack(_first_of(inputs[0])) if inputs and is_stream(inputs[0]) else (*inputs, None, None, None)[:3]
    generator = np.random.default_rng(0)

    def value(spec: Any, leaf: Any) -> Any:
        if isinstance(leaf, tf.SparseTensor):
            return tf.sparse.slice(leaf, [0] * leaf.shape.rank, [batch.size, *leaf.dense_shape.numpy()[1:]])
        if isinstance(leaf, tf.RaggedTensor):
            return leaf[: batch.size]
        if leaf is None or isinstance(leaf, tf.TypeSpec):
            return made_up(spec, generator)
        rows = leaf.iloc[: batch.size] if hasattr(leaf, "iloc") else leaf[: batch.size]
        array = np.asarray(rows.toarray() if hasattr(rows, "toarray") else rows)
        array = array[:, None] if array.ndim + 1 == spec.shape.rank else array
        return array.astype(spec.dtype.as_numpy_dtype)

    def values(specs: Nest, data: Any) -> Any:
        remaining = iter(leaves_of(data))
        return map_leaves(lambda spec: value(spec, next(remaining, None)), specs)

    x, y, sample_weight = (values(specs, data) for specs, data in zip(unpack(batch.first), given, strict=True))
    return x, y, sample_weight


def is_stream(source: object) -> bool:
    """Whether `source` yields batches: a dataset, a Keras `Sequence` or `PyDataset`, a loader or a generator."""
    if hasattr(source, "element_spec") or isinstance(source, Iterator):
        return True
    whole = isinstance(source, Mapping | tuple | list | str | bytes | tf.TypeSpec) or hasattr(source, "shape")
    return not whole and (hasattr(source, "__getitem__") or hasattr(source, "__iter__"))


def with_batch(spec: Spec, size: int | None) -> Any:
    if not isinstance(spec, tf.TensorSpec | tf.SparseTensorSpec | tf.RaggedTensorSpec) or not spec.shape.rank:
        return spec
    shape = [size, *spec.shape[1:]]
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return (tf.TensorSpec if isinstance(spec, tf.TensorSpec) else tf.SparseTensorSpec)(shape, spec.dtype)


def _leading(spec: object) -> int | None:
    shape = getattr(spec, "shape", None)
    return shape[0] if shape is not None and shape.rank else None


def _known_leading(specs: Nest) -> int | None:
    return next(filter(None, map(_leading, tf.nest.flatten(specs))), None)


def _holds_plain_values(items: object) -> bool:
    while isinstance(items, list) and items:
        items = items[0]
    return isinstance(items, int | float | str | bytes | np.generic)


def _first_of(source: Any) -> Any:
    if inspect.isgenerator(source) or (isinstance(source, Iterator) and not hasattr(source, "__getitem__")):
        raise AuditError(
            "Reading from this iterator would take a batch away from training: "
            "pass a batch itself, as in audit(model, *next(generator))."
        )
    try:
        return source[0] if hasattr(source, "__getitem__") else next(iter(source))
    except (IndexError, StopIteration):
        raise AuditError(f"The {type(source).__name__} holds no batches.") from None
    except (TypeError, KeyError) as error:
        raise AuditError(f"Cannot read a batch from a {type(source).__name__}: {error}.") from error


def _spec_of(leaf: object, keras: Keras) -> Any:
    if isinstance(leaf, tf.TypeSpec):
        return leaf
    floatx = keras.api.backend.floatx()
    if isinstance(leaf, tf.RaggedTensor | tf.SparseTensor):
        return tf.type_spec_from_value(leaf)
    if isinstance(leaf, tf.Tensor | tf.Variable):
        casts = leaf.dtype.is_floating and keras.major == 3  # Keras 2 casts only arrays
        return tf.TensorSpec(leaf.shape, floatx if casts else leaf.dtype)
    if isinstance(leaf, list):
        leaf = _as_array(leaf)
    if not hasattr(leaf, "shape"):
        raise AuditError(f"Cannot use a {type(leaf).__name__} as a model's input: pass arrays, specs or a dataset.")
    shape = tuple(leaf.shape)
    if hasattr(leaf, "iloc"):
        shape, leaf = shape if len(shape) > 1 else (*shape, 1), leaf.iloc[:1].to_numpy()
    dtype = _dtype_of(leaf)
    spec_class = tf.SparseTensorSpec if hasattr(leaf, "toarray") else tf.TensorSpec
    return spec_class(shape, floatx if dtype.is_floating else dtype)


def _as_array(rows: list[Any]) -> Any:
    try:
        return np.asarray(rows)
    except ValueError:
        raise AuditError("The rows of an input differ in length: pad them, or pass a tf.RaggedTensor.") from None


def _dtype_of(array: Any) -> Any:
    if getattr(array.dtype, "kind", "") == "O" and array.size and not isinstance(array.flat[0], str | bytes):
        raise AuditError(f"An input is an array of {type(array.flat[0]).__name__} objects: give it a numeric dtype.")
    if getattr(array.dtype, "kind", "") in ("O", "U", "S", "T"):
        return tf.string
    try:
        return tf.as_dtype(str(array.dtype).removeprefix("torch."))
    except TypeError:
        raise AuditError(f"An input has the dtype {array.dtype}, which TensorFlow lacks.") from None


def made_up(spec: Spec, fill: np.random.Generator | int | None = None, *, rows: int = 8, other: int = 8) -> Any:
    """An array that fits the spec, with `rows` for an unknown batch size and `other` for other unknown sizes.

    `fill` is the value of each element, or draws them. Without it, they are what a model could return: floats are
    positive and sum to 1 along the last axis, as probabilities must, and integers are 1.
    """
    known = spec.shape.as_list() if spec.shape.rank is not None else []
    shape = [size if size is not None else other if axis else rows for axis, size in enumerate(known)]
    dtype, is_real = spec.dtype.as_numpy_dtype, spec.dtype.is_floating or spec.dtype.is_complex
    if isinstance(fill, np.random.Generator):
        if spec.dtype == tf.string:
            return np.asarray(fill.choice(["alpha", "beta", "gamma"], shape), object)
        # 0 and 1 are valid in any table or set of classes.
        return np.asarray(fill.random(shape) if is_real else fill.integers(0, 2, shape), dtype)
    if spec.dtype == tf.string:
        return np.full(shape, b"" if fill is None else str(fill).encode(), object)
    plausible = 1 / max([2, *shape[-1:]]) if is_real else int(spec.dtype.is_integer)
    return np.full(shape, plausible if fill is None else fill, dtype)

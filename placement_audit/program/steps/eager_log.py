"""The record of an eager step: its ops, layers, tapes and updates, with specs in place of the tensors."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from placement_audit.compat.eager import is_eager_tensor
from placement_audit.compat.eager_ops import tensor_id
from placement_audit.compat.keras import adapter_for
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Nest

MAX_CONSTANT_SIZE = 8  # an op's small input is an axis, a shape or a factor, whose value the trace needs


@dataclass(frozen=True, eq=False)
class Ref:
    """Stands for a tensor."""

    id: int
    spec: Any
    constant: Any = None  # the tensor itself, where that is needed


class Entry(NamedTuple):
    kind: Literal["op", "layer", "function", "tape", "update"]
    owner: Any  # the layer, function or optimizer; for a tape, its id; for an op, None
    method: str  # for an op, its type
    args: Nest
    kwargs: dict[str, Any]
    source: str | None
    device: str | None
    outputs: list[Any]
    inner: list[Entry]  # what a layer ran

    def refs(self) -> Iterator[Ref]:
        return (leaf for leaf in tf.nest.flatten((self.args, self.kwargs)) if isinstance(leaf, Ref))


@dataclass
class EagerLog:
    entries: list[Entry] = field(default_factory=list)
    produced: set[int] = field(default_factory=set)  # ids of tensors
    calls: Counter[Hashable] = field(default_factory=Counter)  # how often each layer was called from each line
    tapes: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    open_tapes: set[int] = field(default_factory=set)
    unused_tapes: set[int] = field(default_factory=set)  # no gradient has been taken from these yet

    def consumes(self, arguments: Nest) -> bool:
        """Whether any of these tensors came from this step."""
        return any(tensor_id(leaf) in self.produced for leaf in tensors_in(arguments))

    def key(self) -> Hashable:
        """Equal for two runs of the same code on the same objects, however many turns its loops took."""
        return frozenset(_keys(self.entries))


def tensors_in(structure: Nest) -> list[Any]:
    return [leaf for leaf in tf.nest.flatten(structure, expand_composites=True) if is_eager_tensor(leaf)]


def encoded(structure: Nest, layer: Any = None) -> Nest:
    """With a `Ref` for each tensor. Given to a layer, an array is data too, and no tensor is a constant."""

    def encode(leaf: object) -> Any:
        if layer is not None and isinstance(leaf, np.ndarray) and leaf.dtype.kind in "fiub":
            dtype = adapter_for(layer).api.backend.floatx() if leaf.dtype.kind == "f" else leaf.dtype
            return Ref(-id(leaf), tf.TensorSpec(leaf.shape, dtype))
        if not isinstance(leaf, tf.Tensor) or not hasattr(leaf, "numpy"):
            return leaf
        is_small = (
            len(leaf.shape) <= (0 if leaf.dtype.is_floating else 1)
            and (leaf.shape.num_elements() or 0) <= MAX_CONSTANT_SIZE
        )
        is_constant = leaf.dtype == tf.resource or (layer is None and is_small)
        return Ref(tensor_id(leaf), tf.TensorSpec(leaf.shape, leaf.dtype), leaf if is_constant else None)

    return tf.nest.map_structure(encode, structure)


def _keys(entries: list[Entry]) -> Iterator[Hashable]:
    for entry in entries:
        owner = None if entry.kind in ("op", "tape") else weakref.ref(entry.owner)
        leaves = tf.nest.flatten((entry.args, entry.kwargs))
        trainable = tuple(map(id, entry.owner.trainable_weights)) if entry.kind == "layer" else None
        yield owner, trainable, entry.method, entry.source, entry.device, frozenset(map(_leaf_key, leaves))
        yield from _keys([inner for inner in entry.inner if inner.kind != "layer"])


def _leaf_key(leaf: object) -> object:
    if isinstance(leaf, Ref):
        return leaf.spec.dtype, leaf.spec.shape.rank
    if hasattr(leaf, "assign"):
        return id(leaf)
    return leaf if isinstance(leaf, bool | str | bytes | None) else type(leaf)

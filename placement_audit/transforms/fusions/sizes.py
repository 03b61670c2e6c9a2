"""Which sizes are equal although they are unknown while tracing, as that of the batch usually is.

Each unknown size is stood for by a prime that is larger than any real size. So sizes can be multiplied, divided and
compared as plain integers, and two are equal only if they are so for every batch.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from placement_audit.graph.sizes import is_static
from placement_audit.transforms import op as ops
from placement_audit.transforms.fusions.dataflow import (
    BROADCASTING,
    REDUCTIONS,
    UNARY,
    Maker,
    Operand,
    Term,
    op_types,
    postorder,
)

_UNKNOWN = 2**63  # the primes start here
Dims = tuple[int, ...]
_Partly = Sequence[int | None] | None
_Size = TypeVar("_Size")


@functools.cache
def _next_prime(number: int) -> int:
    return next(n for n in itertools.count(number + 1) if pow(3, n - 1, n) == 1)  # Fermat's test


def static(dims: Sequence[int]) -> tuple[int | None, ...]:
    return tuple(size if size < _UNKNOWN else None for size in dims)


def aligned(shape: Sequence[_Size], rank: int) -> tuple[_Size | int, ...]:
    return (1,) * (rank - len(shape)) + tuple(shape)


def axes_of(reduction: Term, rank: int) -> tuple[int, ...] | None:
    axes = reduction.inputs[1].numbers
    return None if axes is None or not rank else tuple(sorted({axis % rank for axis in axes}))


# The ops that keep the first axis of an input, or all of its axes, with that input's position.
_BATCH_OF = dict.fromkeys(
    op_types(
        "AvgPool AvgPool3D Conv2D Conv3D DepthToSpace DepthwiseConv2dNative ImageProjectiveTransformV3 MaxPool "
        "MaxPool3D ResizeBicubic ResizeBilinear ResizeNearestNeighbor SpaceToDepth"
    ),
    0,
) | {"Conv2DBackpropInput": 2, "Conv3DBackpropInputV2": 2}
_SAME_SHAPE = UNARY | {"AddN", "BiasAdd", "EnsureShape", "FusedBatchNormV3", "LogSoftmax", "ReverseV2", "Softmax"}
_SHAPE_GIVEN_BY = {"BroadcastTo": 1, "Fill": 0, "RandomUniform": 0, "StatelessRandomUniformV2": 0}
_ON_SHAPES = ("Pack", "ConcatV2", "GatherV2", "StridedSlice", "Prod", "Mul", "Cast", "Identity")


class Sizes:
    def __init__(self) -> None:
        self.unknowns: dict[int, tuple[Term, int]] = {}  # for each prime, a tensor and the axis that has this size
        self._dims: dict[Term, Dims | None] = {}
        self.values = functools.cache(self._values)

    def of(self, term: Term) -> Dims | None:
        """The tensor's shape. None if its rank is unknown."""
        if term not in self._dims:
            for each in postorder([term], self._needed):  # recursion would be as deep as the model
                self._dims[each] = self._inferred(each)
        return self._dims[term]

    def _needed(self, term: Term) -> list[Term]:
        is_known = is_static(term.shape) and not (term.op == "Shape" or _is_on_shapes(term))
        return [] if is_known else [each for each in term.inputs if each not in self._dims]

    def _inferred(self, term: Term) -> Dims | None:
        if term.shape is None:
            return None
        derived = (None if is_static(term.shape) else self._derived(term)) or ()
        known = derived if len(derived) == len(term.shape) else [None] * len(term.shape)
        return tuple(known[i] or self._unknown(term, i) if size is None else size for i, size in enumerate(term.shape))

    def _unknown(self, term: Term, axis: int) -> int:
        prime = _next_prime(next(reversed(self.unknowns), _UNKNOWN))
        self.unknowns[prime] = term, axis
        return prime

    def _derived(self, term: Term) -> _Partly:
        node = term.producer
        if node.op == "IdentityN":
            return self.of(node.inputs[term.port])
        if node.op in _SHAPE_GIVEN_BY:
            return self.values(node.inputs[_SHAPE_GIVEN_BY[node.op]])
        dims = self.of(node.inputs[_BATCH_OF.get(node.op, 0)]) if node.inputs else None
        if dims is None or term.port:
            return None
        if node.op in _SAME_SHAPE:
            return dims
        if node.op in _BATCH_OF or (node.op == "MatMul" and not node.attrs["transpose_a"]):
            return [dims[0], *[None] * (len(term.shape or ()) - 1)]
        return _RULES[node.op](self, node, dims) if node.op in _RULES else None

    def _values(self, term: Term) -> Dims | None:
        """The elements of an integer scalar or vector that is computed from shapes."""
        from placement_audit.transforms.engine.constants import fold  # which imports NumPy

        if term.op == "Shape":
            return self.of(term.inputs[0])
        if term.op == "Const" and "int" in term.dtype and len(term.shape or ()) < 2:
            return term.numbers
        if not _is_on_shapes(term):
            return None
        operands = []
        for position, each in enumerate(term.inputs):
            given, is_index = self.values(each), position and term.op in ("GatherV2", "StridedSlice")
            if given is None or (is_index and None in static(given)):
                return None
            operands.append(ops.Operand("int64", value=given[0] if each.shape == () else given))
        folded: Dims | int | None = fold(term.op, term.attrs, operands)
        return (folded,) if isinstance(folded, int) else folded


def _is_on_shapes(term: Term) -> bool:
    return term.op in _ON_SHAPES and term.dtype in ("int32", "int64") and term.shape is not None and len(term.shape) < 2


def _broadcast(shapes: Sequence[Dims | None]) -> list[int | None]:
    known = [dims for dims in shapes if dims is not None]
    rank = max(map(len, known)) if len(known) == len(shapes) else 0
    columns = ({*column} - {1} or {1} for column in zip(*(aligned(dims, rank) for dims in known), strict=True))
    return [column.pop() if len(column) == 1 else None for column in columns] if rank else []


def _reduced(_: Sizes, node: Term, dims: Dims) -> _Partly:
    axes, keeps = axes_of(node, len(dims)), node.attrs["keep_dims"]
    return axes and [1 if axis in axes else size for axis, size in enumerate(dims) if keeps or axis not in axes]


def _reshaped(sizes: Sizes, node: Term, dims: Dims) -> _Partly:
    wanted = sizes.values(node.inputs[1]) or ()
    total, rest = math.prod(dims), abs(math.prod(wanted))
    missing = total // rest if rest and total % rest == 0 else None
    return [missing if size < 0 else size for size in wanted]


def _without_ones(_: Sizes, node: Term, dims: Dims) -> _Partly:
    """For ExpandDims and Squeeze, which keep the other axes in order."""
    others, shape = [size for size in dims if size != 1], node.shape or ()
    is_clear = len(others) == sum(size != 1 for size in shape)
    return [1 if size == 1 else others.pop(0) for size in shape] if is_clear else None


def _transposed(sizes: Sizes, node: Term, dims: Dims) -> _Partly:
    order = sizes.values(node.inputs[1])
    return [dims[axis] for axis in order] if order and is_static(static(order)) else None


def _gathered(sizes: Sizes, node: Term, dims: Dims) -> _Partly:
    indices, axis = sizes.of(node.inputs[1]), node.inputs[2].number
    if indices is None or axis is None or node.attrs["batch_dims"]:
        return None
    return [*dims[: int(axis) % len(dims)], *indices, *dims[int(axis) % len(dims) + 1 :]]


def _joined(_: Sizes, node: Term, dims: Dims) -> _Partly:
    along = node.inputs[-1].number
    return None if along is None else [None if axis == along % len(dims) else size for axis, size in enumerate(dims)]


def _padded(_: Sizes, node: Term, dims: Dims) -> _Partly:
    margins = node.inputs[1].numbers
    return margins and [None if any(margins[2 * i : 2 * i + 2]) else size for i, size in enumerate(dims)]


def _multiplied(sizes: Sizes, node: Term, dims: Dims) -> _Partly:
    other = sizes.of(node.inputs[1])
    if other is None:
        return None
    rows, columns = dims[-1 if node.attrs["adj_x"] else -2], other[-2 if node.attrs["adj_y"] else -1]
    return [*_broadcast([dims[:-2], other[:-2]]), rows, columns]


def _contracted(sizes: Sizes, node: Term, _: Dims) -> _Partly:
    operands, _arrow, result = node.attrs["equation"].partition("->")
    by_letter: dict[str, int] = {}
    for letters, dims in zip(operands.split(","), map(sizes.of, node.inputs), strict=True):
        if "." not in letters:
            by_letter = dict(zip(letters, dims or (), strict=False)) | by_letter
    return None if "." in result else [by_letter.get(letter) for letter in result]


_RULES: dict[str, Callable[[Sizes, Term, Dims], _Partly]] = {
    **dict.fromkeys(BROADCASTING, lambda sizes, node, _: _broadcast([sizes.of(each) for each in node.inputs])),
    **dict.fromkeys(REDUCTIONS, _reduced),
    **dict.fromkeys(("ExpandDims", "Squeeze"), _without_ones),
    **dict.fromkeys(("Pad", "PadV2", "MirrorPad"), _padded),
    "BatchMatMulV2": _multiplied,
    "ConcatV2": _joined,
    "Einsum": _contracted,
    "GatherV2": _gathered,
    "Reshape": _reshaped,
    "Transpose": _transposed,
}


class SizedMaker(Maker):
    """Takes unknown sizes as operands too, and measures them when the function runs."""

    def __init__(self, beside: Term, sizes: Sizes) -> None:
        super().__init__(beside)
        self.sizes = sizes

    def term(self, operand: Operand) -> Term:
        if isinstance(operand, tuple) and None in static(operand):
            return self("Pack", *operand, shape=(len(operand),))
        if not isinstance(operand, int) or operand < _UNKNOWN:
            return super().term(operand)
        prime = next(prime for prime in self.sizes.unknowns if operand % prime == 0)
        tensor, axis = self.sizes.unknowns[prime]
        shape = self("Shape", tensor, shape=(len(tensor.shape or ()),))
        size = self("StridedSlice", shape, (axis,), (axis + 1,), (1,), shape=(), shrink_axis_mask=1)
        return size if operand == prime else self("Mul", size, operand // prime)

    def reshaped(self, term: Term, dims: Dims) -> Term:
        shape = static(dims)
        if term.shape == dims:
            return term
        is_implied = shape.count(None) == 1 and 0 not in shape
        return self("Reshape", term, tuple(size or -1 for size in shape) if is_implied else dims, shape=shape)

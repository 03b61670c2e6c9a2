"""Work out small integer and boolean tensors before a function runs: axes, shapes, lengths.

A value is a number or nested tuples, with None for an unknown element, so that one dimension of a shape can be known
while the batch size is not.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from placement_audit.graph.op_facts import SHAPE_READERS
from placement_audit.graph.trace import Shape
from placement_audit.transforms.op import Operand, is_known

DTYPES = frozenset({"int32", "int64", "bool"})
MAX_ELEMENTS = 64  # more than any shape, padding or permutation has

_Array = NDArray[Any]
_ELEMENTWISE: Mapping[str, Callable[..., Any]] = {
    **dict.fromkeys(("Identity", "StopGradient", "EnsureShape", "Snapshot"), lambda x: x),
    **dict.fromkeys(("Add", "AddV2"), operator.add),
    **{"Sub": operator.sub, "Mul": operator.mul, "Neg": operator.neg, "Maximum": max, "Minimum": min},
    **{"FloorDiv": operator.floordiv, "FloorMod": operator.mod, "Equal": operator.eq, "NotEqual": operator.ne},
    **{"Less": operator.lt, "LessEqual": operator.le, "Greater": operator.gt, "GreaterEqual": operator.ge},
    **{"LogicalAnd": operator.and_, "LogicalOr": operator.or_, "LogicalNot": operator.not_},
    "SelectV2": lambda condition, one, other: one if condition else other,
}
_REDUCTIONS: Mapping[str, Callable[[Any], Any]] = {"Max": max, "Min": min, "Sum": sum, "Prod": math.prod}


def _strided_slice(attrs: Mapping[str, Any], x: _Array, begin: _Array, end: _Array, strides: _Array) -> Any:
    if x.ndim != 1 or len(begin) != 1 or attrs["ellipsis_mask"] or attrs["new_axis_mask"]:
        return None
    if attrs["shrink_axis_mask"]:
        return x[int(begin[0])]
    return x[None if attrs["begin_mask"] else int(begin[0]) : None if attrs["end_mask"] else int(end[0]) : strides[0]]


def _range(attrs: Mapping[str, Any], *bounds: _Array) -> Any:
    numbers = range(*map(int, bounds))
    return tuple(numbers) if len(numbers) <= MAX_ELEMENTS else None


def _fill(attrs: Mapping[str, Any], dims: _Array, value: _Array) -> Any:
    return np.full(tuple(dims), value.item(), object) if math.prod(dims) <= MAX_ELEMENTS else None


_STRUCTURAL: Mapping[str, Any] = {
    "Pack": lambda attrs, *values: np.stack(values, attrs["axis"]),
    "ConcatV2": lambda attrs, *values: np.concatenate(values[:-1], int(values[-1])),
    "Reshape": lambda attrs, x, shape: x.reshape(tuple(shape)),
    "ExpandDims": lambda attrs, x, axis: np.expand_dims(x, axis.item()),
    "Squeeze": lambda attrs, x: x.squeeze(attrs["squeeze_dims"] or None),
    "GatherV2": lambda attrs, x, at, axis: None if attrs["batch_dims"] else np.take(x, at.astype(int), int(axis)),
    "InvertPermutation": lambda attrs, x: np.argsort(x.astype(int)),
    "StridedSlice": _strided_slice,
    "Range": _range,
    "Fill": _fill,
}
FOLDED = frozenset({*_ELEMENTWISE, *_REDUCTIONS, *_STRUCTURAL, *SHAPE_READERS, "Cast", "Unpack"})


def of_shape(op_type: str, shape: Shape) -> Any:
    """What one of `SHAPE_READERS` gives."""
    if shape is None or op_type.startswith("Shape"):
        return shape
    return len(shape) if op_type == "Rank" else math.prod(filter(None, shape)) if all(shape) else None


def fold(op_type: str, attrs: Mapping[str, Any], inputs: Iterable[Operand], port: int = 0) -> Any:
    """As much as can be known of one output of an op in `FOLDED`. Inputs are read only as far as is of use."""
    if op_type in SHAPE_READERS:
        return of_shape(op_type, list(inputs)[port].shape)
    arrays = []
    for operand in inputs:
        if operand.dtype not in DTYPES or (array := _as_array(operand)) is None:
            return None
        arrays.append(array)
    try:
        return as_value(_evaluate(op_type, attrs, arrays, port))
    except (TypeError, ValueError, IndexError, ZeroDivisionError):  # an unknown index, or an error for TensorFlow
        return None


def _evaluate(op_type: str, attrs: Mapping[str, Any], arrays: list[_Array], port: int) -> Any:
    if op_type in _STRUCTURAL:
        return _STRUCTURAL[op_type](attrs, *arrays)
    if op_type == "Unpack":
        return np.take(arrays[0], port, attrs["axis"])
    if op_type in _REDUCTIONS:
        x, axes = arrays
        whole = x.ndim == axes.size <= 1 and not attrs["keep_dims"] and is_known(as_value(x))
        return _REDUCTIONS[op_type](x.ravel()) if whole else None
    function = _ELEMENTWISE.get(op_type) or (bool if attrs["DstT"] == "bool" else int)
    return np.frompyfunc(lambda *xs: None if None in xs else function(*xs), len(arrays), 1)(*arrays)


def _as_array(operand: Operand) -> _Array | None:
    if operand.value is not None:
        return np.array(operand.value, object)
    if operand.shape is None or None in operand.shape:
        return None
    shape = tuple(size or 0 for size in operand.shape)
    return np.full(shape, None, object) if math.prod(shape) <= MAX_ELEMENTS else None


def as_value(array: Any) -> Any:
    """An array as nested tuples of Python numbers."""
    value = array.tolist() if isinstance(array, np.ndarray | np.generic) else array
    return tuple(map(as_value, value)) if isinstance(value, list) else value

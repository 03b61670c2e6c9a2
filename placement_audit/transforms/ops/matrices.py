"""Bands and diagonals of matrices, and lengths and cross products of vectors.

Elements are selected, because a product with a mask would spread NaN.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from placement_audit.compat.lazy import Tensor, np, tf
from placement_audit.transforms.cases import Case, Draw
from placement_audit.transforms.op import Op, Refusal
from placement_audit.transforms.ops.building_blocks import (
    Size,
    as_float,
    elements_of,
    in_float32,
    larger,
    pad_axis,
    positions,
    sizes,
    smaller,
    where,
)
from placement_audit.transforms.registry import op_rewrite


def _diagonal_number(op: Op) -> int:
    numbers = set(tf.nest.flatten(op.constant("k"))) if "k" in op.inputs else {0}
    if len(numbers) > 1:
        raise Refusal("it handles several diagonals at once")
    return int(numbers.pop())


def _on_diagonal(values: Tensor, k: int, rows: Size, columns: Size, elsewhere: Tensor | float) -> Tensor:
    # The diagonal starts in the first row if it is above the main one, and else in the first column.
    axis, length = values.shape.rank - 1, rows if k >= 0 else columns
    values = tf.expand_dims(pad_axis(values, axis, 0, length - sizes(values)[-1]), -1 if k >= 0 else -2)
    return where(tf.equal(positions(columns), positions(rows)[:, None] + k), values, elsewhere)


def _band_case(draw: Draw) -> Case:
    shape = (*draw.shape(1, 2), draw.integer(2, 5), draw.integer(2, 5))
    limits = {name: draw.integers((), -1, 2, "int64") for name in ("num_lower", "num_upper")}
    return Case({"input": draw.floats(shape), **limits}, fed=draw.choice((), ("num_lower",)))


@op_rewrite("MatrixBandPart", title="select the band with a mask", cases=_band_case)
def band_part(op: Op, x: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    shape = tf.shape(x) if x.shape.rank is None else sizes(x)
    row, column, sides = positions(shape[-2])[:, None], positions(shape[-1]), []
    for name, given, near, far in (("num_lower", lower, column, row), ("num_upper", upper, row, column)):
        reach = op.value(name)
        if reach is None:
            sides.append(far <= near + where(as_float(given) < 0, math.inf, as_float(given)))
        elif reach >= 0:
            sides.append(far <= near + reach)
    return where(functools.reduce(tf.logical_and, sides), x, 0.0) if sides else x


def _diagonal_case(draw: Draw) -> Case:
    batch, rows, columns = draw.shape(1, 2), draw.integer(3, 5), draw.integer(3, 5)
    k = draw.integer(-2, 2) if draw.op.endswith(("V2", "V3")) else 0
    matrix = draw.floats([*batch, rows, columns])
    diagonal = draw.floats([*batch, min(rows + min(k, 0), columns - max(k, 0))])
    inputs = {"input": matrix, "diagonal": diagonal, "k": np.int32(k), "padding_value": draw.floats((), plain=True)}
    rows, columns = draw.choice((rows, columns), (-1, -1), (rows, -1), (-1, columns))
    return Case({**inputs, "num_rows": np.int32(rows), "num_cols": np.int32(columns)})


def _on_one_diagonal(op_type: str, title: str) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    return op_rewrite(op_type, f"{op_type}V2", f"{op_type}V3", title=title, bound="one diagonal", cases=_diagonal_case)


@_on_one_diagonal("MatrixDiag", "place the diagonal with a mask")
def matrix_from_diagonal(op: Op, values: Tensor, *options: Tensor) -> Tensor:
    k, length = _diagonal_number(op), sizes(values)[-1]
    if not options:
        return _on_diagonal(values, 0, length, length, 0.0)
    (rows,), (columns,) = elements_of(op, "num_rows", options[1], 1), elements_of(op, "num_cols", options[2], 1)
    # -1 asks for the least that fits, or for a square if both are -1.
    square = (length + abs(k)) * -smaller(larger(rows, columns), 0)
    rows, columns = (
        larger(larger(rows, length - min(k, 0)), square),
        larger(larger(columns, length + max(k, 0)), square),
    )
    return _on_diagonal(values, k, rows, columns, options[3])


@_on_one_diagonal("MatrixSetDiag", "set the diagonal with a mask")
def set_diagonal(op: Op, x: Tensor, values: Tensor, *_: Tensor) -> Tensor:
    *_batch, rows, columns = sizes(x)
    return _on_diagonal(tf.ensure_shape(values, [None] * (x.shape.rank - 1)), _diagonal_number(op), rows, columns, x)


@_on_one_diagonal("MatrixDiagPart", "take the diagonal with a strided slice")
def diagonal_part(op: Op, x: Tensor, *_: Tensor) -> Tensor:
    k = _diagonal_number(op)
    *batch, rows, columns = sizes(x)
    start, length = k if k >= 0 else -k * columns, smaller(rows + min(k, 0), columns - max(k, 0))
    return tf.reshape(x, [*batch, rows * columns])[..., start : start + length * (columns + 1) : columns + 1]


def _tensor_case(draw: Draw) -> Case:
    shape = draw.shape(1, 2)
    return Case({"diagonal": draw.floats(shape), "input": draw.floats(shape * 2)})


@op_rewrite("Diag", title="place the diagonal with a mask", cases=_tensor_case)
def tensor_from_diagonal(op: Op, values: Tensor) -> Tensor:
    shape = sizes(values)
    count = math.prod(shape)
    return tf.reshape(_on_diagonal(tf.reshape(values, [count]), 0, count, count, 0.0), shape * 2)


@op_rewrite("DiagPart", title="take the diagonal with a strided slice", cases=_tensor_case)
def tensor_diagonal_part(op: Op, x: Tensor) -> Tensor:
    shape = sizes(x)[: len(sizes(x)) // 2]
    return tf.reshape(tf.reshape(x, [-1])[:: math.prod(shape) + 1], shape)


def _norm_case(draw: Draw) -> Case:
    shape = draw.shape(2)
    axes = draw.rng.permutation(len(shape))[: draw.integer(1, 2)].astype("int32")
    return Case({"input": draw.floats(shape), "axis": axes}, {"keep_dims": draw.flag()})


@op_rewrite("EuclideanNorm", title="take the root of a sum of squares", cases=_norm_case, family="vectors")
def euclidean_norm(op: Op, x: Tensor, axes: Tensor) -> Tensor:
    return tf.sqrt(tf.reduce_sum(tf.square(x), axes, op.attrs["keep_dims"]))


def _cross_case(draw: Draw) -> Case:
    shape = (*draw.shape(1, 2), 3)
    return Case({"a": draw.floats(shape), "b": draw.floats(shape)})


@op_rewrite("Cross", title="multiply the components out", cases=_cross_case, family="vectors", uses_shapes=False)
@in_float32
def cross_product(op: Op, a: Tensor, b: Tensor) -> Tensor:
    (ax, ay, az), (bx, by, bz) = tf.split(a, 3, -1), tf.split(b, 3, -1)
    return tf.concat([ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx], -1)

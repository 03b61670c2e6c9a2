"""Linear algebra: bands and diagonals of matrices, lengths and cross products of vectors, and Einsum.

A band's or a diagonal's elements are selected, because a product with a mask would spread NaN.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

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
    require_floats,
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


# Einsum, as transposes, reshapes and one matrix product.

_TESTED_EQUATIONS = (
    "abc,cde->abde",
    "aecd,abcd->acbe",
    "acbe,aecd->abcd",
    "abcd,cde->abe",
    "abde,abc->cde",
    "...c,cd->...d",
    "a...b,a...bc->c...a",
    "a,b->ab",
    "ab,ab->",
    "abc,cd->d",
    "abc->ca",
    "abb->ab",
    "abcb,cd->da",
    "ab->abb",
)


class _Term(NamedTuple):
    """A tensor with a label for each axis."""

    tensor: Tensor
    labels: list[str]

    def sizes_of(self, labels: list[str]) -> list[Size]:
        dimensions = sizes(self.tensor)
        return [dimensions[self.labels.index(label)] for label in labels]

    def arranged(self, order: list[str]) -> Tensor:
        axes = [self.labels.index(label) for label in order]
        return self.tensor if order == self.labels else tf.transpose(self.tensor, axes)

    def summed_to(self, needed: list[str]) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        return _Term(tf.reduce_sum(self.tensor, axes), [x for x in self.labels if x in needed]) if axes else self

    def without_repeats(self) -> _Term:
        """Take the diagonal of each pair of axes with one label."""
        for last, label in enumerate(self.labels):
            if (first := self.labels.index(label)) < last:
                others = [axis for axis in range(len(self.labels)) if axis not in (first, last)]
                diagonal = tf.linalg.diag_part(tf.transpose(self.tensor, [*others, first, last]))
                return _Term(diagonal, [*(self.labels[axis] for axis in others), label]).without_repeats()
        return self

    def as_result(self, output: list[str]) -> Tensor:
        """Order the axes. A label that the output repeats becomes a diagonal, as in the gradient of a trace."""
        for last, label in enumerate(output):
            if output.index(label) < last:
                order, copy = [*(other for other in self.labels if other != label), label], f"{label}'{last}"
                inflated = _Term(tf.linalg.diag(self.arranged(order)), [*order, copy])
                return inflated.as_result([*output[:last], copy, *output[last + 1 :]])
        return self.arranged(output)

    def matrices(self, batch: list[str], rows: list[str], columns: list[str]) -> Tensor:
        """The batch axes stay apart, so that the matrix product broadcasts them as Einsum does."""
        shape = [*self.sizes_of(batch), math.prod(self.sizes_of(rows)), math.prod(self.sizes_of(columns))]
        return tf.reshape(self.arranged(batch + rows + columns), shape)


def _spell_out(equation: str, ranks: list[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand and of the result, with a label for each axis that "..." stands for."""
    left, _, right = equation.replace("...", ".").partition("->")
    terms = left.split(",")
    spans = [rank - len(term) + 1 if "." in term else 0 for term, rank in zip(terms, ranks, strict=True)]
    if max(spans) and "." not in right:
        raise Refusal("its equation drops the axes of an ellipsis, which TensorFlow rejects")

    def labels(term: str, span: int) -> list[str]:
        before, dots, after = term.partition(".")
        return [*before, *(str(axis) for axis in range(-span, 0) if dots), *after]

    return [labels(term, span) for term, span in zip(terms, spans, strict=True)], labels(right, max(spans))


def _contract(x: _Term, y: _Term, output: list[str]) -> _Term:
    x, y = x.summed_to(y.labels + output), y.summed_to(x.labels + output)
    batch = [label for label in x.labels if label in y.labels and label in output]
    summed = [label for label in x.labels if label not in output]
    rows = [label for label in x.labels if label not in y.labels]
    columns = [label for label in y.labels if label not in x.labels]
    result = tf.matmul(x.matrices(batch, rows, summed), y.matrices(batch, summed, columns))
    shape = [*sizes(result)[:-2], *x.sizes_of(rows), *y.sizes_of(columns)]
    return _Term(tf.reshape(result, shape), batch + rows + columns)


def _einsum_case(draw: Draw) -> Case:
    equation = draw.choice(*_TESTED_EQUATIONS)
    size = {"a": draw.batch(), **{label: draw.integer(1, 4) for label in "bcde"}}
    operands = []
    for term in equation.replace("...", ".").partition("->")[0].split(","):
        broadcast = [draw.choice(1, 3), draw.choice(1, 2)][draw.integer(0, 2) :]
        operands.append(draw.summands([n for label in term for n in (broadcast if label == "." else [size[label]])]))
    return Case({"inputs": operands}, {"equation": equation})


@op_rewrite(
    "Einsum",
    title="compute Einsum as a matrix product",
    cases=_einsum_case,
    family="einsum",
    check=require_floats,
)
def einsum(op: Op, operands: list[Tensor]) -> Tensor:
    given = op.attrs["equation"].partition("->")[0].split(",")
    operands = [
        x if "." in term else tf.ensure_shape(x, [None] * len(term)) for x, term in zip(operands, given, strict=True)
    ]
    labels, output = _spell_out(op.attrs["equation"], [len(sizes(operand)) for operand in operands])
    terms = [_Term(*pair).without_repeats() for pair in zip(operands, labels, strict=True)]
    result = terms[0].summed_to(output) if len(terms) == 1 else _contract(terms[0], terms[1], output)
    return result.as_result(output)

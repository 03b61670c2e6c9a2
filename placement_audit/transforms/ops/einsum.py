"""Einsum as transposes, reshapes and one matrix product."""

from __future__ import annotations

import math
from typing import NamedTuple

from placement_audit.compat.lazy import Tensor, tf
from placement_audit.transforms.cases import Case, Draw
from placement_audit.transforms.op import Op, Refusal
from placement_audit.transforms.ops.building_blocks import Size, require_floats, sizes
from placement_audit.transforms.registry import op_rewrite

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


def _case(draw: Draw) -> Case:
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
    cases=_case,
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

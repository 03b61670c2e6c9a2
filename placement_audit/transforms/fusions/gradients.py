"""Find a gradient by what it computes, since the ops that TensorFlow spells it with vary with shapes and releases.

Each tensor is given one arbitrary number. Summing, tiling and reshaping keep it, and other ops compute with it. The
term whose number is that of the derivative's formula is the gradient.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from placement_audit.graph.op_facts import RESHAPES, SHAPE_READERS
from placement_audit.support.iterables import reachable
from placement_audit.transforms.fusions.dataflow import Term, require
from placement_audit.transforms.fusions.sizes import aligned, axes_of

SEED = 0.6180339887  # stands for the gradient that flows in
MEAN_WEIGHT = 0.37  # stands for 1 over the number of elements in a mean
_KEEPING = RESHAPES | {"Sum", "Tile", "BroadcastTo", "Identity", "StopGradient"}
_ARITHMETIC: Mapping[str, Callable[[Sequence[float]], float]] = {
    "AddN": sum,
    "AddV2": sum,
    "Mul": math.prod,
    "Neg": lambda x: -x[0],
    "RsqrtGrad": lambda x: -0.5 * x[0] ** 3 * x[1],
    "Square": lambda x: x[0] ** 2,
    "Sub": lambda x: x[0] - x[1],
    "ZerosLike": lambda x: 0.0,
}
_MAX_DEPTH = 40


@dataclass
class Backward:
    """One pass of gradients through the ops from x to y."""

    anchor: Term  # its first op
    dy: Term
    dx: Term | None = None  # None where it is not needed
    others: Sequence[Term] = ()  # what x gets from its other readers, if `dx` is the sum with those
    parameters: dict[Term, Term] = field(default_factory=dict)  # the gradient of each


class _Evaluation:
    def __init__(self, values: Mapping[Term, float]) -> None:
        self.values: dict[Term, float | None] = dict(values)

    def __call__(self, term: Term, depth: int = _MAX_DEPTH) -> float | None:
        if term not in self.values and depth:
            self.values[term] = self._computed(term, depth - 1)
        return self.values.get(term)

    def _computed(self, term: Term, depth: int) -> float | None:
        if term.op in _KEEPING:
            return self(term.inputs[0], depth)
        if term.op == "SelectV2" and self.values.get(term.inputs[0]) == 1:  # a test that the caller knows to hold
            return self(term.inputs[1], depth)
        if term.op == "RealDiv" and term.inputs[0].op in ("Tile", "BroadcastTo"):
            spread = self(term.inputs[0], depth)
            return None if spread is None else spread * MEAN_WEIGHT
        if term.op not in _ARITHMETIC:
            return term.number
        operands = [value for each in term.inputs if (value := self(each, depth)) is not None]
        return _ARITHMETIC[term.op](operands) if len(operands) == len(term.inputs) else None


def _is_close(value: float | None, wanted: float) -> bool:
    return value is not None and math.isclose(value, wanted, rel_tol=1e-9)


def backward_passes(
    y: Term,
    factors: tuple[Term, Term],
    values: Mapping[Term, float],
    dx: float,
    parameters: Mapping[Term, float],
    hidden: Term,
) -> list[Backward]:
    """The gradients through the ops that give y. Raises `NotFusable` if anything but they and y needs `hidden`.

    Args:
        y: The result.
        factors: Of the last product on the way to y.
        values: The number that stands for each tensor that goes in.
        dx: The number of the gradient of the input, given SEED for that of y.
        parameters: The same for other inputs, which are broadcast.
        hidden: An intermediate result that fusing would do away with.
    """
    passes, explained, ends = [], set(), {y}
    for dy, anchor in dict(_incoming(y, factors)).items():
        evaluate = _Evaluation({**values, dy: SEED})
        backward = _followed(Backward(anchor, dy), evaluate, dx, parameters)
        if backward.dx or any(parameters[each] != SEED for each in backward.parameters):
            passes.append(backward)
            ends |= {*backward.parameters.values(), *filter(None, [backward.dx])}
            explained |= {term for term, value in evaluate.values.items() if value is not None}
    forward = _Evaluation(values)
    for term in reachable([hidden], lambda x: (r for r in x.readers if r not in ends and r.op not in SHAPE_READERS)):
        require((term in explained or forward(term) is not None) and term.device == y.device)
    return passes


def _incoming(y: Term, factors: tuple[Term, Term]) -> Iterator[tuple[Term, Term]]:
    """What may be a gradient of y, and a product that takes it."""
    for factor in factors:
        for reader in factor.readers:
            if reader.op == "Mul" and "gradient" in reader.name and "gradient" not in y.name:
                dy = reader.inputs[reader.inputs[0] is factor]
                if _may_be_as_large(dy, y):
                    yield dy, reader


def _may_be_as_large(dy: Term, y: Term) -> bool:
    if dy.shape is None or y.shape is None or len(dy.shape) != len(y.shape):
        return False
    return all(a == b or (None in (a, b) and a != 1) for a, b in zip(dy.shape, y.shape, strict=True))


def _followed(backward: Backward, evaluate: _Evaluation, dx: float, parameters: Mapping[Term, float]) -> Backward:
    pending, reached = [backward.dy], {backward.dy}
    while pending:
        for term in pending.pop().readers:
            if term in reached or term.op in SHAPE_READERS:
                continue
            value, summands = evaluate(term), term.inputs if term.op == "AddN" else [term]
            # A residual connection adds dy itself.
            own = [each for each in summands if evaluate(each) not in (None, SEED, -SEED) and each.op != "Const"]
            is_whole = len(own) > 1 or (term.op == "Mul" and backward.dy in term.inputs)
            if is_whole and _is_close(sum(evaluate(each) or 0.0 for each in own), dx):
                backward.dx, backward.others = term, [each for each in summands if each not in own]
                continue
            reached.add(term)
            for parameter, wanted in parameters.items():
                if _is_close(value, wanted) and _sums_for(term, parameter, backward.dy, wanted != SEED):
                    backward.parameters.setdefault(parameter, term)
            pending += [term] if value is not None else []
    return backward


def _sums_for(term: Term, parameter: Term, dy: Term, is_ours: bool) -> bool:
    """Whether the term has been summed down to the parameter's shape. Unless `is_ours`, other ops may sum dy too."""
    if term.shape != parameter.shape or term.shape is None or dy.shape is None:
        return False
    if is_ours:
        return True
    total, shape = term.past(*RESHAPES), aligned(term.shape, len(dy.shape))
    axes = axes_of(total, len(shape)) if total.op == "Sum" and total.inputs[0] is dy else None
    return axes is not None and all(
        (axis in axes) == (size == 1) for axis, size in enumerate(shape) if dy.shape[axis] != 1
    )

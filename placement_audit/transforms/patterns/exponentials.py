"""Functions that come from Exp, Log or Erf. Grappler makes two of them itself, out of `exp(x) - 1` and `log(1 + x)`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from placement_audit.compat.lazy import Tensor, tf
from placement_audit.compat.types import Proto
from placement_audit.transforms.cases import Draw, same_shape
from placement_audit.transforms.engine import flow
from placement_audit.transforms.fusions.dataflow import Dataflow
from placement_audit.transforms.fusions.matching import Pattern, call
from placement_audit.transforms.op import Op
from placement_audit.transforms.ops.building_blocks import in_float32, log1p, widen
from placement_audit.transforms.registry import FLOATS, function_rewrite, op_rewrite

if TYPE_CHECKING:
    from placement_audit.transforms.engine.body import Body

_ROOT_HALF = math.sqrt(0.5)


@op_rewrite("Expm1", title="compute Expm1 from Tanh and Exp", uses_shapes=False)
def exponential_less_one(op: Op, x: Tensor) -> Tensor:
    return _expm1(x)


def _expm1(x: Tensor) -> Tensor:
    wide = widen(x)
    return tf.cast(tf.tanh(wide * 0.5) * (tf.exp(wide) + 1), x.dtype)


@op_rewrite(
    "Log1p",
    title="compute Log1p from two fractions near 0, where the plugin's log(1 + x) has no precision",
    cases=lambda draw: same_shape(draw, -0.9, draw.choice(0.1, 3)),
    defects=("log1p-precision",),
    uses_shapes=False,
)
@in_float32
def logarithm_of_one_more(op: Op, x: Tensor) -> Tensor:
    return log1p(x)


@op_rewrite(
    "Cosh", "Sinh", title="compute {op} from Exp", cases=lambda draw: same_shape(draw, -40, 40), uses_shapes=False
)
@in_float32
def hyperbolic(op: Op, x: Tensor) -> Tensor:
    root = tf.exp(tf.abs(x) * 0.5)  # exp(x) itself overflows before cosh(x) does
    cosh = (root * 0.5) * root + 0.5 / tf.square(root)
    return cosh if op.type == "Cosh" else tf.tanh(x) * cosh


def _gelu_example(draw: Draw) -> tuple[Any, ...]:
    return lambda x: 0.5 * x * tf.math.erfc(-x * _ROOT_HALF), [draw.floats(draw.shape(), -6, 6)]


def _about(number: float) -> Pattern:
    """A constant, which may have been rounded to 16 bits."""
    return Pattern(test=lambda term, _: math.isclose(term.past("Cast").number or 0, number, rel_tol=1e-2))


_GELU = _about(0.5) * Pattern("x") * call("Erfc", -Pattern("x") * _about(_ROOT_HALF)).named("erfc")


def _one_less_erf(x: Tensor) -> Tensor:
    return tf.cast(1 - tf.math.erf(widen(x)), x.dtype)


@function_rewrite(
    "gelu",
    triggers=("Erfc",),
    ops=("Erfc",),
    title="compute the exact GELU from Erf, as TensorFlow did up to 2.18",
    example=_gelu_example,
    dtypes=FLOATS,
)
def gelu_from_erf(body: Body) -> None:
    """`1 - erf` is off by up to 6e-8. That is rounding in a GELU, but a tail probability would lose all its digits."""
    in_gelus = {found["erfc"].name for found in map(_GELU.match, Dataflow(body).of_type("Mul")) if found}
    for node in body.of_type("Erfc"):
        if body.has_kernel(node) or body.is_pinned(node):
            continue
        if node.name in in_gelus and body.dtype(node.input[0]) in FLOATS:
            body.replace(node, _one_less_erf, body.inputs(node))
            body.applied(node)
        else:
            body.refused(node, "the GPU can compute it only as a part of a GELU, in 32 bits or fewer")


def _written_out(draw: Draw) -> tuple[Any, ...]:
    def function(x: Tensor, y: Tensor) -> list[Tensor]:
        return [(tf.exp(x) - 1) * 2, (tf.exp(y) - tf.ones_like(y)) * 2, tf.math.log(1 + tf.square(x)) * 2]

    return function, [draw.floats(draw.shape()), draw.floats(draw.shape())]


@function_rewrite(
    "grappler-exponentials",
    triggers=("Sub", "Log"),
    stage="after",
    fixes="crash",
    causes=("grappler-rewrite:Expm1", "grappler-rewrite:Log1p"),
    title="write exp(x) - 1, and log(1 + x) in 16 bits, so that Grappler makes no op of them that the GPU lacks",
    example=_written_out,
    dtypes=("float32", "float16"),
)
def avoid_new_ops(body: Body) -> None:
    """Grappler brings in Expm1 and Log1p after placement, so they cannot fall back to the CPU."""

    def would_crash(node: Proto, new_op: str) -> bool:
        attrs = {"T": body.dtype(node.input[0])}
        has = [body.target.kernels.find(op, "GPU", attrs) is not None for op in (node.op, new_op)]
        is_ours = body.selected or any(x.partition(":")[0] in body.sources for x in node.input)
        return has == [True, False] and "float" in attrs["T"] and is_ours and not body.is_pinned(node)

    for node in body.of_type("Sub"):
        power, one = body.inputs(node)
        if flow.filled_with(body, one) == 1 and would_crash(node, "Expm1") and flow.may_come_from(body, power, ["Exp"]):
            source = body.producer(body.origin(power))
            if source is not None and source.op == "Exp":
                body.replace(node, _broadcast_expm1, [source.input[0], one])
            else:
                body.replace(node, _add_negated, [power, one])
            body.applied(node)
    for node in body.of_type("Log"):
        if would_crash(node, "Log1p") and _adds_one(body, node.input[0]):
            body.replace(node, _wide_log, body.inputs(node))
            body.applied(node)


def _adds_one(body: Body, reference: str, depth: int = 3) -> bool:
    """Whether 1 is a term of the sum that gives this tensor."""
    sums = [node for node in map(body.producer, flow.sources(body, reference)) if node and node.op in ("Add", "AddV2")]
    terms = [term for node in sums for term in body.inputs(node)] if depth else []
    return any(flow.filled_with(body, term) == 1 or _adds_one(body, term, depth - 1) for term in terms)


def _broadcast_expm1(x: Tensor, ones: Tensor) -> Tensor:
    return _expm1(x) if ones.shape.rank == 0 else _expm1(x) * ones


def _add_negated(x: Tensor, ones: Tensor) -> Tensor:
    return x + ones * -1


def _wide_log(x: Tensor) -> Tensor:
    return tf.cast(tf.math.log(widen(x)), x.dtype)

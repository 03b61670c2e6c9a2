"""Activations and their gradients, elementwise tests, rounding, guarded products and the gradients of roots."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

from placement_audit.compat.lazy import Tensor, np, tf
from placement_audit.transforms.cases import Case, Draw, same_shape
from placement_audit.transforms.op import Op, Refusal
from placement_audit.transforms.ops.building_blocks import fraction, in_float32, log1p, where
from placement_audit.transforms.registry import op_rewrite

SELU_SCALE = 1.0507009873554805
_SELU_LIMIT = 1.7580993408473769  # scale times alpha
# log(1 + t) / t is the sum of weight / (t + shift), within 3e-8 for t from 0 to 1. Fitted by least squares.
_LOG1P_FRACTIONS = ((2.55015291, 11.7563396), (1.02926542, 2.34858465), (0.403159855, 1.16914355))
_GRADIENT = "write out the derivative in {op}"


def _register(title: str, formulas: Mapping[str, Callable[..., Tensor]], **options: Any) -> None:
    for op_types, formula in formulas.items():
        op_rewrite(*op_types.split(), title=title, uses_shapes=False, **options)(formula)


def _exp_less_one(x: Tensor) -> Tensor:
    """As the CPU's kernels compute it. Of a subtraction, Grappler would make an Expm1."""
    return tf.exp(x) + -1.0


@in_float32
def _softplus(op: Op, x: Tensor) -> Tensor:
    """The plugin's Log1p would give 0 below -17, where a scale or a rate must stay positive."""
    t = tf.exp(tf.minimum(-x, x))  # with Abs, the slope at 0 would be lost
    return tf.maximum(x, 0.0) + t * tf.add_n([weight / (t + shift) for weight, shift in _LOG1P_FRACTIONS])


_activation = functools.partial(_register, family="activations", cases=functools.partial(same_shape, low=-12, high=12))
_activation(
    "compute {op} from Exp",
    {
        "Elu": lambda op, x: where(x < 0, _exp_less_one(x), x),
        "Selu": lambda op, x: where(x < 0, _exp_less_one(x) * _SELU_LIMIT, x * SELU_SCALE),
    },
)
_activation("compute Softplus from Exp and three fractions", {"Softplus": _softplus})
_activation("compute Softsign from Abs", {"Softsign": in_float32(lambda op, x: x / (tf.abs(x) + 1))})
_activation(
    _GRADIENT,
    {
        "EluGrad": lambda op, gradient, y: where(y < 0, gradient * (y + 1), gradient),
        "SeluGrad": lambda op, gradient, y: gradient * where(y < 0, y + _SELU_LIMIT, SELU_SCALE),
        "SoftplusGrad": in_float32(lambda op, gradient, x: gradient / (tf.exp(-x) + 1)),
        "SoftsignGrad": in_float32(lambda op, gradient, x: gradient / tf.square(tf.abs(x) + 1)),
    },
)


def _comparison_case(draw: Draw) -> Case:
    limits = {"clip_value_min": draw.floats((), -2, 0, plain=True), "clip_value_max": draw.floats((), 0, 2, plain=True)}
    return Case({**same_shape(draw).inputs, **limits}, {"tolerance": 1.5})


def _clip(op: Op, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    x = where(high < x, high, x)
    return where(x < low, low, x)


_register(
    "compute {op} from comparisons",
    {
        "IsFinite": lambda op, x: tf.abs(x) < math.inf,
        "IsInf": lambda op, x: tf.equal(tf.abs(x), math.inf),
        "IsNan": lambda op, x: tf.not_equal(x, x),
        "ApproximateEqual": lambda op, x, y: tf.abs(x - y) <= op.attrs["tolerance"],
        "ClipByValue": _clip,
    },
    cases=_comparison_case,
)


def _halves(draw: Draw) -> Case:
    x = draw.floats(draw.shape(), -9, 9)
    return Case({"x": np.where(draw.rng.random(x.shape) < 0.5, np.floor(x) + x.dtype.type(0.5), x).astype(x.dtype)})


@in_float32
def _round_half_to_even(op: Op, x: Tensor) -> Tensor:
    whole = tf.floor(x)
    rest, odd = x - whole, fraction(whole * 0.5) > 0
    return where((rest > 0.5) | (tf.equal(rest, 0.5) & odd), whole + 1, whole)


_register(
    "compute {op} from Floor", {"Ceil": lambda op, x: -tf.floor(-x), "Round Rint": _round_half_to_even}, cases=_halves
)


def _divisor_case(draw: Draw) -> Case:
    divisor = draw.choice(0.25, 2.0, -256.0) if draw.op == "FloorDiv" else 1.0
    return Case({"x": draw.floats(draw.shape(), -600, 600)}, {"y": divisor})  # as an attr, y is not fed


@op_rewrite("FloorDiv", title="compute FloorDiv by a power of two from Floor", cases=_divisor_case)
def floor_divide(op: Op, x: Tensor, y: Tensor) -> Tensor:
    divisor = op.value("y")
    if not isinstance(divisor, float) or abs(math.frexp(divisor)[0]) != 0.5 or not 2**-14 <= abs(divisor) <= 2**14:
        raise Refusal("the GPU's quotient is exact only where the divisor is a constant power of two, of moderate size")
    return tf.floor(x * (1 / divisor))


@op_rewrite("FloorMod", title="compute FloorMod by 1 from Floor", cases=_divisor_case)
def floor_modulo(op: Op, x: Tensor, y: Tensor) -> Tensor:
    if op.value("y") != 1:
        raise Refusal("the GPU's remainder is exact only where the divisor is the constant 1")
    return fraction(x)


def _broadcast_case(draw: Draw) -> Case:
    shape = draw.shape()
    return Case({"x": draw.floats(shape), "y": draw.floats(shape[draw.integer(0, len(shape)) :])})


def _zero_with(factor: Tensor, product: Tensor) -> Tensor:
    """Zero where the factor is, even if the other is infinite, as in TensorFlow's kernels."""
    return where(tf.equal(factor, 0), 0.0, product)


_register("compute Inv as Reciprocal", {"Inv": lambda op, x: tf.math.reciprocal(x)})
_register(
    "compute {op} with a Select for zero",
    {
        "MulNoNan": lambda op, x, y: _zero_with(y, x * y),
        "Xdivy": lambda op, x, y: _zero_with(x, x / y),
        "Xlogy": in_float32(lambda op, x, y: _zero_with(x, x * tf.math.log(y))),
        "Xlog1py": in_float32(lambda op, x, y: _zero_with(x, x * log1p(y))),
    },
    cases=_broadcast_case,
)
_register(
    _GRADIENT,
    {
        "SqrtGrad": in_float32(lambda op, y, gradient: _zero_with(gradient, gradient * 0.5 / y)),
        "ReciprocalGrad InvGrad": in_float32(lambda op, y, gradient: _zero_with(gradient, -tf.square(y) * gradient)),
    },
)

"""The fused updates of Keras's legacy optimizers, and of `tf.compat.v1.train`, from reads, arithmetic and writes.

Each rule maps the values of the variables to their new values. A dense op applies it to whole variables, and a sparse
one to the rows that its indices name. The rules follow TensorFlow's CPU kernels.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from placement_audit.compat.lazy import Tensor, np, tf
from placement_audit.transforms.cases import Case, Draw
from placement_audit.transforms.op import Op
from placement_audit.transforms.ops.building_blocks import arguments_of, crash_rewrite, run, within
from placement_audit.transforms.registry import op_rewrite

_Values = SimpleNamespace  # an op's inputs and attrs by name, with each variable's value in place of its handle


def _gradient_descent(v: _Values) -> list[Tensor]:
    return [v.var - v.delta * v.alpha]


def _momentum(v: _Values) -> list[Tensor]:
    accum = v.accum * v.momentum + v.grad
    return [v.var - (v.grad * v.lr + accum * v.momentum * v.lr if v.use_nesterov else accum * v.lr), accum]


def _keras_momentum(v: _Values) -> list[Tensor]:
    accum = v.accum * v.momentum - v.grad * v.lr
    return [v.var + (accum * v.momentum - v.grad * v.lr if v.use_nesterov else accum), accum]


def _adagrad(v: _Values) -> list[Tensor]:
    accum = v.accum + tf.square(v.grad) if v.update_slots else v.accum
    return [v.var - v.grad * v.lr / (tf.sqrt(accum) + getattr(v, "epsilon", 0)), accum]


def _adadelta(v: _Values) -> list[Tensor]:
    accum = v.accum * v.rho + tf.square(v.grad) * (1 - v.rho)
    step = tf.sqrt(v.accum_update + v.epsilon) * tf.math.rsqrt(accum + v.epsilon) * v.grad
    return [v.var - step * v.lr, accum, v.accum_update * v.rho + tf.square(step) * (1 - v.rho)]


def _averaged(average: Tensor, value: Tensor, decay: Tensor) -> Tensor:
    return average + (value - average) * (1 - decay)


def _larger(kept: Tensor, new: Tensor) -> Tensor:
    """A new value that is NaN loses, as in the kernels."""
    return tf.where(kept < new, new, kept)


def _adam(v: _Values) -> list[Tensor]:
    rate = v.lr * tf.sqrt(1 - v.beta2_power) / (1 - v.beta1_power)
    mean, square = _averaged(v.m, v.grad, v.beta1), _averaged(v.v, tf.square(v.grad), v.beta2)
    largest = [_larger(v.vhat, square)] if hasattr(v, "vhat") else []
    direction = v.grad * (1 - v.beta1) + v.beta1 * mean if getattr(v, "use_nesterov", False) else mean
    return [v.var - direction * rate / (tf.sqrt([square, *largest][-1]) + v.epsilon), mean, square, *largest]


def _adamax(v: _Values) -> list[Tensor]:
    mean, largest = _averaged(v.m, v.grad, v.beta1), _larger(v.beta2 * v.v, tf.abs(v.grad))
    return [v.var - v.lr / (1 - v.beta1_power) * (mean / (largest + v.epsilon)), mean, largest]


def _rmsprop(v: _Values) -> list[Tensor]:
    def averaged(old: Tensor, new: Tensor) -> Tensor:
        """The sparse kernel's form keeps an infinite average, which the dense one's makes NaN."""
        return old * v.rho + new * (1 - v.rho) if hasattr(v, "indices") else _averaged(old, new, v.rho)

    square = averaged(v.ms, tf.square(v.grad))
    means = [averaged(v.mg, v.grad)] if hasattr(v, "mg") else []
    variance = square - tf.square(means[0]) if means else square
    step = v.mom * v.momentum + v.grad * v.lr * tf.math.rsqrt(variance + v.epsilon)
    return [v.var - step, *means, square, step]


def _ftrl(v: _Values) -> list[Tensor]:
    accum = v.accum + tf.square(v.grad)
    grad = v.grad + 2 * v.l2_shrinkage * v.var if hasattr(v, "l2_shrinkage") else v.grad
    # The kernel takes a square root for the default power, and the difference of the two powers shows any rounding.
    old, new = (tf.where(v.lr_power == -0.5, tf.sqrt(x), tf.pow(x, -v.lr_power)) for x in (v.accum, accum))
    if v.multiply_linear_by_lr:
        linear, l1, quadratic = v.linear + (grad * v.lr - (new - old) * v.var), v.l1 * v.lr, new + 2 * v.l2 * v.lr
    else:
        linear, l1, quadratic = v.linear + (grad - (new - old) / v.lr * v.var), v.l1, new / v.lr + 2 * v.l2
    if hasattr(v, "indices"):  # the same, except that this kernel keeps a NaN
        return [(tf.maximum(tf.minimum(linear, l1), -l1) - linear) / quadratic, accum, linear]
    shrunk = (l1 * tf.sign(linear) - linear) / quadratic
    return [tf.where(tf.abs(linear) > l1, shrunk, tf.constant(0, shrunk.dtype)), accum, linear]


def _shrunk(var: Tensor, rate: Tensor, v: _Values) -> Tensor:
    return tf.sign(var) * tf.maximum(tf.abs(var) - rate * tf.maximum(v.l1, 0), 0) / (1 + v.l2 * rate)


def _proximal_descent(v: _Values) -> list[Tensor]:
    return [_shrunk(v.var - (v.grad if hasattr(v, "grad") else v.delta) * v.alpha, v.alpha, v)]


def _proximal_adagrad(v: _Values) -> list[Tensor]:
    accum = v.accum + tf.square(v.grad)
    rate = v.lr * tf.math.rsqrt(accum)
    return [_shrunk(v.var - v.grad * rate, rate, v), accum]


_RULES = {
    "GradientDescent": _gradient_descent,
    "Momentum": _momentum,
    "KerasMomentum": _keras_momentum,
    "Adagrad": _adagrad,
    "AdagradV2": _adagrad,
    "Adadelta": _adadelta,
    "Adam": _adam,
    "AdamWithAmsgrad": _adam,
    "AdaMax": _adamax,
    "RMSProp": _rmsprop,
    "CenteredRMSProp": _rmsprop,
    "Ftrl": _ftrl,
    "FtrlV2": _ftrl,
    "ProximalGradientDescent": _proximal_descent,
    "ProximalAdagrad": _proximal_adagrad,
}
_WITHOUT_SPARSE_OP = ("GradientDescent", "Adam", "AdamWithAmsgrad", "AdaMax")
_DEFECTS = {"AdagradV2": ("adagrad-update-slots",), "Adam": ("adam-nesterov",)}  # of the dense kernels


def _update(op: Op, given: dict[str, Any], read: str, write: str) -> None:
    """A rule gives its results in the order of the op's variables."""
    variables = [name for name, (operand,) in op.inputs.items() if operand.dtype == "resource"]
    old = {name: run(read, given, resource=given[name], dtype=op.dtype) for name in variables}
    for name, new in zip(variables, _RULES[op.type.partition("Apply")[2]](_Values(**given | old)), strict=True):
        run(write, given | {"value": new, "updates": new}, resource=given[name])


def _dense(op: Op, *tensors: Tensor) -> None:
    _update(op, arguments_of(op, tensors), "ReadVariableOp", "AssignVariableOp")


def _sparse(op: Op, *tensors: Tensor) -> None:
    given = arguments_of(op, tensors)
    shape = tf.raw_ops.VariableShape(input=given["var"], out_type=tf.int64)  # a read would copy the whole table
    with tf.device("CPU"):
        checked = within(given["indices"], shape[0])

    def update_rows(ids: Tensor, grad: Tensor) -> None:
        _update(op, given | {"indices": ids, "grad": grad}, "ResourceGather", "ResourceScatterUpdate")

    if op.inputs["indices"][0].distinct:  # as Keras makes them
        update_rows(checked, given["grad"])
    else:
        _in_rounds(update_rows, checked, given["grad"])


def _in_rounds(update_rows: Callable[[Tensor, Tensor], None], ids: Tensor, grad: Tensor) -> None:
    """The op updates a row once for each time that it is named, in order. Round n takes each id's nth mention."""

    def one_round(positions: Tensor) -> Sequence[Tensor]:
        with tf.device("CPU"):
            distinct, groups = tf.unique(tf.gather(ids, positions))
            first = tf.math.unsorted_segment_min(positions, groups, tf.size(distinct))
            later = tf.gather(positions, tf.where(positions != tf.gather(first, groups))[:, 0])
        update_rows(distinct, tf.gather(grad, first))
        return [later]

    ids = tf.reshape(ids, [-1])
    invariants = [tf.TensorShape([None])]
    tf.while_loop(
        lambda left: tf.size(left) > 0, one_round, [tf.range(tf.size(ids))], invariants, parallel_iterations=1
    )


_SCALARS = "alpha lr momentum epsilon rho beta1 beta2 beta1_power beta2_power l1 l2 l2_shrinkage"


def _case(draw: Draw) -> Case:
    is_sparse, rows = "Sparse" in draw.op, draw.integer(2, 5)
    shape = (rows, draw.integer(2, 4)) if is_sparse else draw.shape()
    # Those that go under a square root are positive, and large beside the square of a mean.
    ranges = {"var": (-2, 2), "mg": (-0.5, 0.5), "m linear": (-1, 1), "accum accum_update v vhat ms mom": (1, 2)}
    inputs = {name: draw.floats(shape, *ranges[names], plain=True) for names in ranges for name in names.split()}
    inputs |= {name: draw.floats((), 0.1, 0.9, plain=True) for name in _SCALARS.split()}
    inputs["lr_power"] = np.asarray(draw.choice(-0.5, -0.3), inputs["lr"].dtype)
    inputs["indices"] = ids = draw.integers([2 * draw.batch()], 0, rows - 1, draw.choice("int32", "int64"))
    inputs["grad"] = inputs["delta"] = draw.floats((len(ids), *shape[1:]) if is_sparse else shape)
    is_even = draw.seed % 2 == 0
    attrs = {"use_nesterov": is_even, "multiply_linear_by_lr": is_even, "update_slots": not is_even}
    return Case(inputs, attrs, fed=("indices",))


for _name in _RULES:
    op_rewrite(
        f"ResourceApply{_name}",
        title="write out the optimizer's fused update",
        cases=_case,
        fixes="wrong-numbers" if _name in _DEFECTS else "crash",
        defects=_DEFECTS.get(_name, ()),
        dtypes=("float32", "float16"),
        tolerance=3,
        uses_shapes=False,
    )(_dense)

crash_rewrite(
    *(f"ResourceSparseApply{name}" for name in _RULES if name not in _WITHOUT_SPARSE_OP),
    title="gather the rows, update them and scatter them back",
    cases=_case,
)(_sparse)

"""An optimizer's update, which Keras 3 writes out op by op, as one of the plugin's `ResourceApply` kernels.

The arithmetic is recognized, not the class, so an update that differs in any way is left as it is. The parts of a
pattern are named as the kernel's inputs are.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from placement_audit.compat.lazy import Tensor, tf
from placement_audit.graph.sizes import is_static
from placement_audit.transforms.cases import Draw
from placement_audit.transforms.fusions import matching
from placement_audit.transforms.fusions.dataflow import Dataflow, Maker, NotFusable, Operand, Term, as_float32, require
from placement_audit.transforms.fusions.matching import (
    ADD,
    SET,
    SUBTRACT,
    Found,
    Pattern,
    after,
    before,
    call,
    constant,
    exactly,
    scalar,
    write,
)

_G, _RATE, _EPSILON, _MOMENTUM = Pattern("grad"), scalar("lr"), scalar("epsilon"), scalar("momentum")
_SQUARE = call("Square", _G)


def _root(value: Pattern) -> Pattern:
    return call("Sqrt", value)


def _average(slot: str, value: Pattern) -> Pattern:
    return write(SET, slot, scalar("rho") * before(slot) + scalar("1 - rho") * value)


_M = after(write(ADD, "m", (_G - before("m")) * scalar("1 - beta1")))
_V = after(write(ADD, "v", (_SQUARE - before("v")) * scalar("1 - beta2")))
_LARGEST_V = after(write(SET, "vhat", call("Maximum", before("vhat"), _V)))
_CORRECTED_RATE = _RATE * _root(exactly(1) - scalar("beta2_power")) / (exactly(1) - scalar("beta1_power"))
_CORRECTED_ROOT = _root(_V / scalar("1 - beta2_power")) + _EPSILON
_ADAM = write(SUBTRACT, "var", _M * (_CORRECTED_RATE | _RATE) / (_root(_V | _LARGEST_V) + _EPSILON))
_SPARSE_ADAM = write(SUBTRACT, "var", _M * _RATE / (_root(Pattern("v.read", "ReadVariableOp")) + _EPSILON))
_LOOKAHEAD = scalar("m weight") * _M / scalar("m bias") + scalar("g weight") * _G / scalar("g bias")
_NADAM = write(SUBTRACT, "var", _LOOKAHEAD * _RATE / _CORRECTED_ROOT)
_LAMB_DIRECTION = _M / scalar("1 - beta1_power") / _CORRECTED_ROOT

_VELOCITY = after(write(SET, "accum", before("accum") * _MOMENTUM - _G * _RATE))
_SPARSE_VELOCITY = after(write(SET, "accum", before("accum") * _MOMENTUM - _G))  # that gradient comes scaled
_SGD = write(ADD, "var", _VELOCITY | _SPARSE_VELOCITY | (_VELOCITY * _MOMENTUM - _G * _RATE).named("nesterov"))

_MEAN_SQUARE = after(_average("ms", _SQUARE))
_SPREAD = _MEAN_SQUARE | _MEAN_SQUARE - call("Square", after(_average("mg", _G)))
_INCREMENT = _RATE * _G / _root(_SPREAD + _EPSILON)
_RMSPROP = write(SUBTRACT, "var", _INCREMENT | after(write(SET, "mom", _MOMENTUM * before("mom") + _INCREMENT)))

_ADAGRAD = write(SUBTRACT, "var", _RATE * _G / _root(after(write(ADD, "accum", _SQUARE)) + constant("epsilon")))

_OLD_DELTAS = Pattern("deltas.read", "ReadVariableOp")
_DELTA = -(_root(_OLD_DELTAS + _EPSILON) * _G / _root(after(_average("accum", _SQUARE)) + _EPSILON))
_ADADELTA = write(ADD, "var", _RATE * _DELTA.named("delta"))
_NEW_DELTAS = _average("accum_update", call("Square", Pattern("delta")))

_ABSENT = {"beta1_power": 0.0, "beta2_power": 0.0, "lr": 1.0, "momentum": 0.0}  # for inputs that a formula lacks
# A kernel takes a decay rate and subtracts it from 1 in float32, where Keras subtracts in Python.
_MAX_RATE_ERROR = 2e-4  # relative; it lets 0.9999 pass
_MIN_RHO = 0.01  # RMSprop's kernel adds and subtracts the old average, so its rounding grows as 1 / rho


def _decay_of(weight: Term) -> Term | float:
    """The rate whose complement `weight` is. Float32 must hold it closely enough."""
    if weight.number is not None:
        rate = as_float32(1 - weight.number)
        require(abs(1 - rate - weight.number) <= _MAX_RATE_ERROR * weight.number)
        return rate
    if found := (exactly(1) - scalar("rate")).match(weight):
        return found["rate"]
    raise NotFusable


def _sum_to_one(rate: Term, weight: Term) -> bool:
    decay = _decay_of(weight)
    if isinstance(decay, Term):
        return matching.is_same(decay, rate)
    return rate.number is not None and abs(decay - rate.number) < 1e-7


def _kernel(make: Maker, optimizer: str, found: Found, **given: Operand) -> Term:
    """It takes distinct float32 variables on the GPU, and broadcasts nothing. `given` comes before what was found."""
    from placement_audit.compat.graphs import op_def  # which imports TensorFlow

    writes, shape, op = matching.writes(found), found["grad"].shape, f"ResourceApply{optimizer}"
    values = [*(each.inputs[1] for each in writes), *(found[name] for name in found if name.endswith(".before"))]
    require(is_static(shape) and all(each.shape == shape for each in values))
    require(len({each.inputs[0] for each in writes}) == len(writes))
    require(all(each.dtype == "float32" and each.device == writes[0].device and not each.is_pinned for each in writes))
    require("rho" not in found or _sum_to_one(found["rho"], found["1 - rho"]))
    betas = {name: _decay_of(found[f"1 - {name}"]) for name in ("beta1", "beta2") if f"1 - {name}" in found}
    operands: dict[str, Operand] = {**_ABSENT, **found, **betas, **given}
    attrs: dict[str, Any] = {"use_nesterov": True} if "nesterov" in found else {}
    return make(op, *(operands[each.name] for each in op_def(op).input_arg), **attrs)


def _adam(make: Maker, found: Found) -> list[Term]:
    return [_kernel(make, "AdamWithAmsgrad" if "vhat" in found else "Adam", found)]


def _sparse_adam(make: Maker, found: Found) -> list[Term]:
    """Keras squares an embedding's rows before it adds up those that repeat. A rate of 1 leaves that v as it is."""
    read = found["v.read"]
    require(read.write_among(read.controls) and read.inputs[0] not in (found["var"], found["m"]))
    require(read.shape == found["grad"].shape and not read.is_pinned)
    require(sum(len(each.readers) for each in found["m.write"].waiters) == 1)  # AdaBelief's v needs the new m
    kernel = make.flow.wait(_kernel(make, "Adam", found, v=read.inputs[0], beta2=1.0), read.controls)
    for waiter in list(read.waiters):
        make.flow.wait(waiter, [kernel])
    return [kernel]


def _uncorrected_adam(make: Maker, found: Found, variable: Term, rate: Term) -> tuple[Term, Term, Term]:
    """Subtract `rate * m / (sqrt(v / c) + epsilon)`. Returns the kernel, and sqrt(c) and its product with epsilon."""
    require((found["epsilon"].number or 0) > 1e-30)  # or that product may be flushed to 0
    root = make("Sqrt", found["1 - beta2_power"])
    epsilon = make("Mul", found["epsilon"], root)
    return _kernel(make, "Adam", found, var=variable, lr=make("Mul", rate, root), epsilon=epsilon), root, epsilon


def _nadam(make: Maker, found: Found) -> list[Term]:
    """Adam's kernel does all but the gradient's own share of the step."""
    of_m, of_g = (make("Mul", found["lr"], make("RealDiv", found[f"{x} weight"], found[f"{x} bias"])) for x in "mg")
    adam, root, epsilon = _uncorrected_adam(make, found, found["var"], of_m)
    divisor = make("AddV2", make("Sqrt", make.read(found["v"], found["grad"].shape, adam)), epsilon)
    step = make("RealDiv", found["grad"], divisor)
    return [adam, _kernel(make, "GradientDescent", found, alpha=make("Mul", of_g, root), delta=step)]


def _lamb(make: Maker, found: Found) -> list[Term]:
    """Adam's kernel updates the moments, and leaves the direction of the step in a variable that starts at zero."""
    direction, cleared = make.scratch(_filled(make, found["grad"], 0.0))
    adam, _, _ = _uncorrected_adam(make, found, direction, make("RealDiv", -1.0, found["1 - beta1_power"]))
    make.flow.replace(make.beside, make.read(direction, found["grad"].shape, adam))
    return [cleared, adam]


def _momentum(make: Maker, found: Found) -> list[Term]:
    return [_kernel(make, "KerasMomentum", found)]


def _rmsprop(make: Maker, found: Found) -> list[Term]:
    """The kernel reads a momentum even where its rate is 0, so weights that shared one would share their NaNs."""
    require((found["rho"].number or 0) >= _MIN_RHO)
    velocity, *filled = [found["mom"]] if "mom" in found else make.scratch(found["grad"])
    return [
        make.flow.wait(_kernel(make, "CenteredRMSProp" if "mg" in found else "RMSProp", found, mom=velocity), filled)
    ]


def _adagrad(make: Maker, found: Found) -> list[Term]:
    """Keras has epsilon under the root, and neither kernel does, so it is in the sum while the kernel runs."""
    epsilon = _filled(make, found["grad"], found["epsilon"])
    return [
        make(ADD, found["accum"], epsilon),
        _kernel(make, "Adagrad", found),
        make(SUBTRACT, found["accum"], epsilon),
    ]


def _adadelta(make: Maker, found: Found) -> list[Term]:
    """The step does not depend on the last write, which is therefore found from its read."""
    read = found["deltas.read"]
    last = read.write_among(read.waiters)
    found.update(next(_NEW_DELTAS.matches(last, found), {}) if last else {})
    require("accum_update" in found)
    return [_kernel(make, "Adadelta", found)]


def _filled(make: Maker, like: Term, value: Operand) -> Term:
    return make("Fill", static_sizes(like), value, shape=like.shape)


def static_sizes(term: Term) -> tuple[int, ...]:
    require(is_static(term.shape))
    return tuple(size or 0 for size in term.shape or ())


_UPDATES = (
    (_ADAM, _adam),
    (_SPARSE_ADAM, _sparse_adam),
    (_SGD, _momentum),
    (_RMSPROP, _rmsprop),
    (_ADAGRAD, _adagrad),
    (_ADADELTA, _adadelta),
    (_NADAM, _nadam),
    (_LAMB_DIRECTION, _lamb),  # last, since the others leave few divisions to try
)


def fuse_updates(flow: Dataflow) -> None:
    for pattern, build in _UPDATES:
        matching.rewrite(flow, pattern, build)


def example(draw: Draw) -> tuple[Any, ...]:
    """One update for each kernel, and for each way of using it, so that `selftest` tries them all."""
    shape = draw.integer(2, 5), draw.integer(2, 5)
    held = [tf.Variable(draw.floats(shape, 1, 2, plain=True)) for _ in range(30)]

    def update(g: Tensor) -> list[Tensor]:
        g, fresh = tf.ensure_shape(g, shape), iter(held)

        def changed(how: str, value: Callable[[Tensor], Tensor]) -> Tensor:
            variable = next(fresh)
            getattr(variable, how)(value(variable))
            return variable

        def moment(value: Tensor) -> Tensor:
            return changed("assign_add", lambda old: (value - old) * 0.25)

        def average(value: Tensor) -> Tensor:
            return changed("assign", lambda old: 0.75 * old + 0.25 * value)

        def descend(step: Tensor) -> None:
            changed("assign_sub", lambda _: step)

        square = tf.square(g)
        descend(moment(g) * 0.5 / (tf.sqrt(moment(square)) + 0.3))
        v = moment(square)
        descend(moment(g) * 0.5 / (tf.sqrt(changed("assign", lambda old: tf.maximum(old, v))) + 0.3))
        descend(moment(g) * 0.5 / (tf.sqrt(moment(2 * square)) + 0.3))
        descend(moment(g) / 0.4 / (tf.sqrt(moment(square) / 0.2) + 0.3))
        velocity, ahead = (changed("assign", lambda old: old * 0.9 - g * 0.5) for _ in range(2))
        changed("assign_add", lambda _: velocity)
        changed("assign_add", lambda _: ahead * 0.9 - g * 0.5)
        descend(0.5 * g / tf.sqrt(average(square) + 0.3))
        increment = 0.5 * g / tf.sqrt(average(square) - tf.square(average(g)) + 4.0)
        descend(changed("assign", lambda old: 0.9 * old + increment))
        descend(0.5 * g / tf.sqrt(changed("assign_add", lambda _: square) + 0.3))
        deltas = next(fresh)
        delta = -(tf.sqrt(deltas + 0.3) * g / tf.sqrt(average(square) + 0.3))
        deltas.assign(0.75 * deltas + 0.25 * tf.square(delta))
        changed("assign_add", lambda _: 0.5 * delta)
        return [variable.read_value() for variable in held]

    return update, [draw.floats(shape, plain=True)]

"""What a step computes needlessly in and around its gradients."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from placement_audit.compat.lazy import Tensor, np, tf
from placement_audit.graph.op_facts import RESHAPES
from placement_audit.transforms.cases import Draw
from placement_audit.transforms.fusions.dataflow import Dataflow, Maker, NotFusable, Term, require
from placement_audit.transforms.fusions.matching import Found, Pattern, call, constant, exactly, rewrite, scalar
from placement_audit.transforms.fusions.sizes import Dims, Sizes, aligned, static
from placement_audit.transforms.registry import FLOATS


def drop_needless_sums(flow: Dataflow) -> None:
    """Where the batch's size is unknown, the gradient of each sum or product adds up what might have been broadcast."""
    sizes = Sizes()
    for term in flow.of_type("Reshape"):
        total = term.inputs[0]
        if total.op != "Sum" or total.readers != [term] or total.inputs[1].producer.op != "BroadcastGradientArgs":
            continue
        gradient, axes = total.inputs
        own, other = map(sizes.values, axes.producer.inputs[:: -1 if axes.port else 1])
        with flow.attempt():
            require(total.dtype in FLOATS)
            summed = _broadcast_axes(own, other)
            if own == () and _is_of_weights(gradient, other or ()):
                flow.replace(total, _one_product(gradient))
            elif summed:
                shape = gradient.shape and tuple(size for i, size in enumerate(gradient.shape) if i not in summed)
                flow.replace(total, Maker(total)("Sum", gradient, summed, shape=shape))
            else:
                flow.replace(term if gradient.shape == term.shape else total, gradient)
            flow.applied(total)


def _broadcast_axes(own: Dims | None, other: Dims | None) -> tuple[int, ...]:
    """An output of BroadcastGradientArgs, but for the axes of size 1. It must be the same for every batch."""
    if own is None or other is None:
        raise NotFusable
    pairs = list(zip(aligned(own, len(other)), aligned(other, len(own)), strict=True))
    require(all(theirs in (1, mine) or static([mine]) == (mine,) for mine, theirs in pairs))
    return tuple(axis for axis, (mine, theirs) in enumerate(pairs) if mine == 1 and theirs != 1)


def _is_of_weights(products: Term, batch: Dims) -> bool:
    """Whether it is a batch of gradients of one matrix, whose size is known."""
    shape = products.shape or ()
    is_batch = products.op == "BatchMatMulV2" and len(shape) == len(batch) + 2 and all(shape[-2:])
    return bool(is_batch and products.attrs["adj_x"] and not products.attrs["adj_y"])


def _one_product(products: Term) -> Term:
    """A matrix that multiplies a whole batch gets a product for each member, summed. One product does as well."""
    make, shape = Maker(products), (products.shape or ())[-2:]
    pairs = zip(products.inputs, shape, strict=True)
    flat = [make("Reshape", each, (-1, size or 0), shape=(None, size)) for each, size in pairs]
    return make("MatMul", *flat, shape=shape, transpose_a=True)


def residual_sum(draw: Draw) -> tuple[Any, ...]:
    def block(x: Tensor, weights: Tensor) -> list[Tensor]:
        rows = tf.raw_ops.PlaceholderWithDefault(input=x, shape=[None, 2, 3])
        y = (rows + tf.tanh(rows @ tf.ensure_shape(weights, [3, 3]))) * tf.reduce_sum(rows, 1, keepdims=True)
        return list(tf.gradients(y, [x, weights]))

    return block, [draw.floats(shape, plain=True) for shape in ((draw.batch(), 2, 3), (3, 3))]


_X, _DY = Pattern("x"), Pattern("dy")
_SIGMOID = call("Sigmoid", scalar("beta") * _X).named("sigmoid")
_SWISH = _SIGMOID * (exactly(1) + (scalar("beta") * _X).named("scaled") * (exactly(1) - _SIGMOID))
_HALF, _SCALED = (exactly(0.5) * _X).named("half"), (_X / exactly(math.sqrt(2))).named("scaled")
_BELL = exactly(2 / math.sqrt(math.pi)) * (_HALF * _DY) * call("Exp", -call("Square", _SCALED).named("square"))
_GELU = _BELL / exactly(math.sqrt(2)) + exactly(0.5) * (_DY * (exactly(1) + call("Erf", _SCALED)).named("twice"))


def shorten_activations(flow: Dataflow) -> None:
    rewrite(flow, _SWISH, _swish_slope)
    rewrite(flow, _GELU, _gelu_gradient)


def _swish_slope(make: Maker, found: Found) -> Term:
    return make("AddV2", found["sigmoid"], make("SigmoidGrad", found["sigmoid"], found["scaled"]))


def _gelu_gradient(make: Maker, found: Found) -> Term:
    bell = make("Exp", make("Sub", math.log(2 / math.pi) / 2, found["square"]))
    slope = make("AddV2", make("Mul", found["twice"], 0.5), make("Mul", found["half"], bell))
    return make("Mul", found["dy"], slope, shape=make.beside.shape)


def activations(draw: Draw) -> tuple[Any, ...]:
    def slopes(x: Tensor) -> list[Tensor]:
        sigmoid = tf.sigmoid(1.5 * x)  # written out, since TensorFlow's own spelling varies with the release
        return [sigmoid * (1.0 + 1.5 * x * (1.0 - sigmoid)), *tf.gradients(tf.tanh(tf.nn.gelu(x)), [x])]

    return slopes, [draw.floats(draw.shape(), plain=True)]


def _whole(op: str, operand: Pattern) -> Pattern:
    """A reduction to one number."""

    def is_whole(term: Term, _: Found) -> bool:
        return term.shape is not None and set(term.shape) <= {1} and not term.is_pinned

    return Pattern(op=op, operands=(operand,), test=is_whole)


_MAX_BUNDLE = 2**20  # elements. Copying more takes longer than the launches that it saves
_MAX_BUNDLED = 64  # tensors
_SQUARES = _whole("Sum", call("Square", _X) | _X * _X).named("sum")
_PENALTY = _SQUARES | constant("weight") * _SQUARES | exactly(0) + constant("weight") * _SQUARES
_POSITIVE = call("Greater", _SQUARES, exactly(0))
_NORM = call("Select", _POSITIVE, call("Sqrt", call("Select", _POSITIVE, _SQUARES)), _SQUARES)
_CLIPPED = _X * constant("limit") / call("Maximum", _NORM, constant("limit"))
_STACK = Pattern("stack", "Pack", test=lambda term, _: len(term.shape or ()) == 1)  # of scalars
_FINITE = _whole("All", call("IsFinite", _X)) | call("IsFinite", _X)


def bundle_reductions(flow: Dataflow) -> None:
    """Clipping, L2 regularization and loss scaling each reduce every weight or gradient to one number."""
    rewrite(flow, _CLIPPED, _clipped)
    rewrite(flow, _whole("Sum", _STACK), _total_of_squares)
    rewrite(flow, _whole("All", _STACK), _all_finite, dtypes=[""])


def _bundles(make: Maker, tensors: Sequence[Term]) -> Iterator[Term]:
    """The same elements in fewer tensors."""
    groups: list[list[Term]] = []
    room = 0
    for tensor in sorted(tensors, key=_elements):
        if _elements(tensor) > room or len(groups[-1]) == _MAX_BUNDLED:
            groups.append([])
            room = _MAX_BUNDLE
        groups[-1].append(tensor)
        room -= _elements(tensor)
    for group in groups:
        flat = [make("Reshape", each, (-1,), shape=(_elements(each),)) for each in group if len(group) > 1]
        yield make("ConcatV2", *flat, 0, shape=(sum(map(_elements, group)),)) if flat else group[0]


def _elements(term: Term) -> int:
    return math.prod(size or _MAX_BUNDLE for size in ((None,) if term.shape is None else term.shape))


def _total_of_squares(make: Maker, found: Found) -> Term:
    by_weight: dict[float, list[Term]] = defaultdict(list)
    others = []
    for each in found["stack"].inputs:
        while each.op == "Sum" and each.inputs[0].shape == ():
            each = each.inputs[0]
        if penalty := _PENALTY.match(each):
            by_weight[penalty["weight"].number or 0.0 if "weight" in penalty else 1.0].append(penalty["x"])
        else:
            others.append(each)
    require(make.beside.shape == () and any(len(tensors) > 1 for tensors in by_weight.values()))
    for weight, tensors in by_weight.items():
        halves = [make("L2Loss", x, shape=()) for x in _bundles(make, tensors)]
        others.append(make("Mul", make.total(halves), 2.0 * weight))
    return make.total(others)


def _all_finite(make: Maker, found: Found) -> Term:
    """x - x is 0 where x is finite, and NaN elsewhere. A sum over all axes needs the rank."""
    tensors = [test["x"] for test in map(_FINITE.match, found["stack"].inputs) if test]
    require(make.beside.shape == () and len(tensors) == len(found["stack"].inputs))
    require(all(x.shape is not None and make.flow.body.dtype(x.reference) == "float32" for x in tensors))
    sums = [make("Sum", make("Sub", x, x), tuple(range(len(x.shape or ()))), shape=()) for x in _bundles(make, tensors)]
    return make("Equal", make.total(sums), 0.0)


def _clipped(make: Maker, found: Found) -> Term:
    x, limit = found["x"], found["limit"].number or 0.0
    require(1e-6 < limit < 1e6 and make.beside.shape == x.shape)
    half_square = make("Maximum", make("L2Loss", x, shape=()), limit**2 / 2)
    return make("Mul", x, make("Mul", make("Rsqrt", half_square), limit / math.sqrt(2)))


def reductions(draw: Draw) -> tuple[Any, ...]:
    def reduce(*tensors: Tensor) -> list[Tensor]:
        norm = tf.reduce_sum([tf.reduce_sum(tf.square(x)) for x in tensors])
        lists = tensors, (*tensors, tensors[0] * 1e30 * tensors[0] * 1e30)
        finite = (tf.reduce_all([tf.reduce_all(tf.math.is_finite(x)) for x in each]) for each in lists)
        return [norm, *finite, *(tf.clip_by_norm(tensors[0], limit) for limit in (0.1, 100.0))]

    return reduce, [draw.floats(draw.shape(), 1, 2, plain=True) for _ in range(3)]


_SIGN = call("Less", call("BitwiseAnd", call("Bitcast", _X), exactly(-(2**31))), exactly(0))
_SMALLEST = 2.0**-126  # of the normal numbers in float32
_ZERO_LOWERED = call("SelectV2", call("LogicalAnd", call("Equal", _X, exactly(0)), _SIGN), exactly(-_SMALLEST), _X)


def skip_sign_bits(flow: Dataflow) -> None:
    """Keras's `argmax`, and so every accuracy, ranks -0 below 0 by its bits. Those can be read on the CPU alone."""
    rewrite(flow, _ZERO_LOWERED, _zero_lowered)


def _zero_lowered(make: Maker, found: Found) -> Term:
    x = found["x"]
    if x.past(*RESHAPES, "Cast").producer.op in ("Softmax", "Sigmoid"):
        return x
    return make("SelectV2", make("Less", make("Reciprocal", x), -1 / _SMALLEST), -_SMALLEST, x)


def signed_zeros(draw: Draw) -> tuple[Any, ...]:
    def lowered(x: Tensor) -> Tensor:
        is_negative = tf.bitwise.bitwise_and(tf.bitcast(x, "int32"), -(2**31)) < 0
        return tf.where(tf.equal(x, 0.0) & is_negative, -_SMALLEST, x)

    zeros = draw.floats((draw.batch(), 4), plain=True) * np.array([0, 0, 0, 1], "float32")  # of either sign
    return lambda x: [lowered(x) < 0, lowered(tf.nn.softmax(x))], [zeros]

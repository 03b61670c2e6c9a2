"""Ops that the GPU has in float32 alone, run in float32 for float16 and bfloat16."""

from __future__ import annotations

import functools
from collections.abc import Callable

from placement_audit.compat.lazy import Tensor, np, tf
from placement_audit.transforms.cases import Case, Draw, random_case, same_shape
from placement_audit.transforms.op import Op, Refusal
from placement_audit.transforms.ops.building_blocks import arguments_of, fraction, points_within, run, widen, within
from placement_audit.transforms.registry import op_rewrite

_SIXTEEN_BITS = ("float16", "bfloat16")


def _require_sixteen_bits(op: Op) -> None:
    if op.dtype not in _SIXTEEN_BITS:
        raise Refusal(f"the GPU has no {op.type} for {op.dtype}")


_register = functools.partial(op_rewrite, check=_require_sixteen_bits, dtypes=_SIXTEEN_BITS, uses_shapes=False)


def _one_hot_case(draw: Draw) -> Case:
    values = {name: draw.floats(()) for name in ("on_value", "off_value")}
    inputs = {"indices": draw.integers(draw.shape(), -1, 4), "depth": np.int32(4), **values}
    return Case(inputs, {"axis": draw.choice(-1, 0, 1)}, fed=("indices",))


def _images_case(draw: Draw) -> Case:
    images = draw.floats((draw.batch(), 4, 6, 8))
    return Case({"input": images, "images": images, "size": draw.integers([2], 1, 8)}, {"block_size": 2})


def _sequence_case(draw: Draw) -> Case:
    batch = draw.batch()
    return Case({"input": draw.floats((batch, 5, 2)), "seq_lengths": draw.integers([batch], 0, 5)}, {"seq_dim": 1})


def _scatter_case(draw: Draw) -> Case:
    count = draw.batch()
    inputs = {"indices": draw.rng.permutation(6)[:count, None].astype("int32"), "updates": draw.floats((count, 3))}
    return Case({**inputs, "shape": np.array([6, 3], "int32"), "tensor": draw.floats((6, 3))}, fed=("indices",))


def _top_case(draw: Draw) -> Case:
    return Case({"input": draw.floats((draw.batch(), 6), plain=True), "k": draw.integers((), 1, 6)})


def through_float32(op: Op, *inputs: Tensor) -> list[Tensor]:
    arguments = arguments_of(op, list(map(widen, inputs)))
    if "Scatter" in op.type:
        shape = arguments["shape"] if "shape" in arguments else tf.shape(arguments["tensor"])
        arguments["indices"] = points_within(arguments["indices"], shape)
    elif op.type == "ReverseSequence":
        steps = tf.shape(arguments["input"])[op.attrs["seq_dim"]]
        arguments["seq_lengths"] = within(arguments["seq_lengths"], steps + 1)
    results = tf.nest.flatten(run(op.type, arguments))
    return [tf.cast(result, output.dtype) for result, output in zip(results, op.outputs, strict=True)]


_CASES: dict[str, Callable[[Draw], Case]] = {
    "Sigmoid SigmoidGrad RsqrtGrad L2Loss": same_shape,
    "OneHot": _one_hot_case,
    "DepthToSpace SpaceToDepth ResizeBilinear": _images_case,
    "ReverseSequence": _sequence_case,
    "ScatterNd TensorScatterAdd TensorScatterSub TensorScatterUpdate": _scatter_case,
    "TopKV2": _top_case,
}
for _op_types, _case in _CASES.items():
    _register(*_op_types.split(), title="run a 16-bit {op} in float32", cases=_case)(through_float32)


@op_rewrite(
    "Fill",
    title="fill a 16-bit tensor with BroadcastTo",
    cases=lambda draw: Case({"dims": np.array(draw.shape(), "int32"), "value": draw.floats(())}, fed=("dims",)),
    dtypes=_SIXTEEN_BITS,
    uses_shapes=False,
)
def fill(op: Op, shape: Tensor, value: Tensor) -> Tensor:
    return tf.broadcast_to(tf.reshape(value, []), tf.reshape(tf.cast(shape, tf.int32), [-1]))


@_register("ZerosLike", "OnesLike", title="compute {op} with BroadcastTo in 16 bits")
def constant_like(op: Op, x: Tensor) -> Tensor:
    return tf.broadcast_to(tf.constant(int(op.type == "OnesLike"), x.dtype), tf.shape(x))


def _with_new_generator(op_type: str) -> Callable[..., Tensor]:
    """An eager random op goes on from where the last call with its seed stopped. One in a new function starts anew."""
    return lambda **arguments: tf.function(lambda: run(op_type, arguments), autograph=False)()


def random_bfloat16(op: Op, *inputs: Tensor) -> Tensor:
    if op.attrs["dtype"] != "bfloat16":
        raise Refusal(f"the GPU cannot draw {op.attrs['dtype']} numbers")
    drawn = run(op.type, arguments_of(op, inputs), dtype=tf.float32)
    # TensorFlow makes a uniform float32 from the last 23 bits of a random word, and a bfloat16 from its last 7.
    return tf.cast(fraction(drawn * 2.0**16) if "Uniform" in op.type else drawn, tf.bfloat16)


for _op_type in ("RandomUniform", "RandomStandardNormal", "StatelessRandomUniformV2", "StatelessRandomNormalV2"):
    op_rewrite(
        _op_type,
        title="draw the same bfloat16 numbers, as for dropout, from float32 ones",
        cases=random_case,
        dtypes=("bfloat16",),
        uses_shapes=False,
        reference=_with_new_generator(_op_type),
    )(random_bfloat16)

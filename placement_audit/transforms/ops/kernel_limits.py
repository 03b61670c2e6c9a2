"""Calls that a registered kernel refuses or gets wrong, and the CTC loss that TensorFlow picks for any GPU."""

from __future__ import annotations

from typing import Any

from placement_audit.compat.lazy import Tensor, np, tf
from placement_audit.transforms.cases import Case, Draw, random_case
from placement_audit.transforms.op import Op, Refusal
from placement_audit.transforms.ops.building_blocks import arguments_of, crash_rewrite, elements_of, pad, run
from placement_audit.transforms.registry import op_rewrite


def _normalization_case(draw: Draw) -> Case:
    layout, channels = draw.choice("NDHWC", "NCDHW"), draw.integer(1, 3)
    shape = [channels if letter == "C" else draw.integer(2, 3) for letter in layout]
    vectors = ("scale", "offset", "mean", "variance", "reserve_space_1", "reserve_space_2", "reserve_space_3")
    inputs = {name: draw.floats(shape, plain=True) for name in ("x", "y_backprop")}
    inputs |= {name: draw.floats([channels], 0.5, 2, plain=True) for name in vectors}
    return Case(inputs, {"data_format": layout, "is_training": draw.flag()}, compared=3)


@crash_rewrite(
    "FusedBatchNormV3",
    "FusedBatchNormGradV3",
    title="normalize a 5-D tensor as a 4-D one",
    cases=_normalization_case,
    defects=("batchnorm-rank-5",),
)
def normalize(op: Op, *tensors: Tensor) -> list[Tensor]:
    """The statistics are over all axes but the channels', so depth and height can be one axis."""
    arguments = arguments_of(op, tensors)
    layout, shape = "NCHW" if op.attrs["data_format"][1] == "C" else "NHWC", tf.shape(arguments["x"])
    axis = layout.index("H")
    merged = tf.concat([shape[:axis], [shape[axis] * shape[axis + 1]], shape[axis + 2 :]], 0)
    arguments |= {name: tf.reshape(arguments[name], merged) for name in ("x", "y_backprop") if name in arguments}
    first, *others = run(op.type, arguments, data_format=layout)
    return [tf.reshape(first, shape), *others]


def _pooling_case(draw: Draw) -> Case:
    window = [1, 1, 1, draw.integer(2, 3)]
    x = draw.floats((draw.batch(), 2, 3, window[3] * draw.integer(1, 3)), plain=draw.mode == "non-finite")
    return Case({"input": x}, {"ksize": window, "strides": window, "padding": "VALID"})


def _check_pooling(op: Op) -> None:
    attrs = op.attrs
    if attrs["data_format"] != "NHWC" or attrs["ksize"][:3] != (1, 1, 1) or attrs["strides"] != attrs["ksize"]:
        raise Refusal("the CPU refuses this window too")


@crash_rewrite(
    "MaxPool",
    title="pool across channels with Reshape and Max",
    cases=_pooling_case,
    check=_check_pooling,
    defects=("pooling-across-channels",),
)
def pool_channels(op: Op, x: Tensor) -> Tensor:
    window, shape = op.attrs["ksize"][3], tf.shape(x)
    return tf.reduce_max(tf.reshape(x, tf.concat([shape[:3], [shape[3] // window, window]], 0)), 4)


def _padding_case(draw: Draw) -> Case:
    """Just large enough for the defect."""
    margins = np.vstack([[0, 0], [1, draw.integer(0, 1)], draw.integers([3, 2], 0, 1)]).astype("int32")
    x = draw.floats([min(draw.batch(), 1), 4, 32, 32, 64], plain="Grad" in draw.op)
    inputs = {"input": x, "paddings": margins, "constant_values": draw.floats(())}
    return Case(inputs, {"mode": draw.choice("REFLECT", "SYMMETRIC")}, fed=draw.choice((), ("paddings",)))


_PADDING: dict[str, Any] = {"cases": _padding_case, "fixes": "wrong-numbers", "defects": ("pad-rank-5",)}


@op_rewrite("Pad", "PadV2", title="pad a large tensor of five or more dimensions as one of four", **_PADDING)
def pad_in_four_dimensions(op: Op, x: Tensor, paddings: Tensor, value: Tensor = 0) -> Tensor:
    margins = elements_of(op, "paddings", paddings, 2 * len(op.dims("input")))
    return pad(x, list(zip(margins[::2], margins[1::2], strict=True)), value)


# A mirrored axis cannot take in others, and Metal's gradient is also reported wrong where a merged one is long.
@op_rewrite("MirrorPad", "MirrorPadGrad", title="mirror a large 5-D tensor on the CPU", uses_shapes=False, **_PADDING)
@crash_rewrite(
    "StatelessRandomUniformIntV2",
    title="draw stateless random integers on the CPU",
    cases=random_case,
    defects=("stateless-integers",),
    dtypes=("int32",),
)
def on_cpu(op: Op, *tensors: Tensor) -> Tensor:
    with tf.device("CPU"):
        return run(op.type, arguments_of(op, tensors))


def _ctc_case(draw: Draw) -> Case:
    batch, steps, classes = draw.integer(1, 3), draw.integer(4, 6), draw.integer(3, 5)
    inputs = {
        "inputs": draw.floats((steps, batch, classes), plain=True),
        "labels_indices": np.argwhere(np.ones((batch, 2))),
        "labels_values": draw.integers([2 * batch], 1, classes - 1),
        "sequence_length": draw.integers([batch], 3, steps),
    }
    return Case(inputs, fed=("labels_values", "sequence_length"))


def _dense_ctc(inputs: Tensor, labels_indices: Any, labels_values: Tensor, sequence_length: Tensor) -> list[Tensor]:
    labels = tf.reshape(labels_values, [-1, 2])
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        loss = tf.nn.ctc_loss(labels, inputs, tf.fill(labels.shape[:1], 2), sequence_length, blank_index=0)
    return [loss, tape.gradient(loss, inputs)]


@crash_rewrite(
    "CTCLossV2",
    title="compute the CTC loss of sparse labels with the CPU's kernel, in place of cuDNN's",
    cases=_ctc_case,
    reference=_dense_ctc,
)
def ctc_loss(op: Op, logits: Tensor, indices: Tensor, labels: Tensor, lengths: Tensor) -> list[Tensor]:
    """The blank is the first class for cuDNN, and the last for the CPU."""
    inputs = tf.concat([logits[..., 1:], logits[..., :1]], 2), indices, labels - 1, lengths
    loss, gradient = run("CTCLoss", arguments_of(op, inputs))
    return [loss, tf.concat([gradient[..., -1:], gradient[..., :-1]], 2)]

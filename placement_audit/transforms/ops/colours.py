"""Work across the channels of an image: contrast, and local response normalization."""

from __future__ import annotations

from typing import Any

from placement_audit.compat.lazy import Tensor, np, tf
from placement_audit.transforms.cases import Case, Draw
from placement_audit.transforms.op import Op, Refusal
from placement_audit.transforms.ops.building_blocks import in_float32
from placement_audit.transforms.registry import op_rewrite


def _contrast_case(draw: Draw) -> Case:
    images = draw.summands((draw.batch(), 3, 4, 3))
    return Case({"images": images, "contrast_factor": draw.floats((), 0, 2, plain=True)})


@op_rewrite(
    "AdjustContrastv2",
    title="scale each channel about its mean",
    cases=_contrast_case,
    dtypes=("float32",),
    uses_shapes=False,
)
@in_float32
def adjust_contrast(op: Op, images: Tensor, factor: Tensor) -> Tensor:
    mean = tf.reduce_mean(images, [-3, -2], keepdims=True)
    return (images - mean) * factor + mean


def _normalization_case(draw: Draw) -> Case:
    shape = (draw.batch(), 2, 3, draw.integer(1, 8))
    attrs = {"depth_radius": draw.integer(0, 5), "bias": 2.0, "alpha": 0.3, "beta": draw.choice(0.5, 0.75, 1.0)}
    names = ("input", "input_grads", "input_image", "output_image")
    return Case({name: draw.floats(shape, plain=draw.op == "LRNGrad") for name in names}, attrs)


def _require_float32(op: Op) -> None:
    if op.dtype != "float32":
        raise Refusal("in 16 bits, the CPU's result depends on where its squares overflow")


_NORMALIZATION: dict[str, Any] = {"cases": _normalization_case, "check": _require_float32, "dtypes": ("float32",)}


@op_rewrite("LRN", title="sum the neighbouring channels with a band matrix", **_NORMALIZATION)
def local_response_normalization(op: Op, x: Tensor) -> Tensor:
    """The CPU's kernel multiplies by the same matrix, so a NaN spreads over its pixel in both."""
    channel = np.arange(op.size("input", 3))
    band = np.float32(abs(channel[:, None] - channel) <= op.attrs["depth_radius"])
    return x * tf.pow(tf.square(x) @ (band * op.attrs["alpha"]) + op.attrs["bias"], -op.attrs["beta"])


@op_rewrite(
    "LRNGrad",
    title="sum the neighbouring channels with a convolution",
    differs="where a square overflows, a gradient that is NaN on the CPU can be 0",
    **_NORMALIZATION,
)
def local_response_normalization_gradient(op: Op, gradient: Tensor, x: Tensor, y: Tensor) -> Tensor:
    def sum_of_neighbours(values: Tensor, factor: float) -> Tensor:
        rows = tf.reshape(values, [-1, 1, op.size("input_image", 3), 1])
        window = np.full([1, 2 * op.attrs["depth_radius"] + 1, 1, 1], factor, "float32")
        return tf.reshape(tf.nn.conv2d(rows, window, 1, "SAME"), tf.shape(values))

    alpha, beta = op.attrs["alpha"], op.attrs["beta"]
    norm = sum_of_neighbours(tf.square(x), alpha) + op.attrs["bias"]
    return gradient * tf.pow(norm, -beta) - x * sum_of_neighbours(gradient * y / norm, 2 * alpha * beta)

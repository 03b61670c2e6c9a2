"""Resizing images, and work across their channels: contrast, and local response normalization.

An image is resized one axis after the other, as weighted sums of gathered rows. Which rows are read depends on how a
quotient rounds, so NumPy or the CPU works them out, in the kernel's float32 steps.
"""

from __future__ import annotations

import functools
from typing import Any

from placement_audit.compat.lazy import Tensor, np, tf
from placement_audit.transforms.cases import Case, Draw
from placement_audit.transforms.op import Op, Refusal
from placement_audit.transforms.ops.building_blocks import (
    Size,
    as_float,
    as_indices,
    elements_of,
    in_float32,
    positions,
    sizes,
)
from placement_audit.transforms.registry import op_rewrite

_CUBIC_STEPS = 1024  # TensorFlow reads its cubic weights from a table of this many


def _scatter(images: Tensor, rows: Tensor, count: Size, axis: int) -> Tensor:
    """Add each row into the place that `rows` names: the gradient of a gather along `axis`."""
    swap = [1, 0, 2, 3] if axis == 1 else [2, 1, 0, 3]
    return tf.transpose(tf.math.unsorted_segment_sum(tf.transpose(images, swap), rows, count), swap)


def _places(op: Op, old: Size, new: Size) -> Any:
    """Where each row of the result lies in the source. A NumPy array, if both sizes are known."""
    shift = 0.5 if op.attrs["half_pixel_centers"] else 0.0
    if isinstance(old, int) and isinstance(new, int):
        corner = int(op.attrs["align_corners"] and new > 1)
        return (np.arange(new, dtype="float32") + shift) * (np.float32(old - corner) / np.float32(new - corner))
    corner = tf.cast(tf.logical_and(op.attrs["align_corners"], new > 1), tf.float32)
    # Grappler would turn a plain division by a constant into a product.
    return (positions(new) + shift) * tf.math.divide_no_nan(as_float(old) - corner, as_float(new) - corner)


def _nearest_rows(op: Op, old: Size, new: Size) -> Tensor:
    with tf.device("CPU"):
        places = _places(op, old, new)
        library, last = (tf, as_float(old) - 1) if tf.is_tensor(places) else (np, old - 1)
        rows = library.floor(places)
        rows = library.where(places - rows >= 0.5, rows + 1, rows) if op.attrs["align_corners"] else rows
        rows = library.minimum(rows, last)
    return as_indices(rows)


def _cubic(distance: Any, a: float) -> Any:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    return np.where(distance <= 1, near, a * (distance - 1) * (distance - 2) ** 2)


def _taps(op: Op, old: Size, new: Size) -> tuple[Any, Any]:
    """For each row of the result, the rows of the source that it reads and their weights. Both are NumPy matrices."""
    if not (isinstance(old, int) and isinstance(new, int)):
        raise Refusal("the height or the width is not known before the function runs")
    centres = _places(op, old, new)[:, None] - (0.5 if op.attrs["half_pixel_centers"] else 0.0)
    share, offsets = centres - np.floor(centres), np.arange(-1, 3)
    if "Bilinear" in op.type:
        return np.hstack([np.floor(centres), np.ceil(centres)]).clip(0, old - 1), np.hstack([1 - share, share])
    rows, distance = np.floor(centres) + offsets, abs(np.round(share * _CUBIC_STEPS) / _CUBIC_STEPS - offsets)
    inside = rows.clip(0, old - 1)
    if not op.attrs["half_pixel_centers"]:
        return inside, _cubic(distance, -0.75)
    weights = np.where(rows == inside, _cubic(distance, -0.5), 0)
    return inside, weights / weights.sum(1, keepdims=True)


def _weighted(x: Tensor, weights: Any, axis: int) -> Tensor:
    """The rows of the result are along `axis`, and their taps along the next."""
    return x * tf.constant(weights[(..., *[None] * (3 - axis))], tf.float32)


def _resizing_case(draw: Draw) -> Case:
    old = draw.integers([2], 1, 7)
    new = draw.choice(old * draw.integers([2], 1, 3), draw.integers([2], 1, 9))
    attrs = draw.choice({"half_pixel_centers": True}, {"half_pixel_centers": True}, {"align_corners": True}, {})
    batch, fed = draw.batch(), draw.choice((), ("size",))
    images, gradient = draw.summands([batch, *old, 2]), draw.summands([batch, *new, 2])
    if draw.op == "ResizeNearestNeighborGrad":
        return Case({"grads": gradient, "size": old}, attrs, fed)
    return Case(
        {"images": images, "size": new, "grads": gradient.astype("float32"), "original_image": images}, attrs, fed
    )


_SPREAD = "spread the gradient with weights and UnsortedSegmentSum"
_resizing = functools.partial(op_rewrite, family="resizing", cases=_resizing_case)


@_resizing("ResizeNearestNeighbor", title="resize with one gather for each axis")
def resize_nearest(op: Op, x: Tensor, size: Tensor) -> Tensor:
    for axis, new in enumerate(elements_of(op, "size", size, 2), 1):
        x = tf.gather(x, _nearest_rows(op, sizes(x, 4)[axis], new), axis=axis)
    return x


@_resizing("ResizeNearestNeighborGrad", title="sum the gradient of each pixel's copies")
@in_float32
def resize_nearest_gradient(op: Op, gradient: Tensor, size: Tensor) -> Tensor:
    for axis, old in enumerate(elements_of(op, "size", size, 2), 1):
        shape = sizes(gradient, 4)
        new = shape[axis]
        if op.attrs["half_pixel_centers"] and isinstance(old, int) and isinstance(new, int) and new % old == 0:
            copies = tf.reshape(gradient, [*shape[:axis], old, new // old, *shape[axis + 1 :]])
            gradient = tf.reduce_sum(copies, axis + 1)
        else:
            gradient = _scatter(gradient, _nearest_rows(op, old, new), old, axis)
    return gradient


@_resizing("ResizeBicubic", title="resize with gathers and weighted sums")
def resize_bicubic(op: Op, x: Tensor, size: Tensor) -> Tensor:
    if op.dtype == "float64":
        raise Refusal("the GPU cannot compute in float64")
    x = tf.cast(x, tf.float32)  # the op gives float32 for images of any dtype
    for axis, new in enumerate(elements_of(op, "size", size, 2), 1):
        rows, weights = _taps(op, sizes(x, 4)[axis], new)
        x = tf.reduce_sum(_weighted(tf.gather(x, as_indices(rows), axis=axis), weights, axis), axis + 1)
    return x


@_resizing("ResizeBicubicGrad", title=_SPREAD, dtypes=("float32",))
@_resizing("ResizeBilinearGrad", title=_SPREAD)
@in_float32
def resize_gradient(op: Op, gradient: Tensor, original: Tensor) -> Tensor:
    for axis, old in enumerate(sizes(original, 4)[1:3], 1):
        shape = sizes(gradient, 4)
        rows, weights = _taps(op, old, shape[axis])
        shares = _weighted(tf.expand_dims(gradient, axis + 1), weights, axis)
        shares = tf.reshape(shares, [*shape[:axis], rows.size, *shape[axis + 1 :]])
        gradient = _scatter(shares, as_indices(rows.ravel()), old, axis)
    return gradient


_colours = functools.partial(op_rewrite, family="colours", dtypes=("float32",))


def _contrast_case(draw: Draw) -> Case:
    images = draw.summands((draw.batch(), 3, 4, 3))
    return Case({"images": images, "contrast_factor": draw.floats((), 0, 2, plain=True)})


@_colours("AdjustContrastv2", title="scale each channel about its mean", cases=_contrast_case, uses_shapes=False)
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


_normalization = functools.partial(_colours, cases=_normalization_case, check=_require_float32)


@_normalization("LRN", title="sum the neighbouring channels with a band matrix")
def local_response_normalization(op: Op, x: Tensor) -> Tensor:
    """The CPU's kernel multiplies by the same matrix, so a NaN spreads over its pixel in both."""
    channel = np.arange(op.size("input", 3))
    band = np.float32(abs(channel[:, None] - channel) <= op.attrs["depth_radius"])
    return x * tf.pow(tf.square(x) @ (band * op.attrs["alpha"]) + op.attrs["bias"], -op.attrs["beta"])


@_normalization(
    "LRNGrad",
    title="sum the neighbouring channels with a convolution",
    differs="where a square overflows, a gradient that is NaN on the CPU can be 0",
)
def local_response_normalization_gradient(op: Op, gradient: Tensor, x: Tensor, y: Tensor) -> Tensor:
    def sum_of_neighbours(values: Tensor, factor: float) -> Tensor:
        rows = tf.reshape(values, [-1, 1, op.size("input_image", 3), 1])
        window = np.full([1, 2 * op.attrs["depth_radius"] + 1, 1, 1], factor, "float32")
        return tf.reshape(tf.nn.conv2d(rows, window, 1, "SAME"), tf.shape(values))

    alpha, beta = op.attrs["alpha"], op.attrs["beta"]
    norm = sum_of_neighbours(tf.square(x), alpha) + op.attrs["bias"]
    return gradient * tf.pow(norm, -beta) - x * sum_of_neighbours(gradient * y / norm, 2 * alpha * beta)

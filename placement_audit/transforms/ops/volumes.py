"""Convolution and pooling in three dimensions, from those in two."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from placement_audit.compat.lazy import Tensor, np, tf
from placement_audit.transforms.cases import Case, Draw
from placement_audit.transforms.op import Op, Refusal
from placement_audit.transforms.ops.building_blocks import (
    Size,
    as_indices,
    concat,
    elements_of,
    in_float32,
    pad,
    pad_axis,
    require_floats,
    run,
    sizes,
    slice_axis,
    where,
    widen,
    window_layout,
)
from placement_audit.transforms.registry import op_rewrite

MAX_FILTER_DEPTH = 16
MAX_OVERLAP = 8  # the pooling windows that hold one element
_TIE = 1e-5  # TensorFlow's CPU kernel gives the gradient to every element this close to the maximum


def _require_channels_last(op: Op) -> None:
    require_floats(op)
    if op.attrs["data_format"] != "NDHWC":
        raise Refusal("its channels come first, which TensorFlow's CPU kernel rejects too")
    if any(op.attrs.get(name, (1,))[axis] != 1 for name in ("ksize", "strides") for axis in (0, -1)):
        raise Refusal("it steps or pools across the batch or the channels")


def _check_convolution(op: Op) -> None:
    _require_channels_last(op)
    if set(op.attrs["dilations"]) != {1}:
        raise Refusal("it is dilated, which TensorFlow's CPU kernel rejects too")


def _as_images(x: Tensor) -> Tensor:
    batch, depth, *rest = sizes(x, 5)
    return tf.reshape(x, [batch * depth, *rest])


class _Convolution:
    """The planes that a filter covers become channels, so that one 2-D convolution does all the sums."""

    def __init__(self, op: Op, input_shape: Sequence[Size], filter_shape: Sequence[Size]) -> None:
        self.batch, self.depth, self.height, self.width, self.channels = input_shape
        self.planes, rows, columns, inputs, self.filters = filter_shape
        if not isinstance(self.planes, int) or self.planes > MAX_FILTER_DEPTH:
            raise Refusal(f"its filter's depth is unknown, or above {MAX_FILTER_DEPTH}")
        self.groups, self.inputs = self.channels // inputs, inputs
        self.stride, padding = op.attrs["strides"][1], op.attrs["padding"]
        steps = zip(op.attrs["strides"][1:4], filter_shape, strict=False)
        if padding == "SAME" and any(isinstance(size, int) and step > size + 1 for step, size in steps):
            raise Refusal("its stride is 2 or more above the filter's size, where the CPU's kernel shifts the input")
        self.count, self.before, self.after = window_layout(self.depth, self.planes, self.stride, padding)
        self.flat_filter_shape = [rows, columns, self.planes * inputs, self.filters]
        self.image_shape = [self.batch * self.count, self.height, self.width, self.planes * self.channels]

    def images(self, x: Tensor) -> Tensor:
        padded = pad_axis(tf.reshape(x, self.by_group(self.depth, self.inputs)), 1, self.before, self.after)
        span = self.count * self.stride
        planes = [slice_axis(padded, 1, i, i + span, self.stride) for i in range(self.planes)]
        return tf.reshape(concat(planes, 4), self.image_shape)

    def by_group(self, depth: Size, channels: Size) -> list[Size]:
        """A shape in which each group counts as a column, so that its planes stay together."""
        return [self.batch, depth, self.height, self.width * self.groups, channels]

    def flat_filter(self, weights: Tensor) -> Tensor:
        return tf.reshape(tf.transpose(weights, [1, 2, 0, 3, 4]), self.flat_filter_shape)

    def in_two_dimensions(self, op: Op, **inputs: Tensor) -> Tensor:
        """Run the op's 2-D counterpart."""
        options = {"strides": [1, *op.attrs["strides"][2:]], "padding": op.attrs["padding"]}
        options |= {"input_sizes": self.image_shape, "filter_sizes": self.flat_filter_shape}
        return run(op.type.replace("3D", "2D").removesuffix("V2"), options, **inputs)


def _output_shape(shape: Sequence[int], window: Sequence[int], attrs: dict[str, Any]) -> list[int]:
    layouts = zip(shape[1:4], window, attrs["strides"][1:4], strict=True)
    return [shape[0], *(window_layout(*layout, attrs["padding"])[0] for layout in layouts)]


def _geometry(draw: Draw) -> tuple[list[int], list[int], dict[str, Any]]:
    shape = [draw.batch(), *(draw.integer(3, 6) for _ in range(3)), draw.integer(1, 3)]
    window = [draw.integer(1, 3) for _ in range(3)]
    strides = [1, *(draw.integer(1, size + 1) for size in window), 1]
    return shape, window, {"strides": strides, "padding": draw.choice("SAME", "VALID")}


def _convolution_case(draw: Draw) -> Case:
    shape, window, attrs = _geometry(draw)
    plain = "Filter" in draw.op and draw.mode == "non-finite"  # see `differs`
    x, weights = draw.summands(shape, 1, plain=plain), draw.summands([*window, shape[4], 2], 1, plain=True)
    gradient = draw.summands([*_output_shape(shape, window, attrs), 2], 1, plain="Filter" in draw.op)
    shapes = {"input_sizes": np.array(shape, "int32"), "filter_sizes": np.array(weights.shape, "int32")}
    # As an attr the filter is not fed, so that its shape is known, like a variable's.
    return Case({"input": x, "out_backprop": gradient, **shapes}, {**attrs, "filter": weights})


_CONVOLUTION: dict[str, Any] = {
    "title": "compute {op} with one 2-D convolution",
    "bound": f"a filter {MAX_FILTER_DEPTH} deep",
    "cases": _convolution_case,
    "check": _check_convolution,
    "differs": "a gradient that is NaN on the CPU, which multiplies an infinity or NaN by the padding, can be finite",
}


@op_rewrite("Conv3D", **_CONVOLUTION)
def convolve(op: Op, x: Tensor, weights: Tensor) -> Tensor:
    layout = _Convolution(op, sizes(x, 5), sizes(weights, 5))
    y = layout.in_two_dimensions(op, input=layout.images(x), filter=layout.flat_filter(weights))
    return tf.reshape(y, [layout.batch, layout.count, *sizes(y)[1:]])


@op_rewrite("Conv3DBackpropFilterV2", **_CONVOLUTION)
def filter_gradient(op: Op, x: Tensor, filter_sizes: Tensor, gradient: Tensor) -> Tensor:
    planes, rows, columns, inputs, filters = shape = elements_of(op, "filter_sizes", filter_sizes, 5)
    layout = _Convolution(op, sizes(x, 5), shape)
    flat = layout.in_two_dimensions(op, input=layout.images(x), out_backprop=_as_images(gradient))
    return tf.transpose(tf.reshape(flat, [rows, columns, planes, inputs, filters]), [2, 0, 1, 3, 4])


@op_rewrite("Conv3DBackpropInputV2", **_CONVOLUTION)
def input_gradient(op: Op, input_sizes: Tensor, weights: Tensor, gradient: Tensor) -> Tensor:
    shape = elements_of(op, "input_sizes", input_sizes, 5)
    layout = _Convolution(op, shape, sizes(weights, 5))
    flat = layout.in_two_dimensions(op, filter=layout.flat_filter(weights), out_backprop=_as_images(gradient))
    parts = tf.split(
        widen(tf.reshape(flat, layout.by_group(layout.count, layout.planes * layout.inputs))), layout.planes, 4
    )
    padded = layout.by_group(layout.before + layout.depth + layout.after, layout.inputs)
    span = layout.count * layout.stride
    placed = [
        tf.raw_ops.StridedSliceGrad(
            shape=padded, begin=[0, i], end=[0, i + span], strides=[1, layout.stride], dy=part, end_mask=1
        )
        for i, part in enumerate(parts)
    ]
    summed = slice_axis(tf.add_n(placed), 1, layout.before, layout.before + layout.depth)
    return tf.cast(tf.reshape(summed, shape), op.dtype)


def _pooling_case(draw: Draw) -> Case:
    shape, window, attrs = _geometry(draw)
    attrs["ksize"] = [1, *window, 1]
    x, gradient = draw.summands(shape), draw.summands([*_output_shape(shape, window, attrs), shape[4]])
    if draw.op == "MaxPool3DGrad":
        x = np.round(draw.floats(shape, plain=True))  # with ties
        y = tf.raw_ops.MaxPool3D(input=x.astype("float32"), **attrs).numpy().astype(x.dtype)
        return Case({"orig_input": x, "orig_output": y, "grad": gradient}, attrs)
    x = draw.comparable(shape) if draw.op == "MaxPool3D" else x
    return Case({"input": x, "orig_input_shape": np.array(shape, "int32"), "grad": gradient}, attrs)


def _pooling_options(op: Op) -> tuple[dict[str, Any], dict[str, Any]]:
    """The attrs of a pooling within each plane, and of one across the planes."""
    window, strides, padding = op.attrs["ksize"], op.attrs["strides"], op.attrs["padding"]
    within = {"ksize": [1, *window[2:]], "strides": [1, *strides[2:]], "padding": padding}
    return within, {"ksize": [1, window[1], 1, 1], "strides": [1, strides[1], 1, 1], "padding": padding}


_POOLING: dict[str, Any] = {"cases": _pooling_case, "check": _require_channels_last, "dtypes": ("float32", "bfloat16")}


@op_rewrite("MaxPool3D", "AvgPool3D", title="pool within planes, then across them", **_POOLING)
def pool(op: Op, x: Tensor) -> Tensor:
    within, across = _pooling_options(op)
    pool_images = tf.nn.max_pool2d if op.type == "MaxPool3D" else tf.nn.avg_pool2d
    batch, depth = sizes(x, 5)[:2]
    planes = pool_images(_as_images(x if op.type == "MaxPool3D" else widen(x)), **within)
    _, rows, columns, channels = sizes(planes)
    y = pool_images(tf.reshape(planes, [batch, depth, rows * columns, channels]), **across)
    return tf.cast(tf.reshape(y, [batch, sizes(y)[1], rows, columns, channels]), op.dtype)


@op_rewrite("AvgPool3DGrad", title="spread the gradient across planes, then within them", **_POOLING)
@in_float32
def average_pool_gradient(op: Op, input_shape: Tensor, gradient: Tensor) -> Tensor:
    within, across = _pooling_options(op)
    batch, depth, height, width, channels = shape = elements_of(op, "orig_input_shape", input_shape, 5)
    _, count, rows, columns, _ = sizes(gradient, 5)
    gradient = tf.reshape(gradient, [batch, count, rows * columns, channels])
    planes = tf.raw_ops.AvgPoolGrad(orig_input_shape=[batch, depth, rows * columns, channels], grad=gradient, **across)
    planes = tf.reshape(planes, [batch * depth, rows, columns, channels])
    images = tf.raw_ops.AvgPoolGrad(orig_input_shape=[batch * depth, height, width, channels], grad=planes, **within)
    return tf.reshape(images, shape)


def _covering_windows(size: int, width: int, stride: int, padding: str) -> list[Tensor]:
    """For each element of an axis: the last window that holds it, the one before, and so on. Past the end if none."""
    count, before, _ = window_layout(size, width, stride, padding)
    place = np.arange(size) + before
    candidates = [place // stride - back for back in range(math.ceil(width / stride))]
    return [as_indices(np.where((w >= 0) & (w < count) & (place < w * stride + width), w, count)) for w in candidates]


@op_rewrite(
    "MaxPool3DGrad",
    title="give each window's gradient to the elements that equal its maximum",
    bound=f"{MAX_OVERLAP} windows over one element",
    **_POOLING,
)
@in_float32
def max_pool_gradient(op: Op, x: Tensor, y: Tensor, gradient: Tensor) -> Tensor:
    """MaxPoolGrad would give it to the first of equal elements alone, and so train differently on flat regions."""
    layouts = [(op.size("orig_input", axis), op.attrs["ksize"][axis], op.attrs["strides"][axis]) for axis in (1, 2, 3)]
    covering = [_covering_windows(*layout, op.attrs["padding"]) for layout in layouts]
    if math.prod(map(len, covering)) > MAX_OVERLAP:
        raise Refusal(f"more than {MAX_OVERLAP} windows overlap")
    spare = [[0, 0], [0, 1], [0, 1], [0, 1], [0, 0]]  # a window with no gradient
    shares, padded = [], (pad(y, spare), pad(gradient, spare))
    for indices in itertools.product(*covering):
        maximum, share = padded
        for axis, index in enumerate(indices, 1):
            maximum, share = tf.gather(maximum, index, axis=axis), tf.gather(share, index, axis=axis)
        shares.append(where(tf.abs(x - maximum) < _TIE, share, 0.0))
    return tf.add_n(shares)

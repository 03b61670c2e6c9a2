"""Grouped 2-D convolution and its gradients, as a depthwise convolution or as one convolution for each group.

Keras leaves groups to XLA. Without it they would reach the plugin's kernels, whose fused form drops them.
"""

from __future__ import annotations

import functools
from typing import Any

from placement_audit.compat.lazy import Tensor, np, tf
from placement_audit.transforms.cases import Case, Draw
from placement_audit.transforms.op import Op, Refusal
from placement_audit.transforms.ops.building_blocks import arguments_of, run, where
from placement_audit.transforms.registry import op_rewrite

MAX_GROUPS = 64


def _shapes(op: Op) -> tuple[Any, Any]:
    """Of the convolution's input and filter, each empty if unknown."""

    def known(name: str) -> Any:
        if name in op.inputs:
            return op.shape(name) or ()
        sizes, shape = op.value(f"{name}_sizes"), op.outputs[0].shape
        return sizes if sizes and len(sizes) == 4 and (shape is None or sizes[3] is not None) else shape or ()

    return known("input"), known("filter")


def groups_of(op: Op) -> int:
    """1 if the widths are unknown: nothing asks for groups without knowing both."""
    image, kernel = _shapes(op)
    channels = image[op.attrs["data_format"].index("C")] if image else None
    return int(channels // kernel[2]) if channels and kernel and kernel[2] else 1


def _depthwise_strides(op: Op) -> list[int] | None:
    """None unless a depthwise convolution can do it. That needs equal strides, and has no dilation on the CPU."""
    (image, kernel), attrs = _shapes(op), op.attrs
    height, width = map(attrs["data_format"].index, "HW")
    strides = list(attrs["strides"])
    if image[height] == kernel[0] == 1 and attrs["padding"] != "EXPLICIT":  # a 1-D convolution
        strides[height] = strides[width]
    if kernel[2] != 1 or None in kernel or strides[height] != strides[width] or max(attrs["dilations"]) > 1:
        return None
    return strides


def _check(op: Op) -> None:
    if _depthwise_strides(op) is None and groups_of(op) > MAX_GROUPS:
        raise Refusal(f"it has {groups_of(op)} groups, and the limit is {MAX_GROUPS}")


def _case(draw: Draw) -> Case:
    groups, width, outputs, stride = draw.integer(2, 3), draw.integer(1, 2), draw.integer(1, 2), draw.integer(1, 2)
    image = (draw.batch(), draw.choice(1, 5), 6, groups * width)
    kernel = (min(image[1], 2), 3, width, groups * outputs)
    strides = [1, draw.choice(1, stride), stride, 1]
    inputs = {"input": draw.summands(image), "filter": draw.summands(kernel, plain=True)}
    inputs |= {f"{name}_sizes": np.array(value.shape, "int32") for name, value in inputs.items()}
    inputs["out_backprop"] = draw.summands((image[0], -(-image[1] // strides[1]), 6 // stride, kernel[3]))
    return Case(inputs, {"strides": strides, "padding": "SAME"})


def _as_depthwise(op: Op, given: dict[str, Any], strides: list[int]) -> Tensor:
    kernel, groups = _shapes(op)[1], groups_of(op)
    op_type, shape = op.type.replace("Conv2D", "DepthwiseConv2dNative"), [*kernel[:2], groups, kernel[3] // groups]
    if "filter" in given:
        return run(op_type, given, strides=strides, filter=tf.reshape(given["filter"], shape))
    gradient = given["out_backprop"]
    total = tf.reshape(run(op_type, given, strides=strides, filter_sizes=shape), kernel)
    # For an empty batch, that kernel leaves its result unwritten.
    return total if gradient.shape.num_elements() else where(tf.size(gradient) > 0, total, 0.0)


def convolve(op: Op, *tensors: Tensor) -> Tensor:
    given, groups, channels = arguments_of(op, tensors), groups_of(op), op.attrs["data_format"].index("C")
    if strides := _depthwise_strides(op):
        return _as_depthwise(op, given, strides)
    parts = []
    for name in op.inputs:
        axis = 3 if name.startswith("filter") else channels
        if name.endswith("_sizes"):
            parts.append([given[name] // [groups if i == axis else 1 for i in range(4)]] * groups)
        else:
            parts.append(tf.split(given[name], groups, axis))
    results = [run(op.type, arguments_of(op, part)) for part in zip(*parts, strict=True)]
    return tf.concat(results, channels if "filter" in given else 3)


def _by_xla(op_type: str, **arguments: Any) -> Tensor:
    """The CPU has no kernel for the gradients."""
    return tf.function(lambda: run(op_type, arguments), jit_compile=True, autograph=False)()


for _op_type in ("Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter"):
    op_rewrite(
        _op_type,
        title="compute a grouped convolution as a depthwise one, or group by group",
        bound=f"{MAX_GROUPS} groups",
        cases=_case,
        fixes="crash",
        defects=("fused-conv-groups",),
        needed=lambda op: groups_of(op) > 1,
        check=_check,
        reference=functools.partial(_by_xla, _op_type),
        dtypes=("float32",),
        differs="a result that is infinite on the CPU can be NaN, or the reverse",
    )(convolve)

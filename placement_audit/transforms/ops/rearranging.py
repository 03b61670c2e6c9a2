"""Ops that only move elements: stacking, reversing, rolling, and the blocks and patches of convolutions."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

from placement_audit.compat.lazy import Tensor, np, tf
from placement_audit.transforms.cases import Case, Draw
from placement_audit.transforms.op import Op, Refusal, is_known
from placement_audit.transforms.ops.building_blocks import (
    Size,
    as_indices,
    concat,
    elements_of,
    larger,
    pad,
    pad_axis,
    positions,
    sizes,
    slice_axis,
    window_layout,
)
from placement_audit.transforms.registry import op_rewrite

MAX_RANK = 8  # of the plugin's Pad and Slice


def _stack_case(draw: Draw) -> Case:
    shape, count = draw.shape(0, 3), draw.integer(1, 4)
    values, axis = [draw.floats(shape) for _ in range(count)], draw.integer(-len(shape) - 1, len(shape))
    return Case({"values": values, "value": np.stack(values, axis)}, {"num": count, "axis": axis})


_stacking = functools.partial(op_rewrite, cases=_stack_case, uses_shapes=False)


@_stacking("Pack", title="stack by concatenating")
def pack(op: Op, values: list[Tensor]) -> Tensor:
    return concat([tf.expand_dims(value, op.attrs["axis"]) for value in values], op.attrs["axis"])


@_stacking("Unpack", title="unstack by splitting")
def unpack(op: Op, x: Tensor) -> list[Tensor]:
    count, axis = op.attrs["num"], op.attrs["axis"]
    return [tf.squeeze(part, axis) for part in tf.split(x, count, axis)] if count else []


def _reverse_case(draw: Draw) -> Case:
    shape = draw.shape()
    axes = [axis - draw.choice(0, len(shape)) for axis in range(len(shape)) if draw.flag()]
    return Case({"tensor": draw.floats(shape), "axis": np.array(axes, "int32")}, fed=draw.choice((), ("axis",)))


@op_rewrite("ReverseV2", title="reverse with a strided slice", cases=_reverse_case)
def reverse(op: Op, x: Tensor, given: Tensor) -> Tensor:
    rank = len(op.dims("tensor"))
    if not is_known(op.value("axis")):  # as in the gradient of Keras 2's backward LSTM
        is_named = tf.equal(tf.cast(given, tf.int32)[:, None] % max(rank, 1), tf.range(rank))
        strides, whole = 1 - 2 * tf.reduce_sum(tf.cast(is_named, tf.int32), 0), 2**rank - 1
        return tf.strided_slice(x, [0] * rank, [0] * rank, strides, whole, whole) if rank else x
    axes = {axis % rank for axis in op.constant("axis")}
    return x[tuple(slice(None, None, -1 if axis in axes else None) for axis in range(rank))] if axes else x


def _roll_case(draw: Draw) -> Case:
    shape, count = draw.shape(), draw.choice((), (1,), (3,))
    axes = draw.integers(count, -len(shape), len(shape) - 1)
    inputs = {"input": draw.floats(shape), "shift": draw.integers(count, -7, 7), "axis": axes}
    return Case(inputs, fed=draw.choice((), ("shift",)))


@op_rewrite(
    "Roll",
    title="roll by slicing and concatenating",
    cases=_roll_case,
)
def roll(op: Op, x: Tensor, shift: Tensor, _: Tensor) -> Tensor:
    shape, axes = sizes(x), [axis % len(op.dims("input")) for axis in tf.nest.flatten(op.constant("axis"))]
    for axis, steps in zip(axes, elements_of(op, "shift", shift, len(axes)), strict=True):
        cut = -steps % larger(shape[axis], 1)
        x = tf.concat([slice_axis(x, axis, cut, None), slice_axis(x, axis, None, cut)], axis)
    return x


def _interleave(first: Iterable[Size], second: Iterable[Size]) -> list[Size]:
    return [item for pair in zip(first, second, strict=True) for item in pair]


def _blocks(op: Op) -> tuple[int, ...]:
    blocks: tuple[int, ...] = op.constant("block_shape")
    if len(op.dims("input")) + len(blocks) > MAX_RANK:
        raise Refusal(f"it would need a tensor of more than {MAX_RANK} dimensions")
    return blocks


def _block_case(draw: Draw) -> Case:
    rank = draw.integer(1, 3)
    blocks, coarse = draw.integers([rank], 1, 3), draw.integers([rank], 2, 4)
    margins = draw.integers([rank, 2], 0, 1) * (blocks[:, None] - 1)
    if draw.op == "SpaceToBatchND":
        name, shape = "paddings", [draw.batch(), *(coarse * blocks - margins.sum(1)), 2]
    else:
        name, shape = "crops", [draw.batch() * blocks.prod(), *coarse, 2]
    return Case({"input": draw.floats(shape), "block_shape": blocks, name: margins}, fed=draw.choice((), (name,)))


_DILATION = f"{MAX_RANK} dimensions, blocks included"


@op_rewrite("SpaceToBatchND", title="dilate by padding and transposing", bound=_DILATION, cases=_block_case)
def space_to_batch(op: Op, x: Tensor, _: Tensor, paddings: Tensor) -> Tensor:
    blocks = _blocks(op)
    rank, margins = len(blocks), elements_of(op, "paddings", paddings, 2 * len(blocks))
    untouched = [[0, 0]] * (x.shape.rank - rank - 1)
    x = pad(x, [[0, 0], *(margins[2 * axis : 2 * axis + 2] for axis in range(rank)), *untouched])
    batch, *shape = sizes(x)
    coarse, rest = [size // block for size, block in zip(shape, blocks, strict=False)], shape[rank:]
    x = tf.reshape(x, [batch, *_interleave(coarse, blocks), *rest])
    order = [*range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank, 2), *range(2 * rank + 1, x.shape.rank)]
    return tf.reshape(tf.transpose(x, order), [batch * math.prod(blocks), *coarse, *rest])


@op_rewrite("BatchToSpaceND", title="undo a dilation by transposing and slicing", bound=_DILATION, cases=_block_case)
def batch_to_space(op: Op, x: Tensor, _: Tensor, crops: Tensor) -> Tensor:
    blocks = _blocks(op)
    rank, margins = len(blocks), elements_of(op, "crops", crops, 2 * len(blocks))
    stacked, *shape = sizes(x)
    batch = stacked // math.prod(blocks)
    x = tf.reshape(x, [*blocks, batch, *shape])
    order = [rank, *_interleave(range(rank + 1, 2 * rank + 1), range(rank)), *range(2 * rank + 1, x.shape.rank)]
    fine = [size * block for size, block in zip(shape, blocks, strict=False)]
    x = tf.reshape(tf.transpose(x, order), [batch, *fine, *shape[rank:]])
    kept = [slice(margins[2 * axis], size - margins[2 * axis + 1]) for axis, size in enumerate(fine)]
    return x[(slice(None), *kept)]


def _patch_case(draw: Draw) -> Case:
    rank = 2 if draw.op == "ExtractImagePatches" else 3
    attrs = {name: [1, *(draw.integer(1, 3) for _ in range(rank)), 1] for name in ("ksizes", "strides", "rates")}
    x = draw.floats([draw.batch(), *draw.integers([rank], 7, 9), 2])
    return Case({"images": x, "input": x}, {**attrs, "padding": draw.choice("SAME", "VALID")})


@op_rewrite(
    "ExtractImagePatches",
    "ExtractVolumePatches",
    title="extract patches with one gather for each axis",
    cases=_patch_case,
)
def extract_patches(op: Op, x: Tensor) -> Tensor:
    widths, strides = op.attrs["ksizes"], op.attrs["strides"]
    rank, rates = len(widths) - 2, op.attrs.get("rates", [1] * len(widths))
    x = tf.ensure_shape(x, [None] * (rank + 2))
    for axis in range(rank, 0, -1):  # each becomes two: the windows, and the places in each
        span = (widths[axis] - 1) * rates[axis] + 1
        count, before, after = window_layout(sizes(x)[axis], span, strides[axis], op.attrs["padding"])
        starts = np.arange(count) if isinstance(count, int) else positions(count)
        places = starts[:, None] * strides[axis] + np.arange(0, span, rates[axis])
        x = tf.gather(pad_axis(x, axis, before, after), as_indices(places), axis=axis)
    x = tf.transpose(x, [0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), 2 * rank + 1])
    shape = sizes(x)
    return tf.reshape(x, [*shape[: rank + 1], math.prod(shape[rank + 1 :])])

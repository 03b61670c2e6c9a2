"""Ops on a variable that the GPU lacks, and ops that are tied to one. Neither can fall back to the CPU."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from placement_audit.compat.lazy import Tensor, np, tf
from placement_audit.compat.types import DType
from placement_audit.transforms.cases import Case, Draw
from placement_audit.transforms.op import Op
from placement_audit.transforms.ops.building_blocks import crash_rewrite, points_within, run, widen, within
from placement_audit.transforms.registry import function_rewrite, op_rewrite

if TYPE_CHECKING:
    from placement_audit.transforms.engine.body import Body


def _read(handle: Tensor, dtype: DType) -> Tensor:
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)


def _assign(handle: Tensor, value: Tensor) -> None:
    tf.raw_ops.AssignVariableOp(resource=handle, value=value)


def _gather_case(draw: Draw) -> Case:
    table = draw.floats((3, 4, draw.integer(2, 3)))
    indices = draw.integers((3, draw.batch(), 2), 0, 2, draw.choice("int32", "int64"))
    return Case({"resource": table, "indices": indices}, {"dtype": draw.dtype, "batch_dims": 1}, fed=("indices",))


@crash_rewrite(
    "ResourceGather",
    "ResourceGatherNd",
    title="read the variable, and gather from its value",
    cases=_gather_case,
    defects=("gather-batch-dims",),
)
def gather(op: Op, resource: Tensor, indices: Tensor) -> Tensor:
    table = _read(resource, op.attrs["dtype"])
    if op.type == "ResourceGatherNd":
        return tf.raw_ops.GatherNd(params=table, indices=points_within(indices, tf.shape(table)))
    axis = op.attrs["batch_dims"]
    return tf.raw_ops.GatherV2(params=table, indices=within(indices, tf.shape(table)[axis]), axis=axis, batch_dims=axis)


def _scatter_case(draw: Draw) -> Case:
    count, is_nd = draw.batch(), "Nd" in draw.op
    # The order of repeated updates is not defined, so only sums get repeats.
    indices = draw.rng.permutation(5)[:count] if "Update" in draw.op else draw.integers([count], 0, 2)
    table = draw.floats((5, 3), plain=True)
    inputs = {"ref": table, "resource": table, "indices": indices[:, None] if is_nd else indices}
    return Case({**inputs, "updates": draw.floats((count, 3))}, fed=("indices",))


@crash_rewrite(
    *(f"ResourceScatter{form}{kind}" for form in ("", "Nd") for kind in ("Update", "Add", "Sub")),
    title="read the variable, scatter into its value, and assign it",
    cases=_scatter_case,
    dtypes=("float16",),
)
def scatter(op: Op, resource: Tensor, indices: Tensor, updates: Tensor) -> None:
    value = _read(resource, updates.dtype)
    if "Nd" not in op.type:  # which also takes one scalar for all the rows
        updates = tf.broadcast_to(updates, tf.concat([tf.shape(indices), tf.shape(value)[1:]], 0))
        indices = tf.expand_dims(indices, -1)
    indices = points_within(indices, tf.shape(value))
    kind = op.type.removeprefix("ResourceScatter").removeprefix("Nd")
    result = run(f"TensorScatter{kind}", {"tensor": widen(value), "indices": indices, "updates": widen(updates)})
    _assign(resource, tf.cast(result, value.dtype))


def _slice_case(draw: Draw) -> Case:
    begin, stride = draw.integer(0, 2), draw.integer(1, 2)
    end = begin + draw.batch()
    bounds = {"begin": [begin, 1], "end": [end, 2], "strides": [stride, 1]}
    value = draw.floats([len(range(begin, end, stride)), 2])
    inputs = {"ref": draw.floats((6, 3, 2)), **{name: np.array(x, "int32") for name, x in bounds.items()}}
    return Case({**inputs, "value": value}, {"shrink_axis_mask": 2}, fed=("begin",))


@crash_rewrite(
    "ResourceStridedSliceAssign",
    title="read the variable, select between it and the padded slice, and assign it",
    cases=_slice_case,
)
def assign_slice(op: Op, ref: Tensor, begin: Tensor, end: Tensor, strides: Tensor, value: Tensor) -> None:
    old = _read(ref, value.dtype)
    where = {**op.attrs, "begin": begin, "end": end, "strides": strides}
    size = tf.shape(run("StridedSlice", where, input=old))

    def padded(part: Tensor) -> Tensor:
        return run("StridedSliceGrad", where, shape=tf.shape(old, begin.dtype), dy=tf.broadcast_to(part, size))

    _assign(ref, tf.where(padded(1.0) > 0, padded(value), old))


def _segment_case(draw: Draw) -> Case:
    shape, segments = draw.shape(2, 3), draw.integer(1, 4)
    ids = draw.integers(shape[: draw.integer(1, 2)], -1, segments - 1, draw.choice("int32", "int64"))
    inputs = {"data": draw.summands(shape), "segment_ids": ids, "num_segments": np.int32(segments)}
    return Case(inputs, fed=("segment_ids",))


@op_rewrite(
    "UnsortedSegmentSum",
    title="sum the segments with ScatterNd, in float32",
    cases=_segment_case,
    dtypes=("float16", "bfloat16"),
    uses_shapes=False,
    differs="a 16-bit sum is rounded once, so one that overflows on the CPU can be finite",
)
def segment_sum(op: Op, data: Tensor, segment_ids: Tensor, num_segments: Tensor) -> Tensor:
    count = tf.reshape(tf.cast(num_segments, "int32"), [1])
    ids = tf.cast(within(segment_ids, num_segments, lowest=tf.int64.min), "int32")
    rows = tf.expand_dims(tf.maximum(ids, -1) + 1, -1)  # a negative id drops its data, here into an extra first row
    shape = tf.concat([count + 1, tf.shape(data)[tf.rank(ids) :]], 0)
    return tf.cast(tf.scatter_nd(rows, widen(data), shape)[1:], data.dtype)


def _tied_to_a_variable(draw: Draw) -> tuple[Any, ...]:
    """As Keras 2's optimizers make the ids of a sparse update distinct."""
    table = tf.Variable(draw.floats((5, 2), plain=True))

    def update(ids: Tensor) -> Tensor:
        value = _read(table.handle, table.dtype)
        with tf.compat.v1.colocate_with(value):
            distinct = tf.unique_with_counts(ids).y
        return tf.gather(value, distinct)

    return update, [draw.integers([2 * draw.batch()], 0, 4)]


@function_rewrite(
    "colocation",
    stage="after",
    fixes="crash",
    ops=("Unique",),
    title="let an op with no GPU kernel leave the device of the variable that it is colocated with but does not use",
    example=_tied_to_a_variable,
)
def release(body: Body) -> None:
    for node in body.nodes.values() if body.selected else ():
        if "_class" in node.attr and not body.has_kernel(node) and not body.is_pinned(node):
            dtypes = {body.dtype(tensor) for tensor in (*body.inputs(node), *body.outputs(node))}
            if "resource" not in dtypes and not body.is_function(node.op):
                del node.attr["_class"]
                node.ClearField("device")
                body.applied(node)

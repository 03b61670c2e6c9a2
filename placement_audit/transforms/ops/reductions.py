"""The positions of extremes, buckets, checks for NaN, and sums by index."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from placement_audit.compat.lazy import Tensor, np, tf
from placement_audit.transforms.cases import Case, Draw
from placement_audit.transforms.op import Op, Refusal
from placement_audit.transforms.ops.building_blocks import in_float32, run, sizes, widen, within
from placement_audit.transforms.registry import FLOATS, function_rewrite, op_rewrite

if TYPE_CHECKING:
    from placement_audit.transforms.engine.body import Body

MAX_BOUNDARIES = 1024
_TESTS_OF_FLOATS = ("IsFinite", "IsInf", "IsNan")


def _extreme_case(draw: Draw) -> Case:
    shape = (*draw.shape(1, 2), draw.integer(1, 6))
    return Case({"input": draw.comparable(shape), "dimension": np.array(-1, draw.choice("int32", "int64"))})


@op_rewrite(
    "ArgMax",
    "ArgMin",
    title="run {op} in float32 with int32 positions",
    cases=_extreme_case,
    uses_shapes=False,
)
def position_of_extreme(op: Op, x: Tensor, axis: Tensor) -> Tensor:
    if not op.has_kernel(op.type, T="float32", Tidx="int32", output_type="int32"):
        raise Refusal(f"the GPU has no {op.type} for any dtype")
    found = run(op.type, {"input": widen(x), "dimension": tf.cast(axis, tf.int32), "output_type": tf.int32})
    return tf.cast(found, op.attrs["output_type"])


def _search_case(draw: Draw) -> Case:
    batch = draw.batch()
    rows = np.sort(np.round(draw.floats((batch, draw.integer(1, 6)), plain=True)))
    inputs = {"sorted_inputs": rows, "values": np.round(draw.floats((batch, 4))), "input": draw.floats(draw.shape())}
    return Case(inputs, {"boundaries": [-100.0, -1.0, 0.0, 0.0, 0.5, 1.0][draw.integer(0, 5) :]})


_SEARCH: dict[str, Any] = {
    "title": "count the boundaries on one side of each value",
    "bound": f"{MAX_BOUNDARIES:,} boundaries",
    "cases": _search_case,
}


def _require_few_boundaries(count: int) -> None:
    if count > MAX_BOUNDARIES:
        raise Refusal(f"it has {count:,} boundaries, and the limit is {MAX_BOUNDARIES:,}")


@op_rewrite("Bucketize", dtypes=("float32",), **_SEARCH)
def bucketize(op: Op, x: Tensor) -> Tensor:
    boundaries = op.attrs["boundaries"]
    _require_few_boundaries(len(boundaries))
    if list(boundaries) != sorted(boundaries) or any(map(math.isnan, boundaries)):
        raise Refusal("its boundaries are not sorted")
    above = tf.cast(tf.expand_dims(x, -1) < tf.constant(boundaries, x.dtype), tf.float32)  # NaN goes in the last bucket
    return tf.cast(len(boundaries) - tf.reduce_sum(above, -1), tf.int32)


@op_rewrite("LowerBound", "UpperBound", **_SEARCH)
def search_sorted(op: Op, boundaries: Tensor, values: Tensor) -> Tensor:
    count = op.size("sorted_inputs", -1)
    _require_few_boundaries(count)
    boundaries, values = tf.expand_dims(boundaries, 1), tf.expand_dims(values, 2)
    lower = op.type == "LowerBound"
    found = tf.reduce_sum(tf.cast(boundaries < values if lower else values < boundaries, tf.float32), 2)
    return tf.cast(found if lower else count - found, op.attrs["out_type"])


def _check_example(draw: Draw) -> tuple[Callable[..., Any], list[Any]]:
    def check(x: Tensor) -> list[Tensor]:
        return [tf.reduce_all(tf.math.is_finite(x)), tf.reduce_any(tf.math.is_nan(x), -1, keepdims=True)]

    return check, [draw.floats(draw.shape())]


def _reduce_booleans(x: Tensor, axes: Tensor, op_type: str, keep_dims: bool) -> Tensor:
    counted = tf.cast(x, tf.float32)
    count = tf.reduce_sum(1 - counted if op_type == "All" else counted, axes, keep_dims)
    return count < 0.5 if op_type == "All" else count > 0.5


@function_rewrite(
    "finite-checks",
    is_a_choice=True,
    triggers=_TESTS_OF_FLOATS,
    title="count the results of a test for NaN or infinity, as in loss scaling, so that only the answer leaves the GPU",
    example=_check_example,
)
def finite_checks(body: Body) -> None:
    """Other uses of All and Any check shapes and masks that are in host memory already."""
    for node in body.of_type("All", "Any"):
        test = body.producer(body.origin(node.input[0]))
        if test is None or test.op not in _TESTS_OF_FLOATS or body.is_pinned(node) or body.is_pinned(test):
            continue
        if not body.has_kernel(node) and body.dtype(test.input[0]) in FLOATS and body.shape(test.input[0]) != ():
            body.replace(node, _reduce_booleans, body.inputs(node), node.op, body.op(node).attrs["keep_dims"])
            body.applied(node)


# Sums by index, as in graph networks and sparse features. The CPU checks the indices, which the GPU does not.


def _segments_case(draw: Draw) -> Case:
    shape = draw.shape(1, 3)
    inputs = {"segment_ids": np.sort(draw.integers(shape[:1], 0, 3)), "indices": draw.integers(shape[:1], 0, 4)}
    data = draw.summands((5, *shape[1:]) if "Sparse" in draw.op else shape)
    return Case({"data": data, **inputs}, fed=("indices", "segment_ids"))


_segments = functools.partial(op_rewrite, family="segments", cases=_segments_case)


@_segments("SegmentSum", "SegmentMean", title="compute {op} with UnsortedSegmentSum")
@in_float32
def sorted_segments(op: Op, rows: Tensor, ids: Tensor) -> Tensor:
    with tf.device("CPU"):
        members = tf.raw_ops.SegmentSum(data=tf.ones_like(ids, tf.int32), segment_ids=ids)  # raises for bad ids
        count, divisors = tf.size(members), tf.cast(tf.maximum(members, 1), tf.float32)
        divisors = tf.reshape(tf.sqrt(divisors) if "SqrtN" in op.type else divisors, [-1, *[1] * len(sizes(rows)[1:])])
    total = tf.math.unsorted_segment_sum(rows, ids, count)
    return total if "Sum" in op.type else total / divisors


@_segments(
    "SparseSegmentSum",
    "SparseSegmentMean",
    "SparseSegmentSqrtN",
    title="compute {op} with a gather and UnsortedSegmentSum",
)
@in_float32
def gathered_segments(op: Op, table: Tensor, indices: Tensor, ids: Tensor) -> Tensor:
    return sorted_segments(op, tf.gather(table, within(indices, tf.shape(table)[0])), ids)


def _sparse_product_case(draw: Draw) -> Case:
    rows, inner, columns = (draw.integer(2, 4) for _ in range(3))
    adjoint_a, adjoint_b = draw.flag(), draw.flag()
    shape = (inner, rows) if adjoint_a else (rows, inner)
    indices = np.argwhere(draw.rng.random(shape) < (0.6 if draw.batch() else 0))
    dense = draw.summands((columns, inner) if adjoint_b else (inner, columns))
    inputs = {"a_indices": indices, "a_values": draw.summands([len(indices)]), "a_shape": np.array(shape), "b": dense}
    return Case(inputs, {"adjoint_a": adjoint_a, "adjoint_b": adjoint_b}, fed=("a_indices",))


@_segments(
    "SparseTensorDenseMatMul",
    title="multiply by a sparse matrix with a gather and UnsortedSegmentSum",
    cases=_sparse_product_case,
)
@in_float32
def sparse_product(op: Op, indices: Tensor, values: Tensor, shape: Tensor, dense: Tensor) -> Tensor:
    outer, dense = int(op.attrs["adjoint_a"]), tf.transpose(dense, [1, 0]) if op.attrs["adjoint_b"] else dense
    inner = tf.shape(dense, tf.int64)[0]
    with tf.device("CPU"):
        # Where the inner sizes differ, no index is in range.
        indices = within(indices, tf.where(tf.equal(shape[1 - outer], inner), shape, 0))
        rows, columns, count = indices[:, outer], indices[:, 1 - outer], shape[outer]
    return tf.math.unsorted_segment_sum(tf.gather(dense, columns) * values[:, None], rows, count)

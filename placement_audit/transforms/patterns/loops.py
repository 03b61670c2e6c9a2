"""Loops over a sequence: recurrent layers that cannot use the fused kernel, `tf.map_fn` and `tf.scan`.

A Mac's TensorFlow reads from a TensorList on the CPU alone, so such a loop leaves the GPU on every turn. A loop in
Python, as in Keras 3's TimeDistributed, leaves a slice for each step, whose gradient is as large as the whole sequence.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from placement_audit.compat.lazy import Tensor, tf
from placement_audit.compat.types import Proto
from placement_audit.graph.op_facts import CALLS
from placement_audit.support.iterables import grouped
from placement_audit.transforms.cases import Draw
from placement_audit.transforms.registry import FLOATS, function_rewrite

if TYPE_CHECKING:
    from placement_audit.transforms.engine.body import Body

MAX_STEPS = 512
MAX_NODES = 60_000  # that unrolling adds to one function
_FEWEST_STEPS = 4  # with fewer, a slice is a channel or a half, and there is nothing to gain


def _example(draw: Draw) -> tuple[Callable[..., Any], list[Any]]:
    steps, reverse = draw.integer(1, 5), draw.flag()

    def recur(series: Tensor, mask: Tensor, weights: Tensor) -> list[Tensor]:
        def cell(state: Tensor, given: tuple[Tensor, Tensor]) -> Tensor:
            return tf.where(tf.tile(given[1], [1, 3]), tf.tanh(given[0] + state @ weights), state)

        series, weights = tf.ensure_shape(series, [None, steps, 3]), tf.ensure_shape(weights, [3, 3])
        by_step = tuple(tf.transpose(x, [1, 0, 2]) for x in (series, tf.ensure_shape(mask, [None, steps, 1])))
        states = tf.scan(cell, by_step, tf.zeros_like(series[:, 0]), reverse=reverse)
        return [states, *tf.gradients(tf.square(states), [series, weights])]

    batch = draw.batch()
    mask = draw.rng.random((batch, steps, 1)) < 0.7
    return recur, [draw.floats((batch, steps, 3)), mask, draw.floats((3, 3), -1, 1, plain=True)]


@function_rewrite(
    "loops",
    triggers=("EmptyTensorList", "TensorListReserve", "TensorListFromTensor", *CALLS),
    ops=("TensorListFromTensor", "TensorListGetItem", "TensorListPopBack", "TensorListStack"),
    # Its lists, and the work on shapes and masks that it repeats.
    takes_along=lambda op, dtype: "TensorList" in op or dtype in ("variant", "int32", "bool"),
    title="unroll a loop of known length and its gradient, so that they need no TensorList",
    bound=f"{MAX_STEPS} steps, and {MAX_NODES:,} nodes in one function",
    example=_example,
)
def unroll(body: Body) -> None:
    from placement_audit.transforms.engine.unrolling import unroll_loops  # it imports TensorFlow

    if body.target.kernels.find("TensorListGetItem", "GPU", {"element_dtype": "float32"}) is None:
        unroll_loops(body, MAX_STEPS, MAX_NODES)


def _stepwise_example(draw: Draw) -> tuple[Callable[..., Any], list[Any]]:
    steps, axis = draw.integer(_FEWEST_STEPS, 6), draw.integer(0, 1)
    shape = [None, None, 3]
    shape[axis] = steps

    def stepwise(series: Tensor) -> list[Tensor]:
        series = tf.ensure_shape(series, shape)
        results = [(series[:, step] if axis else series[step]) * step for step in range(-1, steps - 1)]
        return [*results, *tf.gradients([*map(tf.square, results), tf.tanh(series)], series)]

    return stepwise, [draw.floats([size or draw.batch() for size in shape])]


@function_rewrite(
    "time-steps",
    triggers=("StridedSlice", "StridedSliceGrad"),
    title="take all the steps of a sequence with one Split, and join their gradients with one ConcatV2",
    example=_stepwise_example,
    dtypes=FLOATS,
)
def join_steps(body: Body) -> None:
    for total in body.of_type("AddN"):
        if not _is_partial_sum(body, total):
            _join_gradients(body, total)
    for slices in grouped(body.of_type("StridedSlice"), lambda node: node.input[0]):
        _split_once(body, slices)


def _axis_node(body: Body, beside: Proto, axis: int) -> str:
    node = body.new_node("Const", beside, [], [()], dtype="int32")
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(axis, tf.int32))
    return body.outputs(node)[0]


def _split_once(body: Body, slices: Sequence[Proto]) -> None:
    series = slices[0].input[0]
    axis, steps = _every_step(body, slices, series)
    if not steps:
        return
    dtype, shape = body.dtype(series), body.shape(series) or ()
    shapes = [(*shape[:axis], 1, *shape[axis + 1 :])] * len(steps)
    split = body.new_node("Split", steps[0], [_axis_node(body, steps[0], axis), series], shapes, T=dtype)
    split.attr["num_split"].i = len(steps)
    for node, part in zip(steps, body.outputs(split), strict=True):
        step = body.new_node("Squeeze", node, [part], body.shapes(node.name), T=dtype)
        step.attr["squeeze_dims"].list.i.append(axis)
        body.remove(node, body.outputs(step))
        body.applied(node)


def _is_partial_sum(body: Body, node: Proto) -> bool:
    """A tape adds up large gradients a few at a time."""
    is_plain_sum = node is not None and node.op == "AddN" and len(body.inputs(node)) == len(node.input)
    return is_plain_sum and [reader.op for reader in body.readers(node)] == ["AddN"] and not body.is_returned(node)


def _join_gradients(body: Body, total: Proto) -> None:
    terms, pending = [], body.inputs(total)
    for term in pending:  # the list grows as it is read
        if _is_partial_sum(body, node := body.producer(term)):
            pending += node.input
        else:
            terms.append(term)
    parts = [node for node in map(body.producer, terms) if node is not None and node.op == "StridedSliceGrad"]
    axis, steps = _every_step(body, parts, body.outputs(total)[0])
    if not steps:
        return
    dtype, shape = body.dtype(terms[0]), body.shape(body.outputs(total)[0]) or ()
    width = (size := shape[axis + 1]) and size * len(steps)
    waits = total.input[len(body.inputs(total)) :]
    inputs = [*(node.input[4] for node in steps), _axis_node(body, total, axis), *waits]
    joined = body.new_node(
        "ConcatV2", total, inputs, [(*shape[:axis], width, *shape[axis + 2 :])], T=dtype, Tidx="int32"
    )
    joined.attr["N"].i = len(steps)
    whole_shape = steps[0].input[0]
    inputs = [*body.outputs(joined), whole_shape]
    result = body.new_node("Reshape", total, inputs, [shape], T=dtype, Tshape=body.dtype(whole_shape))
    if others := list((Counter(terms) - Counter(body.outputs(node)[0] for node in steps)).elements()):
        result = body.new_node("AddN", total, [*body.outputs(result), *others], [shape], T=dtype)
        result.attr["N"].i = 1 + len(others)
    body.remove(total, body.outputs(result))
    body.applied(total)


def _every_step(body: Body, slices: Sequence[Proto], series: str) -> tuple[int, list[Proto]]:
    """An axis, and for each step along it a node that takes `series[step]` or `series[:, step]`. Else no nodes."""
    if len(slices) < _FEWEST_STEPS or body.dtype(series) not in FLOATS:
        return 0, []
    for axis, length in enumerate((body.shape(series) or ())[:-1][:2]):  # the last holds the features
        if length and _FEWEST_STEPS <= length <= min(len(slices), MAX_STEPS):
            steps = {
                step % length: node for node in slices if (step := _step(body, node, axis)) in range(-length, length)
            }
            if len(steps) == length and len({node.device for node in steps.values()}) == 1:
                return axis, [steps[step] for step in range(length)]
    return 0, []


def _step(body: Body, node: Proto, axis: int) -> Any:
    """None unless it takes one constant index along the axis, and all of the axes before that."""
    op = body.op(node)
    masks = [op.attrs[f"{name}_mask"] for name in ("shrink_axis", "begin", "end", "ellipsis", "new_axis")]
    is_plain = masks == [1 << axis, axis, axis, 0, 0] and op.value("strides") == (1,) * (axis + 1)
    return op.value("begin")[axis] if is_plain and op.value("begin") and node.input[-1][0] != "^" else None

"""Loops over a sequence: recurrent layers that cannot use the fused kernel, `tf.map_fn` and `tf.scan`.

A Mac's TensorFlow reads from a TensorList on the CPU alone, so such a loop leaves the GPU on every turn.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from placement_audit.compat.lazy import Tensor, tf
from placement_audit.graph.op_facts import CALLS
from placement_audit.transforms.cases import Draw
from placement_audit.transforms.registry import function_rewrite

if TYPE_CHECKING:
    from placement_audit.transforms.engine.body import Body

MAX_STEPS = 512
MAX_NODES = 60_000  # that unrolling adds to one function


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

"""Masks that are combined with a constant one, as in Keras 3's attention.

Grappler turns `all_true & mask` into a BroadcastTo of booleans after placement, and the GPU has no such kernel.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from placement_audit.compat.lazy import Tensor, tf
from placement_audit.transforms.cases import Draw
from placement_audit.transforms.registry import function_rewrite

if TYPE_CHECKING:
    from placement_audit.transforms.engine.body import Body

_KEEP_VALUES = ("Identity", "Cast", "ExpandDims", "Reshape", "Squeeze", "BroadcastTo")
_CONSTANTS = ("Const", "Fill", "OnesLike", "ZerosLike")


def _example(draw: Draw) -> tuple[Callable[..., Any], list[Any]]:
    return lambda x: tf.ones([2, 1, 1], tf.bool) & (x > 0), [draw.floats((draw.batch(), 3))]


def _combine(x: Tensor, y: Tensor, needed: int) -> Tensor:
    return tf.cast(x, tf.float32) + tf.cast(y, tf.float32) > needed - 0.5


@function_rewrite(
    "constant-masks",
    triggers=("LogicalAnd", "LogicalOr"),
    fixes="crash",
    causes=("grappler-rewrite:LogicalAnd", "grappler-rewrite:LogicalOr"),
    title="combine a mask with a constant one in float32, which Grappler may broadcast",
    example=_example,
)
def combine_as_floats(body: Body) -> None:
    if body.target.kernels.find("BroadcastTo", "GPU", {"T": "bool", "Tidx": "int32"}):
        return
    for node in body.of_type("LogicalAnd", "LogicalOr"):
        inputs, shape = body.inputs(node), body.shape(body.outputs(node)[0])
        sources = [getattr(body.producer(body.origin(x, _KEEP_VALUES)), "op", None) for x in inputs]
        widened = any(a in _CONSTANTS and body.shape(b) != shape for a, b in zip(sources, inputs[::-1], strict=True))
        if widened and not body.is_pinned(node):
            body.replace(node, _combine, inputs, 2 if node.op == "LogicalAnd" else 1)
            body.applied(node)

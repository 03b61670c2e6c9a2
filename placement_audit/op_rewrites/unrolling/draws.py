"""Seeded random ops in a loop, such as Keras 2's recurrent dropout.

Each copy of such an op would start from the same seed. So one op stays in a small loop of its own, which draws the
numbers of all turns beforehand: the same numbers that the original draws.
"""

from __future__ import annotations

from typing import Any

from placement_audit.compat.op_defs import NodeDef
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Proto
from placement_audit.ir.trace import Shape
from placement_audit.op_rewrites.body import Body
from placement_audit.op_rewrites.lazy import Tensor
from placement_audit.op_rewrites.op import Refusal, is_known
from placement_audit.op_rewrites.unrolling.nodes import NewNodes, Site, Value
from placement_audit.op_rewrites.unrolling.steps import Step

DRAWN_AHEAD = frozenset({"RandomUniform", "RandomStandardNormal", "TruncatedNormal"})
_RESIZING = frozenset(
    {"ConcatV2", "Pad", "PadV2", "MirrorPad", "Slice", "StridedSlice", "Tile", "Range", "Where", "Unique"}
    | {"DynamicPartition", "SplitV", "TopKV2"}
)


def is_seeded(node: Proto) -> bool:
    return any(seed in node.attr and node.attr[seed].i for seed in ("seed", "seed2"))


def _may_resize_batch(body: Body, node: Proto) -> bool:
    shape = body.shape(body.outputs(node)[0])
    if shape is not None and None not in shape:
        return False
    if shape is None or None in shape[1:]:
        return True
    attrs = body.op(node).attrs
    if node.op == "StridedSlice":
        return not (attrs["begin_mask"] & attrs["end_mask"] | attrs["ellipsis_mask"]) & 1
    last = body.value(body.inputs(node)[-1])
    if node.op == "Tile":
        return not last or last[0] != 1
    return node.op != "ConcatV2" or last is None or last % len(shape) == 0


def _draw_in_turns(shape: Tensor, op_type: str, attrs: tuple[tuple[str, Any], ...], turns: int) -> Any:
    def draw(turn: Tensor, drawn: Tensor) -> tuple[Tensor, Tensor]:
        numbers = getattr(tf.raw_ops, op_type)(shape=shape, **dict(attrs))
        return turn + 1, tf.tensor_scatter_nd_update(drawn, tf.reshape(turn, [1, 1]), tf.expand_dims(numbers, 0))

    empty = tf.zeros(tf.concat([[turns], tf.cast(shape, tf.int32)], 0), dict(attrs)["dtype"])
    return tf.unstack(tf.while_loop(lambda turn, _: turn < turns, draw, (0, empty), parallel_iterations=1)[1], turns)


class Draws:
    """The results of one random op on successive turns, as the outputs of a node that `replace` fills in."""

    def __init__(self, body: Body, nodes: NewNodes, step: Step, site: Site, shape: Value) -> None:
        loop = body.callee(step.function)
        if not is_known(shape.known.value) and any(_may_resize_batch(loop, node) for node in loop.of_type(*_RESIZING)):
            raise Refusal("a seeded random op in it may draw another shape on each turn")
        self._step = step
        self._first_shape = shape
        self._shapes: list[Shape] = []
        self._name = nodes.copy(NodeDef(op="IdentityN"), site, [shape.reference], self._shapes, None)

    def next(self, shape: Value) -> Value:
        if shape.known.value != self._first_shape.known.value:
            raise Refusal("a seeded random op in it draws another shape on each turn")
        (result,) = self._step.outputs.values()
        self._shapes.append(result.shape)
        return Value(f"{self._name}:output:{len(self._shapes) - 1}", result)

    def replace(self, body: Body) -> None:
        """Call it once the new nodes are in the function."""
        if node := body.nodes.get(self._name):
            node.attr["T"].list.type.extend([self._step.node.attr["dtype"].type] * len(self._shapes))
            attrs = tuple((name, self._step.attrs[name]) for name in ("dtype", "seed", "seed2"))
            body.replace(node, _draw_in_turns, [node.input[0]], self._step.node.op, attrs, len(self._shapes))

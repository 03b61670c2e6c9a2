"""Let Keras 3's fused LSTM and GRU take any mask: left padding, which is the default of `pad_sequences`, or gaps.

The fused op takes only a length for each sequence, so on a GPU Keras asserts that the padding is on the right. Here the
valid steps are moved to the front before the op and put back after it, and the assertion goes.
"""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any

from placement_audit.compat.types import Proto
from placement_audit.op_rewrites.cases import Draw
from placement_audit.op_rewrites.families.masks import BACKWARD, FORWARD, fused_layer, layer_example, options
from placement_audit.op_rewrites.lazy import Tensor, np, tf
from placement_audit.op_rewrites.records import Growth, function_rewrite

if TYPE_CHECKING:
    from placement_audit.op_rewrites.body import Body

_COPIES = ("Identity", "Cast")
# From the assertion back to the mask, along each node's first input.
_ASSERTION = ("Assert", "LogicalAnd", "LogicalNot", "Any", "All", "LogicalNot")


class _Order:
    """Moves each sequence's valid steps to its front, and back. Sequences are [batch, steps, features]."""

    def __init__(self, mask: Tensor, backwards: bool) -> None:
        valid = tf.cast(mask, "int32")
        batch, steps = tf.shape(mask)[0], tf.shape(mask)[1]
        valid = valid[:, ::-1] if backwards else valid
        so_far = tf.cumsum(valid, 1)
        place = tf.where(valid > 0, so_far - 1, so_far[:, -1:] + tf.range(steps) - so_far)
        self._places = tf.reshape(place + tf.range(batch)[:, None] * steps, [-1])

    def to_front(self, sequences: Tensor) -> Tensor:
        return _steps_at(sequences, tf.math.invert_permutation(self._places))

    def back(self, sequences: Tensor) -> Tensor:
        return _steps_at(sequences, self._places)


def _steps_at(sequences: Tensor, indices: Tensor) -> Tensor:
    shape = tf.shape(sequences)
    return tf.reshape(tf.gather(tf.reshape(sequences, [-1, shape[2]]), indices), shape)


def _forward(*arguments: Any) -> list[Tensor]:
    x, h, c, params, lengths, mask, backwards, attrs = arguments
    order = _Order(mask, backwards)
    inputs = {"input": order.to_front(x), "input_h": h, "input_c": c, "params": params, "sequence_lengths": lengths}
    y, *rest = tf.raw_ops.CudnnRNNV3(**inputs, **dict(attrs))
    return [order.back(y), *rest]


def _backward(*arguments: Any) -> list[Tensor]:
    x, h, c, params, lengths, y, last_h, last_c, dy, dh, dc, reserve, host_reserve, mask, backwards, attrs = arguments
    order = _Order(mask, backwards)
    dx, *rest = tf.raw_ops.CudnnRNNBackpropV3(
        **{"input": order.to_front(x), "input_h": h, "input_c": c, "params": params, "sequence_lengths": lengths},
        **{"output": order.to_front(y), "output_h": last_h, "output_c": last_c},
        **{"output_backprop": order.to_front(dy), "output_h_backprop": dh, "output_c_backprop": dc},
        **{"reserve_space": reserve, "host_reserved": host_reserve, **dict(attrs)},
    )
    return [order.back(dx), *rest]


def _reverse_whole(sequences: Tensor) -> Tensor:
    shape = tf.shape(sequences)
    return tf.reverse_sequence(sequences, tf.fill(shape[:1], shape[1]), seq_axis=1, batch_axis=0)


def _asserted_mask(body: Body, node: Proto) -> str | None:
    """The mask that Keras's assertion tests, if the node is one."""
    for op_type in _ASSERTION:
        if node is None or node.op != op_type:
            return None
        source = node.input[0]
        node = body.producer(source)
    return body.origin(source, _COPIES)


def _starts_from_zero(body: Body, fused: Proto) -> bool:
    state = body.producer(body.origin(fused.input[1], (*_COPIES, "ExpandDims")))
    if state is not None and state.op == "Fill":
        state = body.producer(body.origin(state.input[1], _COPIES))
    return state is not None and state.op == "Const" and not tf.make_ndarray(state.attr["value"].tensor).any()


def _obstacle(body: Body, lengths: Proto) -> str | None:
    readers = body.readers(lengths)
    if body.is_returned(lengths) or any(node.op not in (FORWARD, BACKWARD, "ReverseSequence") for node in readers):
        return "its gradient is in another function, which gets the lengths and not the mask"
    fused = [node for node in readers if node.op == FORWARD]
    if any(body.op(node).attrs["time_major"] for node in fused):
        return "its sequences are time-major"
    if not all(_starts_from_zero(body, node) for node in fused):
        return "a layer has an initial state, which it would give for an empty sequence where the CPU gives zero"
    return None


def _reorder(body: Body, lengths: Proto, mask: str) -> None:
    readers = body.readers(lengths)
    backwards = any(node.op == "ReverseSequence" for node in readers)
    for node in readers:
        if node.op == "ReverseSequence":
            body.replace(node, _reverse_whole, node.input[:1])
        else:
            build = _forward if node.op == FORWARD else _backward
            body.replace(node, build, [*body.inputs(node), mask], backwards, options(body.op(node)))
            body.applied(node)


def _guarded_layer(mode: str, x: Tensor, h: Tensor, c: Tensor, params: Tensor, mask: Any) -> Any:
    """The fused op behind an assertion of the form that Keras 3 makes."""
    mask = tf.constant(mask)
    lengths = tf.reduce_sum(tf.cast(mask, "int32"), 1)
    has_empty_row = tf.reduce_any(tf.reduce_all(~mask, 1))
    is_right_padded = tf.reduce_all(tf.equal(mask, tf.sequence_mask(lengths, mask.shape[1])))
    tf.Assert(~has_empty_row & is_right_padded, ["the padding is not on the right"])
    return fused_layer(mode, x, h, c, params, lengths)


def _example(draw: Draw) -> tuple[Any, ...]:
    step = np.arange(draw.integer(3, 5))
    return layer_example(draw, np.array([step > 1, step != 1, step < 2, step < 0]), _guarded_layer, from_zero=True)


@function_rewrite(
    "left-padding",
    triggers=(FORWARD,),
    stage="first",
    fixes="crash",
    ops=(),
    title="move a sequence's valid steps to its front, so that Keras 3's fused LSTM and GRU take any mask",
    growth=Growth("the same", "5 copies of the sequences", "90"),
    example=_example,
    needs_gpu=True,
    tolerance=5,
)
def take_any_mask(body: Body) -> None:
    assertions, lengths = defaultdict(list), defaultdict(list)
    for node in body.of_type("Assert"):
        assertions[_asserted_mask(body, node)].append(node)
    for node in body.of_type(FORWARD):
        total = body.producer(node.input[4])
        if total is not None and total.op == "Sum":
            lengths[body.origin(total.input[0], _COPIES)].append(total)
    # An assertion does not say which of the layers that share its mask it guards, so all of them change or none.
    for mask, totals in lengths.items():
        if len(assertions[mask]) != len(totals):
            continue
        if reason := next(filter(None, (_obstacle(body, total) for total in totals)), None):
            body.refused(assertions[mask][0], reason)
            continue
        for total in totals:
            _reorder(body, total, mask)
        for node in assertions[mask]:
            body.remove(node)

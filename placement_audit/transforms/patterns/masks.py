"""Make the fused LSTM and GRU give what Keras's loop gives, for any mask, on a kernel that ignores the lengths.

The valid steps of each sequence are gathered to its front, and the fused op runs over every step. Each output, and the
final h, is then gathered from the right step. An LSTM's c is not an output of each step, so one more input feature,
which is 1 on padding, shuts the input gate and opens the forget gate there. c then stays as it is.

The gradient may be in another function, which is given no mask. So a note of each step's kind takes the place of
`host_reserved`, which always goes from the op to its gradient, and which the plugin never reads.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from placement_audit.compat.lazy import Tensor, np, tf
from placement_audit.compat.types import Proto
from placement_audit.targets.defects import defects_of
from placement_audit.targets.defects.ignored_arguments import IGNORED_MASK
from placement_audit.transforms.cases import Draw
from placement_audit.transforms.op import Op, Refusal
from placement_audit.transforms.ops.building_blocks import widen
from placement_audit.transforms.patterns import recurrent_layers
from placement_audit.transforms.patterns.recurrent_layers import CONDITIONALS, COPIES, FORWARD
from placement_audit.transforms.registry import function_rewrite

if TYPE_CHECKING:
    from placement_audit.transforms.engine.body import Body

BACKWARD = "CudnnRNNBackpropV3"
_SATURATION = 1e4  # far beyond what the recurrent weights add to a gate, and within float16's range
_GIVES_ZERO, _REPEATS, _VALID = range(3)  # the kinds of step
_HEADER = 2  # bytes before the kinds, so that the kernel's own one byte reads as a note of no steps
_HONOURED = "honoured_mask"  # the name of the node by which a layer's mask enters its note
_TRACED_EARLIER = (
    "A masked LSTM or GRU was traced before enable_rewrites(), and the padding of this batch makes its last output "
    "differ from its state, which the fused op cannot show. Call enable_rewrites() before the model is first called."
)


def time_axis(attrs: Mapping[str, Any]) -> int:
    return 0 if attrs.get("time_major", True) else 1


def _note(valid: Tensor, repeats: bool) -> Tensor:
    kinds = tf.where(valid, _VALID, _REPEATS if repeats else _GIVES_ZERO)
    return tf.cast(tf.pad(tf.reshape(kinds, [-1]), [[_HEADER, 0]]), tf.int8)


def note_of_lengths(x: Tensor, lengths: Tensor, axis: int, repeats: bool = False) -> Tensor:
    steps = tf.shape(x)[axis]
    with tf.device("CPU"):
        return _note(tf.expand_dims(tf.range(steps), 1 - axis) < tf.expand_dims(lengths, axis), repeats)


def _note_of_mask(mask: Tensor, axis: int, backwards: bool, repeats: bool, confuses_state: bool) -> Tensor:
    with tf.device("CPU"):
        valid = tf.cast(tf.identity(mask, name=_HONOURED), tf.bool)
        valid = tf.reverse(valid, [axis]) if backwards else valid
        checks = []
        if confuses_state:
            is_state = tf.reduce_any(valid, axis) if repeats else valid[:, -1] if axis else valid[-1]
            checks.append(tf.raw_ops.Assert(condition=tf.reduce_all(is_state), data=[_TRACED_EARLIER]))
        with tf.control_dependencies(checks):
            return _note(valid, repeats)


def _whole_lengths(sequences: Tensor, axis: int) -> Tensor:
    shape = tf.shape(sequences)
    with tf.device("CPU"):
        return tf.fill([shape[1 - axis]], shape[axis])


class _Packed(NamedTuple):
    """The inputs for the fused op and for its gradient, and the indices that lead back. Steps are counted flat."""

    input: Tensor
    params: Tensor
    sequence_lengths: Tensor  # whole, so that a kernel which does read them gives the same
    places: Tensor  # for each step of the layer, the op's step
    sources: Tensor  # the other way round
    # These two point into the op's outputs, followed by the initial states and a row of zeros.
    outputs: Tensor
    last: Tensor

    def inputs(self, h: Tensor, c: Tensor) -> dict[str, Tensor]:
        lengths = self.sequence_lengths
        return {"input": self.input, "input_h": h, "input_c": c, "params": self.params, "sequence_lengths": lengths}


def _pack(x: Tensor, h: Tensor, params: Tensor, note: Tensor, axis: int, is_lstm: bool) -> _Packed:
    width, units, shape = _width(x), _width(h), tf.shape(x)
    with tf.device("CPU"):
        shape = shape[:2]
        lengths = tf.unstack(shape, 2)
        batch, steps, count = lengths[1 - axis], lengths[axis], tf.reduce_prod(shape, 0)
        noted = tf.cast(tf.reshape(note, [-1]), tf.int32)[_HEADER:]
        kinds = tf.reshape(tf.concat([noted, tf.fill([count], _VALID)], 0)[:count], shape)
        valid, flat = tf.equal(kinds, _VALID), tf.reshape(tf.range(count), shape)
        stride = 1 if axis else batch
        advance = tf.where(valid, stride, 0)
        seen, total = tf.cumsum(advance, axis), tf.reduce_sum(advance, axis, keepdims=True)
        before = tf.reduce_min(flat, axis, keepdims=True) - stride
        latest, final = before + seen, before + total
        places = tf.where(valid, latest, flat + total - seen)
        sources = tf.reshape(tf.math.invert_permutation(tf.reshape(places, [-1])), shape)
        outputs = tf.where(tf.not_equal(kinds, _GIVES_ZERO) & (seen > 0), latest, count + batch)
        last = tf.where(total > 0, final, count + tf.expand_dims(tf.range(batch), axis))
        taken = tf.where(flat <= final, sources, count) if is_lstm else sources  # an LSTM's padding is one more row
        whole = tf.fill([batch], steps)
    rows = tf.reshape(x, [-1, width])
    if is_lstm:
        rows = tf.concat([tf.pad(rows, [[0, 0], [0, 1]]), tf.cast(tf.one_hot([width], width + 1), x.dtype)], 0)
        gates = tf.constant([[-_SATURATION], [_SATURATION], [0], [0]], x.dtype)  # input, forget, cell, output
        kernel, rest = _split(params, units, width)
        params = _join(tf.concat([kernel, tf.reshape(tf.tile(gates, [1, units]), [-1, 1])], 1), rest)
    return _Packed(tf.gather(rows, taken), params, whole, places, sources, outputs, last)


def _width(x: Tensor) -> Tensor:
    return (x.shape.rank and x.shape[-1]) or tf.shape(x)[-1]


def _split(params: Tensor, units: Tensor, width: Tensor) -> tuple[Tensor, Tensor]:
    """An LSTM's input weights, with a column for each feature, and its other parameters."""
    kernel, rest = tf.split(params, tf.stack([4 * units * width, -1]), num=2)
    return tf.reshape(kernel, [-1, width]), rest


def _join(kernel: Tensor, rest: Tensor) -> Tensor:
    return tf.concat([tf.reshape(kernel, [-1]), rest], 0)


def _is_lstm(attrs: Mapping[str, Any]) -> bool:
    return bool(attrs.get("rnn_mode", "lstm") == "lstm")


def masked(
    fused: Callable[..., Any], x: Tensor, h: Tensor, c: Tensor, params: Tensor, note: Tensor, attrs: Mapping[str, Any]
) -> list[Tensor]:
    """The outputs of CudnnRNNV3, which is given as `fused`. A tape can differentiate this."""
    return [*_run(fused, _pack(x, h, params, note, time_axis(attrs), _is_lstm(attrs)), h, c, attrs), note]


def _run(fused: Callable[..., Any], packed: _Packed, h: Tensor, c: Tensor, attrs: Mapping[str, Any]) -> list[Tensor]:
    y, _, last_c, reserve, _ = fused(**packed.inputs(h, c), **attrs)
    units = _width(h)
    table = tf.concat([tf.reshape(y, [-1, units]), tf.reshape(h, [-1, units]), tf.zeros([1, units], y.dtype)], 0)
    return [tf.gather(table, packed.outputs), tf.gather(table, packed.last), last_c, reserve]


def _forward(h: Tensor, c: Tensor, note: Tensor, *rest: Any) -> list[Tensor]:
    *packed, attrs = rest
    return [*_run(tf.raw_ops.CudnnRNNV3, _Packed(*packed), h, c, dict(attrs)), note]


def _backward(h: Tensor, c: Tensor, *rest: Any) -> list[Tensor]:
    y, last_h, last_c, dy, dh, dc, reserve, *parts, attrs = rest
    packed, units, width = _Packed(*parts), _width(h), _width(parts[0])
    with tf.device("CPU"):
        readers = tf.concat([tf.reshape(packed.outputs, [-1]), tf.reshape(packed.last, [-1])], 0)
        counts = tf.stack([tf.size(packed.outputs), tf.size(packed.last), 1])
        segments = tf.reduce_sum(counts)
    gradients = widen(tf.concat([tf.reshape(dy, [-1, units]), tf.reshape(dh, [-1, units])], 0))
    table = tf.math.unsorted_segment_sum(gradients, readers, segments)
    to_outputs, to_initial, _ = tf.split(tf.cast(table, dy.dtype), counts, num=3)
    output, state_shape = tf.gather(tf.reshape(y, [-1, units]), packed.sources), tf.shape(h)
    dx, dh0, dc0, dparams = tf.raw_ops.CudnnRNNBackpropV3(
        **packed.inputs(h, c),
        output=output,
        output_h=last_h,
        output_c=last_c,
        output_backprop=tf.reshape(to_outputs, tf.shape(output)),
        output_h_backprop=tf.broadcast_to(tf.constant(0, h.dtype), state_shape),
        output_c_backprop=dc,
        reserve_space=reserve,
        host_reserved=tf.constant(0, tf.int8),
        **dict(attrs),
    )
    dx = tf.reshape(dx, [-1, width])
    if _is_lstm(dict(attrs)):
        kernel, others = _split(dparams, units, width)
        dx, dparams = dx[:, :-1], _join(kernel[:, :-1], others)
    return [tf.gather(dx, packed.places), dh0 + tf.reshape(to_initial, state_shape), dc0, dparams]


def check_layout(attrs: Mapping[str, Any], state_shape: Any) -> None:
    """Refuse what only a raw op can ask for. The plugin ignores these options too."""
    layers = state_shape[time_axis(attrs)] if state_shape else None
    is_plain = attrs.get("direction", "unidirectional") == "unidirectional" and not attrs.get("num_proj")
    if attrs.get("rnn_mode", "lstm") not in ("lstm", "gru") or not is_plain or layers not in (1, None):
        raise Refusal("the plugin's kernel computes one LSTM or GRU layer in one direction, whatever the op asks for")


def _has_whole_sequences(op: Op) -> bool:
    lengths, shape = op.inputs["sequence_lengths"][0], op.shape("input")
    steps = shape[time_axis(op.attrs)] if shape else None
    if steps is not None and isinstance(lengths.value, tuple) and None not in lengths.value:
        return set(lengths.value) <= {steps}
    return lengths.producer == "Fill"  # how Keras says that there is no mask


def _needs_mask(body: Body, node: Proto) -> bool:
    """An op and its gradient must get the same answer, though they may be in different functions."""
    attrs = body.definition.attr
    if node.op == BACKWARD:
        source = body.producer(body.origin(node.input[11]))  # of reserve_space
        if source is not None and source.op == FORWARD:
            return _needs_mask(body, source)
        name = attrs["forward_function_name"].s.decode() if "forward_function_name" in attrs else ""
        if source is not None or name not in body.library:
            return True
        forward = body.callee(name)
        return any(_needs_mask(forward, each) for each in forward.of_type(FORWARD))
    if any(reader.op in ("OptionalFromValue", "TensorListPushBack") for reader in body.readers(node)):
        return True  # its gradient is in another branch or loop body, which cannot tell where the lengths came from
    alike = body.of_type(FORWARD) if "backward_function_name" in attrs else [node]
    return not all(_has_whole_sequences(body.op(each)) for each in alike)


def _step_by_step(mode: str, x: Tensor, h: Tensor, c: Tensor, params: Tensor, mask: Any, repeats: bool) -> list[Tensor]:
    """A batch-major layer in plain ops, with the fused op's layout of parameters."""
    gates, units, width = 4 if mode == "lstm" else 3, h.shape[2], x.shape[2]
    sizes = [gates * units * width, gates * units * units, gates * units, gates * units]
    kernel, recurrent, bias, recurrent_bias = tf.split(params, sizes)
    h, c, outputs = h[:, 0], c[:, 0], [tf.zeros_like(h[:, 0])]
    for step, features in enumerate(tf.unstack(x, axis=1)):
        given = tf.split(tf.matmul(features, tf.reshape(kernel, [-1, width]), transpose_b=True) + bias, gates, 1)
        kept = tf.split(tf.matmul(h, tf.reshape(recurrent, [-1, units]), transpose_b=True) + recurrent_bias, gates, 1)
        first, second = tf.sigmoid(given[0] + kept[0]), tf.sigmoid(given[1] + kept[1])
        valid = mask[:, step, None]
        if mode == "lstm":
            c = tf.where(valid, second * c + first * tf.tanh(given[2] + kept[2]), c)
            new = tf.sigmoid(given[3] + kept[3]) * tf.tanh(c)
        else:  # Keras orders the gates update, reset, candidate for a build without CUDA
            new = first * h + (1 - first) * tf.tanh(given[2] + second * kept[2])
        h = tf.where(valid, new, h)
        outputs.append(tf.where(valid, new, outputs[-1 if repeats else 0]))
    return [tf.stack(outputs[1:], 1), h[:, None], c[:, None]]


def _fused_layer(mode: str, x: Tensor, h: Tensor, c: Tensor, params: Tensor, mask: Any, as_keras: bool) -> Any:
    """The batch-major fused op; as Keras 3 calls it, behind its assertion."""
    steps, mask = mask.shape[1], tf.logical_or(mask, tf.math.is_nan(x[..., 0]))  # no constant, as a layer's is not
    lengths = tf.reduce_sum(tf.cast(mask, "int32"), 1)
    if as_keras:
        has_empty_row = tf.reduce_any(tf.reduce_all(~mask, 1))
        is_right_padded = tf.reduce_all(tf.equal(mask, tf.sequence_mask(lengths, steps)))
        tf.Assert(~has_empty_row & is_right_padded, ["the padding is not on the right"])
    inputs = {"input": x, "input_h": h, "input_c": c, "params": params, "sequence_lengths": lengths}
    return tf.raw_ops.CudnnRNNV3(**inputs, rnn_mode=mode, time_major=False)


def _example(draw: Draw) -> tuple[Any, ...]:
    """The fused op with its gradients, whose reference is in plain ops."""
    step, as_keras = np.arange(draw.integer(3, 5)), draw.op == "left-padding"
    mask = np.array([step > 1, step != 1, step < 2, step < 0] if as_keras else [step < 9, step < 1, step < 2])
    mode, width, units = ("lstm", "gru")[draw.seed % 2], draw.integer(1, 3), 2
    size = (4 if mode == "lstm" else 3) * units * (width + units + 2)
    shapes = ((*mask.shape, width), (len(mask), 1, units), (len(mask), 1, units), (size,))

    def with_gradients(layer: Callable[..., Any]) -> Callable[..., list[Tensor]]:
        def run(x: Tensor, h: Tensor, c: Tensor, params: Tensor) -> list[Tensor]:
            sources = [x, h, params, c] if mode == "lstm" else [x, h, params]
            with tf.GradientTape() as tape:
                tape.watch(sources)
                results = list(layer(mode, x, h, c, params, mask, as_keras)[: len(sources) - 1])
                loss = sum(tf.reduce_sum(tf.square(result)) for result in results)
            return [*results, *tape.gradient(loss, sources)]

        return run

    arrays = [draw.floats(shape, -1, 1, plain=True) for shape in shapes]
    return with_gradients(_fused_layer), arrays, with_gradients(_step_by_step)


@function_rewrite(
    "ignored-mask",
    triggers=(FORWARD, BACKWARD, "CudnnRNN", "CudnnRNNV2", *CONDITIONALS),
    fixes="wrong-numbers",
    defects=("ignored-mask",),
    ops=(FORWARD, BACKWARD),
    title="apply the mask around the fused LSTM or GRU, whose kernel ignores it",
    example=_example,
    needs_gpu=True,
    tolerance=5,
)
def honour_masks(body: Body) -> None:
    packings: dict[str, list[str]] = {}  # by the reserve space of each op, which its gradient is given
    for node in body.of_type(FORWARD, BACKWARD, "CudnnRNN", "CudnnRNNV2"):
        op = body.op(node)
        try:
            check_layout(op.attrs, op.shape("input_h"))
        except Refusal as refusal:
            body.refused(node, str(refusal))
            continue
        if node.op in (FORWARD, BACKWARD) and _needs_mask(body, node):
            _apply_mask(body, node, {name: value for name, value in op.attrs.items() if name != "T"}, packings)
    for test, layer in recurrent_layers.conditions(body):
        # Keras 2 now needs its loop only for an empty sequence, or for a last output that padding can make zero.
        body.replace(test, _never if layer.confuses_state else tf.identity, [test.input[1]])
        body.applied(test)


def _apply_mask(body: Body, node: Proto, attrs: Mapping[str, Any], packings: dict[str, list[str]]) -> None:
    x, h, c, params, _, *rest = body.inputs(node)
    if node.op == FORWARD:
        (note,), reserve = _add_note(body, node, time_axis(attrs)), body.outputs(node)[3]
        build: Callable[..., Any] = _forward
        given = [note]
    else:
        note, reserve = rest.pop(), body.origin(rest[-1])
        build, given = _backward, rest
    if reserve not in packings:
        packings[reserve] = body.compute(_pack, node, [x, h, params, note], time_axis(attrs), _is_lstm(attrs))
    body.replace(node, build, [h, c, *given, *packings[reserve]], tuple(attrs.items()))
    body.applied(node)


def _never(condition: Tensor) -> Tensor:
    return tf.logical_and(condition, False)


def _add_note(body: Body, fused: Proto, axis: int) -> list[str]:
    layer = recurrent_layers.masked_layer(body, fused)
    if layer is None:
        return body.compute(note_of_lengths, fused, [fused.input[0], fused.input[4]], axis)
    if layer.backwards:  # Keras reverses the first steps of each sequence, by its length. Now it reverses them all
        body.replace(layer.lengths, _whole_lengths, [layer.mask], axis)
    return body.compute(_note_of_mask, fused, [layer.mask], axis, layer.backwards, layer.repeats, layer.confuses_state)


@function_rewrite(
    "left-padding",
    triggers=(FORWARD, BACKWARD, *CONDITIONALS),
    fixes="crash",
    title="let Keras 3's fused LSTM and GRU take left padding, gaps and empty sequences",
    example=_example,
    needs_gpu=True,
    tolerance=5,
)
def take_any_mask(body: Body) -> None:
    if IGNORED_MASK not in defects_of(body.target):  # a kernel that reads the lengths still gives zeros for padding
        honour_masks(body)
        body.commit()
    entries = (node for node in body.of_type("Identity") if node.name.endswith(_HONOURED))
    honoured = {body.origin(node.input[0], COPIES) for node in entries}
    for name, mask in recurrent_layers.assertions(body).items():
        if mask in honoured:
            body.applied(body.nodes[name])
            body.remove(body.nodes[name])

"""Run without XLA what asks for it: the plugin has no compiler."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from placement_audit.compat.lazy import Tensor, np, tf
from placement_audit.graph.op_facts import CALLS, CONDITIONALS, LOOPS
from placement_audit.transforms.cases import Case, Draw
from placement_audit.transforms.op import Op
from placement_audit.transforms.registry import function_rewrite, op_rewrite

if TYPE_CHECKING:
    from placement_audit.transforms.engine.body import Body

_MUST_COMPILE, _LOWER = "_XlaMustCompile", "_lower_using_switch_merge"


def _compiled(draw: Draw) -> tuple[Any, ...]:
    inner = tf.function(lambda x: tf.tanh(x) * 2, jit_compile=True, autograph=False)
    return lambda x: inner(x) + 1, [draw.floats(draw.shape())]


@function_rewrite(
    "forced-xla",
    stage="first",
    fixes="crash",
    causes=("whole-step", "compiled-optimizer", "compiled-function"),
    title="run a function with jit_compile=True, or one that Keras compiles itself, op by op",
    example=_compiled,
)
def drop_compilation(body: Body) -> None:
    if body.target.has_xla:
        return
    for node in body.of_type(*sorted(CALLS)):
        if _MUST_COMPILE in node.attr and node.attr[_MUST_COMPILE].b and not body.is_pinned(node):
            del node.attr[_MUST_COMPILE]
            body.applied(node)
    attrs = body.definition.attr
    if _MUST_COMPILE in attrs and attrs[_MUST_COMPILE].b and not body.call.on_cpu:
        del attrs[_MUST_COMPILE]
        attrs.pop("_noinline", None)  # which `jit_compile` sets too
        body.applied_to_function()


def _functional_loop(draw: Draw) -> tuple[Any, ...]:
    """A loop as TensorFlow's CTC loss makes it, with an op on its counter that the GPU lacks."""

    def run(x: Tensor) -> Tensor:
        specs = tf.TensorSpec((), "int32"), tf.TensorSpec(None, x.dtype)
        test = tf.function(lambda i, x: i < 3, autograph=False).get_concrete_function(*specs)
        turn = tf.function(lambda i, x: (tf.bitwise.bitwise_xor(i, 0) + 1, tf.tanh(x)), autograph=False)
        return tf.raw_ops.While(input=[0, x], cond=test, body=turn.get_concrete_function(*specs))[1]

    return run, [draw.floats(draw.shape())]


@function_rewrite(
    "single-device-loops",
    triggers=tuple(LOOPS | CONDITIONALS),
    stage="after",
    fixes="crash",
    causes=("single-device-body",),
    title="lower the loops and branches of CTC and of XLA's functions, so that an op in them can fall back to the CPU",
    example=_functional_loop,
)
def lower_control_flow(body: Body) -> None:
    """The body of a loop that is not lowered runs whole on one device, where any op without a kernel raises."""
    for node in body.of_type(*sorted(LOOPS | CONDITIONALS)) if body.selected else ():
        if not (_LOWER in node.attr and node.attr[_LOWER].b) and not body.is_pinned(node):
            node.attr[_LOWER].b = True
            if node.op in LOOPS and "parallel_iterations" not in node.attr:
                node.attr["parallel_iterations"].i = 10
            body.applied(node)


def _slice_case(draw: Draw) -> Case:
    shape = draw.shape(1, 3)
    sizes = [draw.integer(min(size, 1), size) for size in shape]
    starts = draw.integers([len(shape)], -1, 5)  # XLA moves a slice that would not fit
    inputs = {"input": draw.floats(shape), "update": draw.floats(sizes), "size_indices": np.array(sizes, "int32")}
    return Case({**inputs, "indices": starts, "start_indices": starts}, fed=("indices", "start_indices"))


def _fitted(starts: Tensor, room: Tensor) -> Tensor:
    return tf.maximum(tf.minimum(tf.cast(starts, "int32"), room), 0)


_slicing = functools.partial(op_rewrite, cases=_slice_case, fixes="crash", uses_shapes=False)


@_slicing("XlaDynamicUpdateSlice", title="select between the tensor and the padded update")
def update_slice(op: Op, x: Tensor, update: Tensor, indices: Tensor) -> Tensor:
    room = tf.shape(x) - tf.shape(update)
    before = _fitted(indices, room)
    paddings = tf.stack([before, room - before], 1)
    return tf.where(tf.pad(tf.fill(tf.shape(update), 1.0), paddings) > 0, tf.pad(update, paddings), x)


@_slicing("XlaDynamicSlice", title="use Slice")
def dynamic_slice(op: Op, x: Tensor, start_indices: Tensor, size_indices: Tensor) -> Tensor:
    sizes = tf.cast(size_indices, "int32")
    return tf.slice(x, _fitted(start_indices, tf.shape(x) - sizes), sizes)

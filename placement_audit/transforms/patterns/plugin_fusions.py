"""Keep the plugin's graph pass from making the fusions that it gets wrong. Each edit leaves the arithmetic as it is."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from placement_audit.compat.lazy import Tensor, tf
from placement_audit.compat.types import Proto
from placement_audit.graph.op_facts import PLANNED
from placement_audit.targets.defects.fixes import ACTIVATIONS, BIAS_ADDS, CONTRACTIONS, UNFUSED_DTYPES
from placement_audit.transforms.cases import Draw
from placement_audit.transforms.engine import flow
from placement_audit.transforms.ops.grouped_convolution import groups_of
from placement_audit.transforms.registry import function_rewrite

if TYPE_CHECKING:
    from placement_audit.transforms.engine.body import Body

_PRODUCTS = tuple(op for op in CONTRACTIONS if "MatMul" in op)
_BIAS_ADDS = tuple(sorted(BIAS_ADDS))
_guard = functools.partial(function_rewrite, stage="after", fixes="wrong-numbers")


def _unfuse(body: Body, is_affected: Callable[[Any], bool]) -> None:
    """Turn each affected BiasAdd into an AddV2, which the pass does not match."""
    for node in body.of_type(*_BIAS_ADDS):
        readers = list(filter(None, flow.destinations(body, node)))
        # The pass asks only where the last node of its pattern is.
        is_on_cpu = all(map(body.is_pinned, (node, *(each for each in readers if each.op in ACTIVATIONS))))
        if is_on_cpu or body.dtype(node.input[0]) in UNFUSED_DTYPES or not is_affected(node):
            continue
        near = (*flow.sources(body, node.input[0]), *(reader.name for reader in readers))
        if not body.selected and not any(name.partition(":")[0] in body.sources for name in (node.name, *near)):
            continue
        body.applied(node)
        if "data_format" in node.attr and node.attr["data_format"].s == b"NCHW":
            body.replace(node, _add_to_axis_1, body.inputs(node))
        else:
            added = body.new_node("AddV2", node, node.input, body.shapes(node.name), T=body.dtype(node.input[0]))
            if PLANNED in node.attr:
                added.attr[PLANNED].b = True
            body.remove(node, body.outputs(added))


def _add_to_axis_1(x: Tensor, bias: Tensor) -> Tensor:
    return x + tf.reshape(bias, tf.concat([[-1], tf.fill([tf.rank(x) - 2], 1)], 0))


def _dense(draw: Draw, activation: str = "") -> tuple[Any, ...]:
    rows = (draw.batch(), *draw.choice((), () if activation else (2,)))
    activate = getattr(tf.nn, activation or draw.choice("relu", "relu6"))

    def dense(x: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
        return activate(tf.nn.bias_add(x @ kernel, bias)) * 2

    return dense, [draw.floats(shape) for shape in ((*rows, 3), (3, 4), (4,))]


@_guard(
    "lost-relu",
    triggers=_BIAS_ADDS,
    defects=("lost-relu",),
    ops=("Relu", "Relu6"),
    title="add the bias between a matrix product and a ReLU with AddV2, which the plugin does not fuse",
    example=_dense,
    dtypes=("float32", "float16"),
)
def keep_relu(body: Body) -> None:
    has_elu = body.target.kernels.find("Elu", "GPU", {}) is not None
    activations = ("Relu", "Relu6", "Elu") if has_elu else ("Relu", "Relu6")
    _unfuse(
        body,
        lambda node: flow.may_go_to(body, node, activations) and flow.may_come_from(body, node.input[0], _PRODUCTS),
    )


@_guard(
    "mixed-precision-cache",
    triggers=_BIAS_ADDS,
    defects=("mixed-precision-cache",),
    title="keep float16 matrix products out of the fused kernel, whose cache confuses them with float32 ones",
    example=lambda draw: _dense(draw, "tanh"),
    dtypes=("float16",),
)
def keep_precisions_apart(body: Body) -> None:
    _unfuse(
        body,
        lambda node: body.dtype(node.input[0]) == "float16" and flow.may_come_from(body, node.input[0], _PRODUCTS),
    )


def _many_groups(draw: Draw) -> tuple[Any, ...]:
    def convolve(x: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
        return tf.nn.bias_add(tf.nn.conv2d(x, kernel, 1, "SAME"), bias) * 2

    # The reference runs eagerly, since the CPU's own fusion refuses groups too.
    return convolve, [draw.floats(shape) for shape in ((draw.batch(), 2, 2, 160), (1, 2, 2, 80), (80,))], convolve


@_guard(
    "fused-conv-groups",
    triggers=("Conv2D",),
    defects=("fused-conv-groups",),
    title="add the bias of a grouped convolution that was left whole with AddV2, since the fused kernel has no groups",
    example=_many_groups,
)
def keep_groups(body: Body) -> None:
    grouped = (node for node in body.of_type("Conv2D") if groups_of(body.op(node)) > 1)
    readers = {reader.name for node in grouped for reader in flow.destinations(body, node) if reader}
    if readers:
        _unfuse(body, lambda node: node.name in readers)


def _updates(draw: Draw) -> tuple[Any, ...]:
    """The last lines of Keras 2's Adam, and of its RMSprop with momentum."""
    shape = draw.shape()
    weights, others, momentum = (tf.Variable(draw.floats(shape, plain=True)) for _ in range(3))

    def update(gradient: Tensor, square: Tensor) -> list[Tensor]:
        weights.assign_sub(momentum * (gradient / 9) / (tf.sqrt(square) + 1e-7))
        momentum.assign(0.9 * momentum + 0.1 * gradient * tf.math.rsqrt(square))
        others.assign_add(-momentum)
        return [weights.read_value(), others.read_value()]

    return update, [draw.floats(shape), draw.floats(shape, 1, 2, plain=True)]


@_guard(
    "optimizer-fusions",
    triggers=("AssignSubVariableOp", "AssignAddVariableOp"),
    defects=("second-adam-graph", "rmsprop-momentum"),
    title="change the sign with which Keras 2's Adam and RMSprop apply a step, so that the plugin does not fuse them",
    example=_updates,
)
def keep_updates_apart(body: Body) -> None:
    def producer(node: Proto, position: int, op_type: str) -> Any:
        found = node and body.producer(body.origin(node.input[position]))
        return found if found and found.op == op_type else None

    def is_adam(node: Proto) -> bool:
        quotient = producer(node, 1, "RealDiv")
        product, total = producer(quotient, 0, "Mul"), producer(quotient, 1, "AddV2")
        if not (producer(product, 0, "ReadVariableOp") and producer(product, 1, "RealDiv")):  # m * alpha
            return False
        # Grappler sorts the operands of a sum by name, and the pass wants the root first. Keras 3 names epsilon first.
        return bool(producer(total, 0, "Sqrt")) and total.input[0] < total.input[1]

    def is_rmsprop(node: Proto) -> bool:
        return "Rsqrt" in body.by_op and bool(producer(producer(node, 1, "Neg"), 0, "ReadVariableOp"))

    for node in body.of_type("AssignSubVariableOp", "AssignAddVariableOp") if body.selected else ():
        is_fused = is_rmsprop if node.op == "AssignAddVariableOp" else is_adam
        if not is_fused(node) or body.is_pinned(node):
            continue
        body.applied(node)
        step = node.input[1]
        if node.op == "AssignAddVariableOp":
            node.op, node.input[1] = "AssignSubVariableOp", body.producer(body.origin(step)).input[0]
        else:
            negated = body.new_node("Neg", node, [step], [body.shape(step)], T=body.dtype(step))
            node.op, node.input[1] = "AssignAddVariableOp", body.outputs(negated)[0]

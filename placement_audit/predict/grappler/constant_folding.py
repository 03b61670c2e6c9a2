"""Grappler's `ConstantFolding`: compute what is known before the step, and simplify ops with a constant operand.

Of a constant's value, only this much is known: the number in it, where every element is the same.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from placement_audit.graph.node import (
    Endpoint,
    Node,
    constant_spec,
    new_constant,
    rewrite,
    shape_of,
    spec_like,
    wait_for,
)
from placement_audit.graph.op_facts import ADDS, DIVISIONS, IDENTITIES, RESHAPES, ROUTING, SHAPE_READERS
from placement_audit.graph.sizes import byte_size, is_real_or_complex, is_static
from placement_audit.graph.trace import TensorType

# These change nothing if the result has the shape of the first input.
_RESIZING = frozenset({"BroadcastTo", "Tile", "Slice", "Pad", "Squeeze"})
_CANDIDATES = IDENTITIES | _RESIZING | {"Cast", "Reshape", "AddN"}


def remove_if_no_op(node: Node) -> None:
    """The work of `ModelPruner`, and of the stages of other passes that reduce an op to an Identity."""
    if node.op not in _CANDIDATES:
        return
    if node.op in IDENTITIES:
        bypass_identity(node)
    elif _changes_nothing(node):
        if not is_static(node.outputs[0].shape):
            del node.inputs[1:]  # `RemoveRedundantReshapeOrBroadcastTo` leaves no control edge from the shape
        forward(node, node.inputs[0], "model_pruning", f"a {node.op} that changes nothing")


def _changes_nothing(node: Node) -> bool:
    producer, port = node.inputs[0]
    given, result = producer.outputs[port], node.outputs[0]
    if node.op == "Cast":
        return given.dtype == result.dtype
    if node.op == "AddN":
        return len(node.inputs) == 1
    if given != result or result.shape is None:
        return False
    # A Reshape keeps the number of elements, which settles one unknown dimension.
    return result.shape.count(None) <= 1 if node.op == "Reshape" else is_static(result.shape)


def forward(node: Node, kept: Endpoint, pass_name: str, pattern: str) -> None:
    """Make the node an Identity of one input, and remove that if possible. It still waits for its other inputs."""
    others = [producer for producer, _ in node.inputs if producer is not kept[0]]
    wait_for(node, [producer for producer in others if producer.op != "Const" or producer.controls])
    rewrite(node, spec_like(node.kind, "Identity"), [kept], pass_name, pattern)
    bypass_identity(node)


def bypass_identity(node: Node) -> None:
    """Remove an Identity under the conditions of `SafeToRemoveIdentity` and `BypassingNodeIsBeneficial`."""
    consumers, waiters = node.placed.consumers, node.placed.waiters
    if waiters and (node.inputs[0][0].op in ("Switch", "_SwitchN") or len(node.inputs) > 1):
        return  # it is how those nodes wait for one branch, or for several tensors
    if node.controls and (
        not saves_edges(1 + len(node.controls), len(consumers) + len(waiters))
        or any(consumer.op in ("Merge", "_Retval") for consumer in consumers)
    ):
        return
    node.replacement = node.inputs, node.inputs[0][0]


def saves_edges(incoming: int, outgoing: int) -> bool:
    """Whether joining a node's inputs directly to its readers takes no more edges than the node has."""
    return incoming * outgoing <= incoming + outgoing


PASS = "constant_folding"

_MAX_BYTES = 100 * 1024  # of a result that is larger than its inputs: Grappler's `kMaxConstantSize`
_MAX_BYTES_AT_RUN_TIME = 10 * 1024 * 1024  # `ConstantFoldingOptions::max_constant_size_in_bytes`
_READS_SHAPE_ALONE = SHAPE_READERS | {"OnesLike", "ZerosLike"}
_KEEPS_VALUES = IDENTITIES | RESHAPES | {"Cast", "BroadcastTo", "Tile", "Transpose"}
_NEUTRAL = {"Add": 0, "AddV2": 0, "Sub": 0, "Mul": 1, "Div": 1, "RealDiv": 1, "LogicalAnd": 1, "LogicalOr": 0}
_ARITHMETIC: dict[str, Callable[..., float]] = {
    **dict.fromkeys(ADDS, operator.add),
    "Sub": operator.sub,
    "Mul": operator.mul,
    "RealDiv": lambda a, b: a / b if b else math.nan,
    "Neg": operator.neg,
    "LogicalNot": operator.not_,
}
_INDICES = TensorType("int32", (None,))


def fold_at_run_time(node: Node) -> Sequence[Node] | None:
    """TensorFlow folds each device's share of the graph again before it makes the kernels, whatever the options."""
    return _fold(node) if _folds_at_run_time(node) else None


def number(endpoint: Endpoint) -> float | None:
    """The number in every element of a constant, if there is one such."""
    return endpoint[0].kind.attrs.get("value") if endpoint[0].op == "Const" else None


def keeps_shape(node: Node, operand: Endpoint) -> bool:
    """Whether the node's result has the operand's shape: nothing was broadcast."""
    shape = node.outputs[0].shape
    return shape is not None and shape_of(operand) == shape


class Folder:
    def __init__(self) -> None:
        self._untaken: set[Node] = set()  # behind a Switch whose predicate is constant

    def visit(self, node: Node) -> Sequence[Node] | None:
        if self._untaken and self._drop_if_untaken(node):
            return None
        constants = 0
        for producer, _ in node.inputs:
            constants += producer.op == "Const"
        if node.op in _READS_SHAPE_ALONE and _shapes_are_known(node):
            # The constant must wait for the tensor, to stay in its branch or loop.
            wait_for(node, [producer for producer, _ in node.inputs if producer.op != "Const"])
            return _fold(node)
        if constants and constants == len(node.inputs) and (_folds_in_grappler(node) or _folds_at_run_time(node)):
            return _fold(node)
        if constants and node.op == "Switch":
            self._resolve_switch(node)
        elif constants and (node.op in _NEUTRAL or node.op == "Xdivy"):
            return _simplify_arithmetic(node)
        elif node.op == "Pack" and len(node.inputs) == 1:
            axis = new_constant(node, "axis", TensorType("int32", ()), node.kind.attrs.get("axis"))
            rewrite(node, spec_like(node.kind, "ExpandDims"), [*node.inputs, (axis, 0)], PASS, "stack([x])")
            return [axis]
        return None

    def _resolve_switch(self, node: Node) -> None:
        if (predicate := number(node.inputs[1])) is not None:
            outputs = [(node, 0), node.inputs[0]] if predicate else [node.inputs[0], (node, 1)]
            node.replacement = outputs, node.inputs[0][0]
            self._untaken.add(node)

    def _drop_if_untaken(self, node: Node) -> bool:
        untaken = self._untaken
        taken = [endpoint for endpoint in node.inputs if endpoint[0] not in untaken]
        if node.op == "Merge" and any(producer.op != "NextIteration" for producer, _ in taken):
            node.controls = [control for control in node.controls if control not in untaken]
            if len(taken) < len(node.inputs):
                node.inputs = taken
                if len(taken) == len(node.outputs) == 1:
                    forward(node, taken[0], PASS, "a conditional with a constant predicate")
            return node.replacement is not None
        if len(taken) == len(node.inputs) and untaken.isdisjoint(node.controls):
            return False
        untaken.add(node)
        node.controls = []
        node.replacement = [(node, port) for port in range(len(node.outputs))], node
        return True


def _shapes_are_known(node: Node) -> bool:
    return all(
        tensor.dtype not in ("resource", "variant")
        and (tensor.shape is not None if node.op == "Rank" else is_static(tensor.shape))
        for tensor in node.input_types
    )


def _can_be_computed(node: Node) -> bool:
    return (
        bool(node.inputs and node.outputs)
        and not (node.preserved or node.kind.callees or node.op in ROUTING)
        and all(producer.op == "Const" for producer, _ in node.inputs)
        and all(tensor.dtype not in ("resource", "variant") for tensor in node.outputs)
        and ("CPU" in node.supported or node.op in IDENTITIES)
    )


def _folds_in_grappler(node: Node) -> bool:
    if not _can_be_computed(node):
        return False
    if node.op == "Fill":  # stored as one value, however large
        return True
    limit = max(_MAX_BYTES, sum(byte_size(tensor, None) for tensor in node.input_types))
    return all(byte_size(tensor, None) <= limit for tensor in node.outputs)


def _folds_at_run_time(node: Node) -> bool:
    return (
        _can_be_computed(node)
        and all(producer.device == node.device for producer, _ in node.inputs)
        and all(byte_size(tensor, None) <= _MAX_BYTES_AT_RUN_TIME for tensor in node.outputs)
    )


def _fold(node: Node) -> Sequence[Node]:
    """Make the node a Const, or one for each of its outputs. They wait for whatever its constant inputs did."""
    for producer, _ in node.inputs:
        if producer.op == "Const":
            wait_for(node, producer.controls)
    if len(node.outputs) == 1:
        rewrite(node, constant_spec(node.outputs[0].dtype, _value(node)), (), PASS, "a constant expression")
        return ()
    constants = [new_constant(node, f"folded_{port}", output) for port, output in enumerate(node.outputs)]
    for constant in constants:
        constant.controls = list(node.controls)
    node.controls = []
    node.replacement = [(constant, 0) for constant in constants], constants[0]
    return constants


def _value(node: Node) -> float | None:
    if node.op in ("OnesLike", "ZerosLike"):
        return float(node.op == "OnesLike")
    if node.op == "Fill" or node.op in _KEEPS_VALUES:
        value = number(node.inputs[node.op == "Fill"])
    elif node.op in _ARITHMETIC and None not in (numbers := [number(operand) for operand in node.inputs]):
        value = _ARITHMETIC[node.op](*numbers)
    else:
        return None
    dtype = node.outputs[0].dtype
    if value is None or not math.isfinite(value):
        return None
    return bool(value) if dtype == "bool" else value if is_real_or_complex(dtype) else int(value)


def _simplify_arithmetic(node: Node) -> Sequence[Node] | None:
    """`SimplifyArithmeticOperations` and `ReduceDivToReciprocalMul`. Neither asks whether the new op has a kernel."""
    left, right = node.inputs
    is_ordered = node.op == "Sub" or node.op in DIVISIONS
    if node.op in _NEUTRAL:
        for kept, other in [(left, right)] if is_ordered else [(left, right), (right, left)]:
            if number(other) != _NEUTRAL[node.op]:
                continue
            if keeps_shape(node, kept):
                forward(node, kept, PASS, "x * 1 or x + 0")
                return None
            if keeps_shape(node, other) and is_static(node.outputs[0].shape):
                shape = new_constant(node, "shape", _INDICES)
                dtype = node.outputs[0].dtype
                pattern = "mask & ones or mask | zeros" if dtype == "bool" else "x * ones or x + zeros"
                rewrite(node, spec_like(node.kind, "BroadcastTo", dtype), [kept, (shape, 0)], PASS, pattern)
                return [shape]
    is_float = is_real_or_complex(node.outputs[0].dtype)
    if node.op == "Sub" and number(left) == 0 and keeps_shape(node, right):
        rewrite(node, spec_like(node.kind, "Neg"), [right], PASS, "0 - x")
    elif node.op in DIVISIONS and is_float and number(left) == 1 and keeps_shape(node, right):
        rewrite(node, spec_like(node.kind, "Reciprocal"), [right], PASS, "1 / x")
    elif right[0].op == "Const" and (node.op in ("RealDiv", "Xdivy") or (node.op == "Div" and is_float)):
        divisor = number(right)
        reciprocal = new_constant(node, "recip", right[0].outputs[0], 1 / divisor if divisor else None)
        reciprocal.controls = list(right[0].controls)
        op, pattern = ("MulNoNan", "xdivy(x, constant)") if node.op == "Xdivy" else ("Mul", "x / constant")
        rewrite(node, spec_like(node.kind, op), [left, (reciprocal, 0)], PASS, pattern)
        return [reciprocal]
    return None

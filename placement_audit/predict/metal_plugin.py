"""The graph pass of tensorflow-metal, which runs after Grappler's and fuses a contraction with its bias and activation.

The conditions are those of the plugin's `FindContractionWithBias` and `FindContractionWithBiasAndActivation`.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from placement_audit.graph.node import Node, rewrite, shape_of
from placement_audit.graph.op_facts import ADDS, SHAPE_READERS
from placement_audit.graph.trace import OpSpec
from placement_audit.predict.grappler.constant_folding import number
from placement_audit.predict.grappler.pruning import prune
from placement_audit.predict.step_graph import PlacedBody, StepGraph
from placement_audit.targets.defects import defects_of, fixes

PASS = "use_plugin_optimizers"
UNCERTAIN = "_may_not_fuse"  # an attr of a fused node

# Readers of a partly known shape that Grappler's symbolic shape inference can fold or remove.
_FOLDABLE_SHAPE_READERS = frozenset({"StridedSlice", "GatherV2", "Slice", "Unpack", "BroadcastGradientArgs", "Reshape"})


class Fusion(NamedTuple):
    nodes: tuple[Node, ...]  # the contraction, its bias, and the activation if that fuses too
    certain: bool


def fuse(graph: StepGraph) -> None:
    """Turn each pattern's last node into the fused op."""
    # The fused op takes the contraction's device. The CPU's kernels for these ops are right, so they need no model.
    found = [fusion for fusion in find_fusions(graph) if fusion.nodes[0].device == "GPU"]
    specs: dict[object, OpSpec] = {}
    for (contraction, bias, *activation), certain in found:
        last, fused_ops = (bias, *activation)[-1], ("BiasAdd", *(node.op for node in activation))
        if (key := (contraction.kind, fused_ops, certain)) not in specs:
            attrs = {**contraction.kind.attrs, "fused_ops": fused_ops, UNCERTAIN: not certain}
            specs[key] = OpSpec(fixes.CONTRACTIONS[contraction.op], attrs)
        absorbed = [contraction, bias] if activation else [contraction]
        pattern = " + ".join((contraction.op, *fused_ops))
        rewrite(last, specs[key], [*contraction.inputs, bias.inputs[1]], PASS, pattern, absorbed)
    if not all(fusion.certain for fusion in found):
        for body in graph.bodies:
            body.nodes = prune(body.nodes)
        return
    # Nothing else reads or waits for the absorbed nodes, so the whole graph need not be searched.
    gone = {node for fusion in found for node in fusion.nodes[:-1]}
    for body in graph.bodies if gone else ():
        body.nodes = [node for node in body.nodes if node not in gone]
    for producer in {producer for node in gone for producer, _ in node.inputs}:
        producer.consumers = [reader for reader in producer.consumers if reader not in gone]


def find_fusions(graph: StepGraph) -> Iterator[Fusion]:
    for body in bodies_with_pass(graph):
        for bias in body.nodes:
            if bias.op in fixes.BIAS_ADDS and (fusion := _fusion_around(bias)):
                yield fusion


def bodies_with_pass(graph: StepGraph) -> list[PlacedBody]:
    trace, target = graph.trace, graph.target
    if target.plugin in fixes.WITH_PASS:
        runs = fixes.pass_runs(target.plugin, trace.grappler, trace.remapper_off)
    else:  # a release whose code was not read has the pass if one of its defects was measured there
        measured = [defect.name for defect in defects_of(target) if defect.in_pass]
        has_switch = all(target.measurements.fix_works(name, "turn-off-remapper") for name in measured)
        runs = bool(measured) and not fixes.is_turned_off(trace.grappler, trace.remapper_off and has_switch)
    bodies = graph.bodies if runs else []
    return [body for body in bodies if body.optimized and any(node.device == "GPU" for node in body.nodes)]


def _fusion_around(bias: Node) -> Fusion | None:
    contraction, dtype = bias.inputs[0][0], bias.kind.attrs.get("T")
    if dtype in fixes.UNFUSED_DTYPES or not _fits(bias, fixes.BIAS_ADDS, dtype):
        return None
    if not _fits(contraction, fixes.CONTRACTIONS, dtype) or _value_readers(contraction) != [bias]:
        return None
    readers = _value_readers(bias)
    nodes: tuple[Node, ...] = (contraction, bias)
    if len(readers) == 1 and _fits(readers[0], fixes.ACTIVATIONS, dtype) and readers[0].device == "GPU":
        nodes += (readers[0],)
    if nodes[-1].device != "GPU":
        return None
    return Fusion(nodes, all(map(_is_settled, nodes)))


def _fits(node: Node, ops: Collection[str], dtype: str | None) -> bool:
    """Whether the node can be part of a pattern, at least for some size of batch."""
    is_free = not node.preserved and all(map(_is_left_by_folding, (*node.controls, *node.waiters)))
    return node.op in ops and node.kind.attrs.get("T") == dtype and is_free and not node.frame.eager


def _is_left_by_folding(node: Node) -> bool:
    """Whether the node is what remains of a folded shape.

    Grappler may remove its control edges. They are never made where the batch's size is unknown, as it is when the last
    batch of an epoch is smaller.
    """
    return node.op in ("Const", "NoOp") and node.placed.op != node.op


def _is_settled(node: Node) -> bool:
    return not (node.controls or node.waiters) and len(_value_readers(node)) == len(node.consumers)


def _value_readers(node: Node) -> list[Node]:
    """The node's readers, without the shape queries that Grappler may remove, or turn into a control edge."""
    return [reader for reader in node.consumers if reader.op not in SHAPE_READERS or _stays(reader)]


def _stays(query: Node) -> bool:
    """Whether something needs a dimension that is known only when the step runs."""
    shape = shape_of(query.inputs[0])
    if shape is None:
        return True
    for reader in query.consumers:
        if reader.op not in _FOLDABLE_SHAPE_READERS:
            return True
        start = number(reader.inputs[1]) if reader.op == "StridedSlice" and query.op == "Shape" else None
        if start is not None and -len(shape) <= start < len(shape) and shape[int(start)] is None:
            return True
    return False


# Find the optimizer updates that the plugin's pass fuses and has a defect in: those of Keras 2's Adam and RMSprop.
#
# The plugin also fuses SGD, momentum and Adagrad, with no known defect, so those are not looked for. Its matchers
# expect the operands of each sum and product in one order, which Grappler sets by the nodes' names. Here any order
# matches, but in the one sum by which Keras 3's Adam is known to escape.


class FusedUpdate(NamedTuple):
    op: str
    node: Node  # the assignment to the weight, which the fused op replaces
    body: PlacedBody
    # The plugin deletes this constant whatever else reads it. Beside it is the node of the update that reads it.
    deletes: tuple[Node, Node] | None = None


class _Mismatch(Exception):
    pass


def find_updates(graph: StepGraph) -> Iterator[FusedUpdate]:
    for body in bodies_with_pass(graph):
        for node in body.nodes:
            if (match := _MATCHERS.get(node.op)) and _is_only_write(node) and not node.frame.eager:
                with contextlib.suppress(_Mismatch):
                    yield match(node, body)


def orphaned_updates(updates: list[FusedUpdate]) -> list[FusedUpdate]:
    """The fused updates that delete a constant which some node outside all of them still reads."""
    readers = {update.deletes[1] for update in updates if update.deletes}
    constants = {update.deletes[0] for update in updates if update.deletes}
    still_read = {constant for constant in constants if not readers.issuperset(constant.consumers)}
    return [update for update in updates if update.deletes and update.deletes[0] in still_read]


def _is_only_write(assignment: Node) -> bool:
    """Whether it writes to an argument of the function, and not after another write such as weight decay."""
    variable = assignment.inputs[0]
    earlier = (node for node in assignment.controls if node.op.startswith(("Assign", "ResourceScatter")))
    return variable[0].op == "_Arg" and not any(node.inputs[0] == variable for node in earlier)


def _adam(assignment: Node, body: PlacedBody) -> FusedUpdate:
    """Match `weight -= m * alpha / (sqrt(v) + epsilon)`, after `m += (g - m) * c` and `v += (g * g - v) * c`."""
    _, quotient = _operands(assignment, "_Arg", "RealDiv")
    product, divisor = _operands(quotient, "Mul", "AddV2")
    root, _ = _in_any_order(divisor, "Sqrt", "Const")
    if min(divisor.placed.producers, key=lambda node: node.name) is not root.placed:
        raise _Mismatch
    m, alpha = _in_any_order(product, "ReadVariableOp", "RealDiv")
    _in_any_order(_operands(alpha, "Mul", "Sub")[0], "ReadVariableOp", "Sqrt")
    _in_any_order(_written(m, "AssignAddVariableOp", "Mul"), "Const", "Sub")
    (v,) = _operands(root, "ReadVariableOp")
    if is_amsgrad := any(node.op == "AssignVariableOp" for node in v.controls):
        maximum = _written(v, "AssignVariableOp", "Maximum")
        v = max(_operands(maximum, "ReadVariableOp", "ReadVariableOp"), key=lambda read: len(read.controls))
    _, difference = _in_any_order(_written(v, "AssignAddVariableOp", "Mul"), "Const", "Sub")
    _operands(difference, "Square", "ReadVariableOp")
    return FusedUpdate("ResourceApplyAdamWithAmsgrad" if is_amsgrad else "ResourceApplyAdam", assignment, body)


def _rmsprop(assignment: Node, body: PlacedBody) -> FusedUpdate:
    """Match `weight += -p`, after `p = p * c + rate * g * rsqrt(v + epsilon)` and `v = v * rho + g * g * (1 - rho)`."""
    weight, negated = _operands(assignment, "_Arg", "Neg")
    # Grappler multiplies the smallest factors first. With a gradient of one element, that is not the plugin's order.
    shape = weight.argument.shape if weight.argument else None
    if shape is not None and math.prod(length or 1 for length in shape) == 1:
        raise _Mismatch
    (momentum,) = _operands(negated, "ReadVariableOp")
    terms = _operands(_written(momentum, "AssignVariableOp", "AddV2"), "Mul", "Mul")
    (total,) = _operands(_factor(terms, "Rsqrt")[0], "AddV2")
    average, _ = _in_any_order(total, "ReadVariableOp", "Const")
    _, scaled = _factor(_operands(_written(average, "AssignVariableOp", "AddV2"), "Mul", "Mul"), "Square")
    _, constant = _in_any_order(scaled, "Square", "Const")
    return FusedUpdate("ResourceApplyRMSProp", assignment, body, (constant, scaled))


_MATCHERS = {"AssignSubVariableOp": _adam, "AssignAddVariableOp": _rmsprop}


def _operands(node: Node, *ops: str) -> list[Node]:
    if tuple("AddV2" if each.op in ADDS else each.op for each in node.producers) != ops:
        raise _Mismatch
    return node.producers


def _in_any_order(node: Node, first: str, second: str) -> list[Node]:
    if node.inputs[0][0].op == first:
        return _operands(node, first, second)
    return _operands(node, second, first)[::-1]


def _factor(products: list[Node], op: str) -> tuple[Node, Node]:
    """The factor of this type and the product that reads it, among products that may be nested once."""
    nested = [producer for product in products for producer, _ in product.inputs if producer.op == "Mul"]
    for product in (*products, *nested):
        for factor, _ in product.inputs:
            if factor.op == op:
                return factor, product
    raise _Mismatch


def _written(read: Node, assignment: str, op: str) -> Node:
    """The value, of type `op`, that was assigned to the variable just before this read."""
    for control in read.controls:
        if control.op == assignment and control.inputs[0] == read.inputs[0]:
            return _operands(control, "_Arg", op)[1]
    raise _Mismatch

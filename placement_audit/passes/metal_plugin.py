"""The graph pass of tensorflow-metal, which runs after Grappler's and fuses a contraction with its bias and activation.

The conditions are those of the plugin's `FindContractionWithBias` and `FindContractionWithBiasAndActivation`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from placement_audit.defects import defects_of, fusions
from placement_audit.ir.editing import rewrite
from placement_audit.ir.graph import Node, shape_of
from placement_audit.ir.op_facts import SHAPE_READERS
from placement_audit.ir.trace import OpSpec
from placement_audit.passes.grappler.constant_folding import number
from placement_audit.passes.grappler.pruning import prune
from placement_audit.passes.step_graph import Body, StepGraph

PASS = "use_plugin_optimizers"
UNCERTAIN = "_may_not_fuse"  # an attr of a fused node

# Readers of a partly known shape that Grappler's symbolic shape inference can fold or remove.
_FOLDABLE_SHAPE_READERS = frozenset({"StridedSlice", "GatherV2", "Slice", "Unpack", "BroadcastGradientArgs", "Reshape"})


class Fusion(NamedTuple):
    nodes: tuple[Node, ...]  # the contraction, its bias, and the activation if that fuses too
    certain: bool


def fuse(graph: StepGraph) -> StepGraph:
    """Turn each pattern's last node into the fused op."""
    # The fused op takes the contraction's device. The CPU's kernels for these ops are right, so they need no model.
    found = [fusion for fusion in find_fusions(graph) if fusion.nodes[0].device == "GPU"]
    specs: dict[object, OpSpec] = {}
    for (contraction, bias, *activation), certain in found:
        last, fused_ops = (bias, *activation)[-1], ("BiasAdd", *(node.op for node in activation))
        if (key := (contraction.kind, fused_ops, certain)) not in specs:
            attrs = {**contraction.kind.attrs, "fused_ops": fused_ops, UNCERTAIN: not certain}
            specs[key] = OpSpec(fusions.CONTRACTIONS[contraction.op], attrs)
        absorbed = [contraction, bias] if activation else [contraction]
        pattern = " + ".join((contraction.op, *fused_ops))
        rewrite(last, specs[key], [*contraction.inputs, bias.inputs[1]], PASS, pattern, absorbed)
    if not all(fusion.certain for fusion in found):
        return prune(graph)
    # Nothing else reads or waits for the absorbed nodes, so the whole graph need not be searched.
    gone = {node for fusion in found for node in fusion.nodes[:-1]}
    for body in graph.bodies if gone else ():
        body.nodes = [node for node in body.nodes if node not in gone]
    for producer in {producer for node in gone for producer, _ in node.inputs}:
        producer.consumers = [reader for reader in producer.consumers if reader not in gone]
    return graph


def find_fusions(graph: StepGraph) -> Iterator[Fusion]:
    for body in bodies_with_pass(graph):
        for bias in body.nodes:
            if bias.op in fusions.BIAS_ADDS and (fusion := _fusion_around(bias)):
                yield fusion


def bodies_with_pass(graph: StepGraph) -> list[Body]:
    trace, target = graph.trace, graph.target
    if target.plugin in fusions.WITH_PASS:
        runs = fusions.pass_runs(target.plugin, trace.grappler, trace.remapper_off)
    else:  # a release whose code was not read has the pass if one of its defects was measured there
        measured = [defect.name for defect in defects_of(target) if defect.in_pass]
        has_switch = all(target.measurements.fix_works(name, "turn-off-remapper") for name in measured)
        runs = bool(measured) and not fusions.is_turned_off(trace.grappler, trace.remapper_off and has_switch)
    bodies = graph.bodies if runs else []
    return [body for body in bodies if body.optimized and any(node.device == "GPU" for node in body.nodes)]


def _fusion_around(bias: Node) -> Fusion | None:
    contraction, dtype = bias.inputs[0][0], bias.kind.attrs.get("T")
    if dtype in fusions.UNFUSED_DTYPES or not _fits(bias, fusions.BIAS_ADDS, dtype):
        return None
    if not _fits(contraction, fusions.CONTRACTIONS, dtype) or _value_readers(contraction) != [bias]:
        return None
    readers = _value_readers(bias)
    nodes: tuple[Node, ...] = (contraction, bias)
    if len(readers) == 1 and _fits(readers[0], fusions.ACTIVATIONS, dtype) and readers[0].device == "GPU":
        nodes += (readers[0],)
    if nodes[-1].device != "GPU":
        return None
    return Fusion(nodes, all(map(_is_settled, nodes)))


def _fits(node: Node, ops: Collection[str], dtype: str | None) -> bool:
    """Whether the node can be part of a pattern, at least for some size of batch."""
    is_free = not node.preserved and all(map(_is_left_by_folding, (*node.controls, *node.waiters)))
    return node.op in ops and node.kind.attrs.get("T") == dtype and is_free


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

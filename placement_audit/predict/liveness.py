"""Relate the placed graph to the optimized one, and find where each op's result goes."""

from __future__ import annotations

from placement_audit.graph.node import Node
from placement_audit.graph.op_facts import CALLS
from placement_audit.predict.step_graph import StepGraph
from placement_audit.support.iterables import reachable

_STEP_PHASES = frozenset({"forward", "loss", "backward", "optimizer"})


class Liveness:
    """Answers for placed nodes. What runs at all was decided by pruning and folding, and is only looked up here."""

    def __init__(self, placed: StepGraph, optimized: StepGraph) -> None:
        running = [node for node in optimized.nodes if node.op not in ("Const", "NoOp")]
        self._workers = {source: node for node in running if node.rewrite for source in node.rewrite.sources}
        self._workers.update({node.placed: node for node in running})
        self._merged = optimized.merged
        self._lasting: set[Node] = set()
        self._useful: set[Node] = set()
        for body in placed.bodies:
            ends = [node for node in body.nodes if node.op == "_Retval" or (node.kind.stateful and _writes(node))]
            lasting = set(reachable(ends, lambda node: node.producers))
            self._lasting |= lasting
            if body.caller is None or body.caller in self._useful:
                self._useful |= _useful(lasting, ends)

    def worker(self, node: Node) -> Node | None:
        """The optimized node that does this one's work; None if it is dead, constant, or changes nothing."""
        return self._workers.get(self._merged.get(node, node))

    def has_lasting_effect(self, node: Node) -> bool:
        """Whether its data reaches a result, or a write to a variable, table or file. A check's does not."""
        return node in self._lasting

    def is_useful(self, node: Node) -> bool:
        """Whether its data reaches the outputs, the loss or a weight update, and not just a metric."""
        return node in self._useful


def _writes(node: Node) -> bool:
    return node.op in CALLS or node.is_dataset_loop or (not node.outputs and node.op not in ("Assert", "PrintV2"))


def _useful(lasting: set[Node], ends: list[Node]) -> set[Node]:
    """The step's own ops and results, and whatever else flows into one without being part of a metric."""
    useful = {node for node in lasting if node.origin.phase in _STEP_PHASES}
    useful.update(node for node in ends if node.origin.phase != "metric")
    others = {node for node in lasting - useful if node.origin.phase != "metric"}
    feeding = [node for node in others if not useful.isdisjoint(node.consumers)]
    return useful.union(reachable(feeding, lambda node: others.intersection(node.producers)))

"""The graph of one step, as it is placed or as it is optimized, and how the two relate."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

from placement_audit.graph.node import Node
from placement_audit.graph.op_facts import CALLS
from placement_audit.graph.trace import OpSpec, Trace
from placement_audit.predict.colocation import Problem
from placement_audit.predict.inlining import must_compile
from placement_audit.predict.placer import Support, support_of
from placement_audit.support.iterables import reachable
from placement_audit.targets import Target

_STEP_PHASES = frozenset({"forward", "loss", "backward", "optimizer"})


@dataclass
class PlacedBody:
    """A function that TensorFlow places and optimizes on its own, with its calls inlined."""

    caller: Node | None  # None for the step's own function
    nodes: list[Node]  # in the program's order once placed, and in topological order once optimized
    compiled: bool = False  # by XLA
    optimized: bool = False  # Grappler runs on it

    @property
    def is_dataset_loop(self) -> bool:
        return self.caller is not None and self.caller.is_dataset_loop


@dataclass
class StepGraph:
    trace: Trace
    target: Target
    bodies: list[PlacedBody] = field(default_factory=list)  # callers first
    problems: list[Problem] = field(default_factory=list)  # what stops the placer, in terms of the placed nodes
    merged: dict[Node, Node] = field(default_factory=dict)  # for a placed node, the equal one that does its work

    @property
    def nodes(self) -> list[Node]:
        """The nodes of every body."""
        return self.bodies[0].nodes if len(self.bodies) == 1 else [n for body in self.bodies for n in body.nodes]

    @property
    def devices(self) -> tuple[str, ...]:
        return ("GPU", "CPU") if self.trace.has_gpu else ("CPU",)

    @functools.cached_property
    def support(self) -> Callable[[OpSpec], Support]:
        return functools.cache(functools.partial(support_of, self.target, self.devices))

    @property
    def default_device(self) -> str:
        return "CPU" if self.trace.device_scope == "CPU" or not self.trace.has_gpu else "GPU"

    @property
    def is_compiled_whole(self) -> bool:
        """Whether `jit_compile` is on. Most releases of Keras call the compiled step from a function that is not."""
        by_keras = (node for node in self.nodes if node.kind.callees and not any(node.origin))
        return self.trace.compiled_with_xla or (self.trace.step != "call" and any(map(must_compile, by_keras)))

    def enables(self, option: str) -> bool:
        """Whether the program leaves this pass of Grappler's on."""
        return self.trace.grappler.get(option) is not False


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

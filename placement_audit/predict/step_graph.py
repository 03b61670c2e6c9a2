"""The graph of one step, as it is placed or as it is optimized."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

from placement_audit.graph.node import Node
from placement_audit.graph.trace import OpSpec, Trace
from placement_audit.predict.colocation import Problem
from placement_audit.predict.inlining import must_compile
from placement_audit.predict.placer import Support, support_of
from placement_audit.targets import Target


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

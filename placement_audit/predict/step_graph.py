"""The graph of one step: how it is placed, function by function, and how that relates to the optimized one."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from placement_audit.graph.node import Frame, Node, source_of
from placement_audit.graph.op_facts import CALLS, CONDITIONALS, LOOPS
from placement_audit.graph.trace import Argument, OpSpec, Trace
from placement_audit.predict.colocation import Problem
from placement_audit.predict.lowering import Instantiation, check_limits, is_call, loop_frame, must_compile, op_graph
from placement_audit.predict.placer import Support, handed_back, place, support_of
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


def place_step(trace: Trace, target: Target) -> StepGraph:
    """Lower and place the traced function, and then each function that it runs without inlining."""
    check_limits(trace.functions, trace.entry)
    step, numbers = StepGraph(trace, target), itertools.count()
    pending = [Instantiation(trace.entry, trace.arguments, Frame(compiled=trace.compiled_with_xla, eager=trace.eager))]
    for each in pending:
        nodes = _place(step, each, numbers)
        pending += [inner for node in nodes if node.kind.callees for inner in _run_by(step, node)]
        nodes.sort(key=lambda node: node.position)
        step.bodies.append(PlacedBody(each.caller, nodes, compiled=each.frame.compiled))
    return step


def use_devices(graph: StepGraph, devices: Mapping[str, str]) -> None:
    """Overrule the placer, and what it objected to, with the devices of a real run, by node name."""
    graph.problems.clear()
    for node in graph.nodes:
        if (device := devices.get(node.full_name, node.device)) != node.device:
            node.device = device
            node.on_host = device == "CPU" or graph.support(node.kind).host_memory


def _place(step: StepGraph, instantiation: Instantiation, numbers: Iterator[int]) -> list[Node]:
    trace, devices, caller = step.trace, step.devices, instantiation.caller
    default = caller.device if caller else step.default_device
    if caller and caller.is_dataset_loop:  # its function has no default device, whatever scope is around the loop
        default = devices[0]
    nodes = op_graph(trace, instantiation, sorted(devices, key=lambda device: device != default))
    if instantiation.frame.compiled:  # one launch on one device: the placer never sees inside
        number = caller.group if caller else next(numbers)
        for node in nodes:
            node.supported, node.device, node.group = step.support(node.kind).devices, default, number
        return nodes
    support = {kind: step.support(kind) for kind in {node.kind for node in nodes}}
    for node in nodes:
        node.supported = support[node.kind].devices
        if node.op in CALLS:
            node.handed_back = handed_back(trace.functions, node.kind.callees[0])
        if node.frame.single_device and default not in node.supported and (node.consumers or node.kind.stateful):
            node.assigned = default
    step.problems += place(nodes, devices, default, numbers, trace.soft_placement, step.target)
    for node in nodes:
        node.on_host = node.device == "CPU" or support[node.kind].host_memory
    return nodes


def _run_by(step: StepGraph, node: Node) -> Iterator[Instantiation]:
    """The functions that `node` runs. Those of the input pipeline are left out."""
    if node.is_dataset_loop and not node.frame.compiled:
        frame = node.frame._replace(function=node.full_name, single_device=False, in_dataset_loop=True)
        yield Instantiation(node.kind.callees[0], _dataset_loop_arguments(step.trace, node), frame, node)
    if not (is_call(node) or node.op in CONDITIONALS or node.op in LOOPS or node.op == "For"):
        return
    compiled = node.frame.compiled or must_compile(node)
    if compiled and node.device == "GPU" and not step.target.has_xla:
        return  # it never starts
    # A For's body takes the counter, where the op takes its start, limit and step.
    given = node.inputs[1 if node.op in CONDITIONALS else 2 if node.op == "For" else 0 :]
    arguments = tuple(_argument(producer, port, node) for producer, port in given)
    frame = loop_frame(node, step.trace) if node.op in LOOPS else node.frame
    for way, callee in enumerate(node.kind.callees):
        function = node.full_name if is_call(node) else f"{node.full_name}/{way}"
        inner = frame.calling(callee)._replace(function=function, compiled=compiled, single_device=node.op not in CALLS)
        yield Instantiation(_implementation_for(step.trace, callee, node.device), arguments, inner, node)


def _dataset_loop_arguments(trace: Trace, loop: Node) -> tuple[Argument, ...]:
    """`CapturedFunction::Instantiate`: the state and the element are on the op's device, and the captures come last."""
    function, captures = trace.functions[loop.kind.callees[0]], len(loop.kind.attrs["Targuments"])
    declared = function.nodes[: function.arity - captures]
    return (
        *(Argument(node.name, "data", *node.outputs[0], device=loop.device) for node in declared),
        *(_argument(producer, port, loop) for producer, port in loop.inputs[len(loop.inputs) - captures :]),
    )


def _argument(producer: Node, port: int, call: Node) -> Argument:
    dtype, shape = producer.outputs[port]
    if dtype != "resource":
        return Argument(producer.name, "data", dtype, shape, device=call.device)
    producer, _ = source_of((producer, port), ("Identity", "Switch", "Enter"))
    known = producer.argument or Argument(producer.name, "resource", dtype)
    return replace(known, device=producer.device)


def _implementation_for(trace: Trace, name: str, device: str) -> str:
    """Grappler's implementation selector: it swaps in the sibling that prefers the call's device, kernels unseen."""

    def interface(candidate: str) -> tuple[object, ...]:
        attrs = trace.functions[candidate].attrs
        return attrs.get("api_implements"), "forward_function_name" in attrs, "backward_function_name" in attrs

    if "api_implements" not in trace.functions[name].attrs:
        return name
    siblings = (other for other in (name, *trace.functions) if interface(other) == interface(name))
    preferred = (other for other in siblings if trace.functions[other].attrs.get("api_preferred_device") == device)
    return next(preferred, name)


def complete_origins(graph: StepGraph) -> None:
    """Give an update, or a sum of gradients, the layer of its inputs, where they have just one."""
    for node in graph.nodes:
        layer, source, phase = node.origin
        if layer is None and (phase == "optimizer" or (phase == "backward" and node.op == "AddN")):
            origins = {producer.origin.layer: producer.origin for producer, _ in node.inputs if producer.origin.layer}
            if len(origins) == 1:
                layer, origin = origins.popitem()
                node.origin = node.origin._replace(layer=layer, source=source or origin.source)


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

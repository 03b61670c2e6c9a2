"""Place a whole step: its own graph, then each function that stays un-inlined and is placed when it first runs."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping

from placement_audit.graph.node import Frame, Node, source_of
from placement_audit.graph.op_facts import CALLS, CONDITIONALS, LOOPS
from placement_audit.graph.trace import Argument, Trace
from placement_audit.predict.inlining import check_limits, is_call, must_compile
from placement_audit.predict.lowering import Instantiation, loop_frame, op_graph
from placement_audit.predict.placer import handed_back, place
from placement_audit.predict.step_graph import PlacedBody, StepGraph
from placement_audit.targets import Target


def place_step(trace: Trace, target: Target) -> StepGraph:
    """Lower and place the traced function, and then each function that it runs without inlining."""
    check_limits(trace.functions, trace.entry)
    step, numbers = StepGraph(trace, target), itertools.count()
    pending = [Instantiation(trace.entry, trace.arguments, Frame(compiled=trace.compiled_with_xla))]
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
        inner = frame._replace(function=function, compiled=compiled, single_device=node.op not in CALLS)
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
    return dataclasses.replace(known, device=producer.device)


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

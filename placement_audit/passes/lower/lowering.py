"""From a function to its op graph: `PinArgsAndRets`, then `LowerFunctionalOpsPass`."""

from __future__ import annotations

from collections.abc import Sequence

from placement_audit.ir.devices import parse_device
from placement_audit.ir.editing import link
from placement_audit.ir.graph import Frame, Node, current, current_control
from placement_audit.ir.op_facts import CONDITIONALS, LOOPS
from placement_audit.ir.trace import Argument, Function, Origin, Trace
from placement_audit.passes.lower.builder import GraphBuilder, device_of, inherited
from placement_audit.passes.lower.control_flow import lower_case, lower_if, lower_while
from placement_audit.passes.lower.inlining import inlinable, inline, is_call


def op_graph(
    trace: Trace,
    name: str,
    arguments: Sequence[Argument],
    devices: Sequence[str],
    *,
    caller: Node | None = None,
    frame: Frame | None = None,
) -> list[Node]:
    """The nodes in the order in which the placer visits them. `devices` are the types present, the default first."""
    builder = GraphBuilder(trace)
    _instantiate(builder, trace.functions[name], arguments, devices, caller, frame or Frame())
    for node in builder.nodes:  # expanding appends to the list, so nested constructs get their turn
        if not node.kind.callees:
            continue
        if inlinable(builder, node):
            inline(builder, node)
        elif node.kind.attrs.get("_lower_using_switch_merge") and node.op in CONDITIONALS | LOOPS:
            (lower_while if node.op in LOOPS else lower_if if node.op.endswith("If") else lower_case)(builder, node)
    return _connected([node for node in builder.nodes if node.replacement is None])


def _instantiate(
    builder: GraphBuilder,
    function: Function,
    arguments: Sequence[Argument],
    devices: Sequence[str],
    caller: Node | None,
    frame: Frame,
) -> None:
    nodes = builder.nodes
    for position, template in enumerate(function.nodes):
        origin = inherited(template.origin, caller.origin) if caller else template.origin
        name, kind, _, _, outputs, device, colocate, _ = template
        nodes.append(Node(name, kind, [], [], outputs, device, colocate, origin, frame, position, original=True))
    for node, template in zip(nodes, function.nodes, strict=True):
        node.inputs = [(nodes[index], port) for index, port in template.inputs]
        node.controls = [nodes[index] for index in template.controls]
    for node, argument in zip(nodes, arguments, strict=False):
        node.assigned, node.argument = argument.device, argument
        node.origin = node.origin if caller else Origin(argument.layer)
    for name, index, port in function.returns:
        result = builder.add(nodes[index], f"{name}_RetVal", "_Retval", [(nodes[index], port)], device="")
        result.position = len(nodes)
        if caller is not None and result.outputs[0].dtype != "resource":
            result.assigned = caller.device
        else:
            _pin_result(result, devices)


def _pin_result(result: Node, devices: Sequence[str]) -> None:
    producer = result.inputs[0][0]
    while producer.op == "Identity" and not producer.requested and not producer.colocate:
        producer = producer.inputs[0][0]
    dtype = result.outputs[0].dtype
    if producer.colocate:
        result.colocate = producer.colocate[:1]
    elif not (dtype == "resource" and is_call(producer)) and (dtype != "variant" or producer.op == "_Arg"):
        wanted = parse_device(device_of(producer))
        if wanted.type is not None:
            result.assigned = wanted.type if wanted.type in devices and not wanted.number else devices[0]


def _connected(nodes: list[Node]) -> list[Node]:
    for node in nodes:
        for producer, _ in node.inputs:
            if producer.replacement is not None:
                node.inputs = [*map(current, node.inputs)]
                break
        if node.controls:
            node.controls = list(dict.fromkeys(map(current_control, node.controls)))
    link(nodes)
    return nodes

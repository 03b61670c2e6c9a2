"""From a function to its op graph: `PinArgsAndRets`, then `LowerFunctionalOpsPass`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from placement_audit.graph.devices import parse_device
from placement_audit.graph.node import Endpoint, Frame, Node, current, link, source_of
from placement_audit.graph.op_facts import CONDITIONALS, LOOPS, is_fused_rnn
from placement_audit.graph.trace import Argument, Origin, Trace
from placement_audit.predict.inlining import GraphBuilder, device_of, inherited, inlinable, inline, is_call

_KEEP_SCALARS = ("Identity", "Switch", "Enter", "Max", "Cast")


class Instantiation(NamedTuple):
    """A function that is placed on its own."""

    function: str
    arguments: Sequence[Argument]
    frame: Frame
    caller: Node | None = None  # None for the step's own function


def loop_frame(loop: Node, trace: Trace) -> Frame:
    """The frame of the loop's body."""
    if trace.step != "call" and loop.origin.phase is None and loop.origin.source is None:
        return loop.frame  # Keras's own loop for `steps_per_execution`, each turn of which is a step
    turns, outer = _turns(loop, trace), loop.frame.repeats
    return loop.frame._replace(in_loop=True, repeats=turns * outer if turns and outer else None)


def _turns(loop: Node, trace: Trace) -> int | None:
    # `tf.while_loop` passes its counter first and its `maximum_iterations` second.
    if len(loop.inputs) > 1:
        limit, _ = source_of(loop.inputs[1], _KEEP_SCALARS)
        if limit.op == "Const" and limit.kind.attrs.get("value", -1) >= 0:
            return int(limit.kind.attrs["value"])
    if (recurrent := trace.recurrent.get(loop.origin.layer or "")) and recurrent.time_steps:
        return recurrent.time_steps
    if loop.origin.phase == "backward" and len(loop.inputs) > 2:
        return _turns_of_forward_loop(source_of(loop.inputs[2], _KEEP_SCALARS)[0], trace)
    # Keras 2 gives no limit, but runs once for each element of the list that the loop reads.
    lists = (current(endpoint)[0] for endpoint in loop.inputs)
    shapes = (node.input_types[0].shape for node in lists if node.op == "TensorListFromTensor")
    return next((shape[0] for shape in shapes if shape), None)


def _turns_of_forward_loop(counter: Node, trace: Trace) -> int | None:
    """A gradient's loop is given the final counter of the loop that it differentiates, lowered or not."""
    if counter.op in LOOPS:
        return _turns(counter, trace)
    inside = counter.inputs[0][0].frame.repeats if counter.op == "Exit" else None
    return inside // counter.frame.repeats if inside and counter.frame.repeats else None


def lower_conditional(builder: GraphBuilder, node: Node) -> None:
    """`CondBuilder` and `CaseBuilder`, which differ in their names and in what they colocate."""
    name, attrs, is_if = functools.partial(builder.new_name, node.name), node.kind.attrs, node.op.endswith("If")
    if is_if:
        op, selector_name, merge_name, shared = "Switch", "switch_pred", "output", node.colocate
        branches = [(name("then"), attrs["then_branch"], 1), (name("else"), attrs["else_branch"], 0)]
    else:
        op, selector_name, merge_name, shared = "_SwitchN", "branch_index", "merge", ()
        branches = [(name(f"branch{port}"), callee, port) for port, callee in enumerate(attrs["branches"])]
    add, ways = functools.partial(builder.add, node, colocate=shared), len(branches)
    choice, *given = map(current, node.inputs)
    selector = add(name(selector_name), op, [choice] * 2, node.controls, outputs=ways)
    labels = ("f", "t") if is_if else range(ways)
    pivots = [add(name(f"pivot_{label}"), "Identity", [(selector, port)]) for port, label in enumerate(labels)]
    switches = []
    for source, port in given:
        switches.append(add(name(source.name), op, [(source, port), choice], outputs=ways, device=source.requested))
        # TensorFlow means to colocate a Case's with their producers too, but leaves out the "loc:@" that would do so.
        switches[-1].colocate = (source.name,) if is_if else ()
    # Beside a fused RNN kernel, the other branch runs only for a mask that it cannot take.
    fused = {f for _, f, _ in branches if any(is_fused_rnn(each.kind.op) for each in builder.functions[f].nodes)}
    calls = []
    for call_name, callee, port in branches:
        frame = node.frame._replace(is_rnn_fallback_branch=True) if fused and callee not in fused else node.frame
        calls.append(builder.add_call(node, call_name, callee, [(switch, port) for switch in switches], frame))
        calls[-1].controls = [pivots[port]]
    merges = [add(name(merge_name), "Merge", [(call, port) for call in calls]) for port in range(len(node.outputs))]
    for merge, declared in zip(merges, node.outputs, strict=True):
        merge.outputs = (declared,)
    done = add(name("branch_executed"), "Merge", [(pivots[port], 0) for _, _, port in branches], calls)
    builder.add(node, node.name, "NoOp", controls=[done])
    node.replacement = [(merge, 0) for merge in merges], done


def lower_while(builder: GraphBuilder, node: Node) -> None:
    name = functools.partial(builder.new_name, node.name)

    def carry(part: str, op: str, like: Node, inputs: list[Endpoint], frame: Frame, outputs: int = 1) -> Node:
        added = builder.add(node, name(part), op, inputs, outputs=outputs, device=like.requested, frame=frame)
        added.assigned = like.assigned
        return added

    cond_name, body_name = name("cond"), name("body")
    given = [current(endpoint) for endpoint in node.inputs]
    inside = loop_frame(node, builder.trace)
    passed_through = {index for _, index, _ in builder.functions[node.kind.attrs["body"]].returns}
    # A resource that the body hands back unchanged enters the loop, and needs none of the other nodes.
    varying = [i for i, declared in enumerate(node.outputs) if declared.dtype != "resource" or i not in passed_through]

    enters = [carry("enter", "Enter", source, [(source, port)], node.frame) for source, port in given]
    if node.controls:
        gate = builder.add(node, name("LoopControlInputs"), "NoOp", controls=node.controls)
        for enter in enters:
            enter.controls = [gate]
    merges = {i: carry("merge", "Merge", enters[i], [(enters[i], 0)], inside) for i in varying}
    cond_inputs = [(merges.get(i, enter), 0) for i, enter in enumerate(enters)]
    cond = builder.add_call(node, cond_name, node.kind.attrs["cond"], cond_inputs, inside)
    cond.controls = [merges[varying[0]]]
    go_on = builder.add(node, name("LoopCond"), "LoopCond", [(cond, 0)], frame=inside)
    switches = {
        i: carry(f"{given[i][0].name}_switch", "Switch", merge, [(merge, 0), (go_on, 0)], inside, outputs=2)
        for i, merge in merges.items()
    }
    body_inputs = [(switches[i], 1) if i in switches else (enter, 0) for i, enter in enumerate(enters)]
    body = builder.add_call(node, body_name, node.kind.attrs["body"], body_inputs, inside)
    body.controls = [builder.add(node, name("loop_body_control"), "Identity", [body_inputs[varying[0]]], frame=inside)]
    exits = {i: carry("exit", "Exit", switch, [(switch, 0)], node.frame) for i, switch in switches.items()}
    done = builder.add(node, name("LoopExecuted"), "NoOp", controls=list(exits.values()))
    builder.add(node, node.name, "NoOp", controls=[done])
    for i, merge in merges.items():
        again = carry("next_iteration", "NextIteration", merge, [(body, i)], inside)
        again.controls = [body]
        merge.inputs.append((again, 0))
    node.replacement = [(exits[i], 0) if i in exits else endpoint for i, endpoint in enumerate(given)], done


def op_graph(trace: Trace, instantiation: Instantiation, devices: Sequence[str]) -> list[Node]:
    """The nodes in the order in which the placer visits them. `devices` are the types present, the default first."""
    builder = GraphBuilder(trace)
    _instantiate(builder, instantiation, devices)
    for node in builder.nodes:  # expanding appends to the list, so nested constructs get their turn
        if not node.kind.callees:
            continue
        if inlinable(builder, node):
            inline(builder, node)
        elif node.kind.attrs.get("_lower_using_switch_merge") and node.op in CONDITIONALS | LOOPS:
            (lower_while if node.op in LOOPS else lower_conditional)(builder, node)
    return _connected([node for node in builder.nodes if node.replacement is None])


def _instantiate(builder: GraphBuilder, instantiation: Instantiation, devices: Sequence[str]) -> None:
    function_name, arguments, frame, caller = instantiation
    function, nodes = builder.functions[function_name], builder.nodes
    for position, template in enumerate(function.nodes):
        origin = inherited(template.origin, caller.origin) if caller else template.origin
        name, kind, _, _, outputs, device, colocate, _ = template
        nodes.append(Node(name, kind, [], (), outputs, device, colocate, origin, frame, position, original=True))
    for node, template in zip(nodes, function.nodes, strict=True):
        node.inputs = [(nodes[index], port) for index, port in template.inputs]
        if template.controls:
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
            node.controls = list(dict.fromkeys(map(_current_control, node.controls)))
    link(nodes)
    return nodes


def _current_control(node: Node) -> Node:
    while node.replacement is not None:
        node = node.replacement[1]
    return node

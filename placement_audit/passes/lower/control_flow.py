"""TensorFlow's lowering of If, Case and While into Switch, Merge, Enter and Exit."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from placement_audit.ir.graph import Endpoint, Frame, Node, current
from placement_audit.ir.op_facts import is_fused_rnn
from placement_audit.ir.trace import Function
from placement_audit.passes.lower.builder import GraphBuilder
from placement_audit.passes.lower.loop_counts import loop_frame


def lower_if(builder: GraphBuilder, node: Node) -> None:
    name = functools.partial(builder.new_name, node.name)
    call_names = name("then"), name("else")
    callees = node.kind.attrs["then_branch"], node.kind.attrs["else_branch"]
    predicate, *given = map(current, node.inputs)
    shared = node.colocate
    switch = builder.add(
        node, name("switch_pred"), "Switch", [predicate] * 2, node.controls, outputs=2, colocate=shared
    )
    pivot_f = builder.add(node, name("pivot_f"), "Identity", [(switch, 0)], colocate=shared)
    pivot_t = builder.add(node, name("pivot_t"), "Identity", [(switch, 1)], colocate=shared)
    switches = [
        builder.add(node, name(source.name), "Switch", [(source, port), predicate], outputs=2, device=source.requested)
        for source, port in given
    ]
    for switch, (source, _) in zip(switches, given, strict=True):
        switch.colocate = (source.name,)
    calls = [
        builder.add_call(node, call_name, callee, [(switch, port) for switch in switches], frame)
        for call_name, callee, port, frame in zip(
            call_names, callees, (1, 0), _frames(builder, node, callees), strict=True
        )
    ]
    _join(builder, node, calls, [pivot_t, pivot_f], "output", shared)


def lower_case(builder: GraphBuilder, node: Node) -> None:
    name = functools.partial(builder.new_name, node.name)
    callees = node.kind.attrs["branches"]
    ways = len(callees)
    call_names = [name(f"branch{way}") for way in range(ways)]
    index, *given = map(current, node.inputs)
    selector = builder.add(node, name("branch_index"), "_SwitchN", [index] * 2, node.controls, outputs=ways)
    pivots = [builder.add(node, name(f"pivot_{way}"), "Identity", [(selector, way)]) for way in range(ways)]
    # TensorFlow means to colocate these with their producers, but leaves out the "loc:@" that would make it so.
    switches = [
        builder.add(node, name(source.name), "_SwitchN", [(source, port), index], outputs=ways, device=source.requested)
        for source, port in given
    ]
    calls = [
        builder.add_call(node, call_names[way], callees[way], [(switch, way) for switch in switches], frame)
        for way, frame in enumerate(_frames(builder, node, callees))
    ]
    _join(builder, node, calls, pivots, "merge", ())


def _join(
    builder: GraphBuilder, node: Node, calls: list[Node], pivots: list[Node], role: str, shared: tuple[str, ...]
) -> None:
    for call, pivot in zip(calls, pivots, strict=True):
        call.controls = [pivot]
    merges = [
        builder.add(node, builder.new_name(node.name, role), "Merge", [(c, port) for c in calls], colocate=shared)
        for port in range(len(node.outputs))
    ]
    for merge, declared in zip(merges, node.outputs, strict=True):
        merge.outputs = (declared,)
    name = builder.new_name(node.name, "branch_executed")
    done = builder.add(node, name, "Merge", [(pivot, 0) for pivot in pivots], calls, colocate=shared)
    builder.add(node, node.name, "NoOp", controls=[done])
    node.replacement = [(merge, 0) for merge in merges], done


def _frames(builder: GraphBuilder, node: Node, callees: tuple[str, ...]) -> list[Frame]:
    """The branches' frames. Beside a fused RNN kernel, the other branch runs only for a mask that it cannot take."""
    fused = [_has_fused_rnn(builder.functions, callee) for callee in callees]
    return [
        node.frame._replace(is_rnn_fallback_branch=True) if any(fused) and not is_fused else node.frame
        for is_fused in fused
    ]


def _has_fused_rnn(functions: Mapping[str, Function], name: str) -> bool:
    function = functions[name]
    return any(is_fused_rnn(node.kind.op) for node in function.nodes)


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

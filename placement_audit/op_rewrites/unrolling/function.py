"""Find the nodes of a function that share lists, such as a loop and its gradient, and unroll each such group."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import networkx

from placement_audit.compat.op_defs import attrs_of
from placement_audit.compat.types import Proto
from placement_audit.ir.op_facts import CALLS, LOOPS
from placement_audit.op_rewrites.body import Body
from placement_audit.op_rewrites.op import Refusal
from placement_audit.op_rewrites.records import FLOATS
from placement_audit.op_rewrites.unrolling.evaluator import LIST_MAKERS, Evaluator, Waits, can_inline
from placement_audit.op_rewrites.unrolling.lists import TensorList
from placement_audit.op_rewrites.unrolling.nodes import NewNodes, Site, Value
from placement_audit.op_rewrites.unrolling.steps import in_order, step_of


def unroll_loops(body: Body, max_steps: int, max_nodes: int) -> None:
    for group in list(_groups(body)):
        loops = [node for node in group if node.op in LOOPS or node.op in CALLS] or group[:1]
        try:
            max_nodes -= _unroll(body, group, max_steps, max_nodes)
        except Refusal as refusal:
            body.refused(loops[0], str(refusal))
        else:
            for loop in loops:
                body.applied(loop)


def _list_dtypes(body: Body, node: Proto) -> set[str]:
    """The dtypes of the lists that start at this node."""
    if node.op in LIST_MAKERS:
        return {attrs_of(node)["element_dtype"]}
    if node.op in CALLS and "variant" in map(body.dtype, body.outputs(node)) and can_inline(body, node):
        callee = body.callee(node.attr["f"].func.name)
        return {dtype for inner in callee.of_type(*LIST_MAKERS, *CALLS) for dtype in _list_dtypes(callee, inner)}
    return set()


def _groups(body: Body) -> Iterator[list[Any]]:
    """The groups that hold floating-point data and are not pinned to the CPU, each in topological order."""
    starts = {node.name: found for node in body.of_type(*LIST_MAKERS, *CALLS) if (found := _list_dtypes(body, node))}
    if not starts:
        return
    ordered, sharing = in_order(body), networkx.empty_graph(starts)
    for node in ordered:
        for reference in body.inputs(node):
            if (source := reference.partition(":")[0]) in sharing and body.dtype(reference) == "variant":
                sharing.add_edge(source, node.name)
    for names in networkx.connected_components(sharing):
        group = [node for node in ordered if node.name in names]
        dtypes = {dtype for name in names for dtype in starts.get(name, ())}
        if len(group) == 1:  # a TensorArray that is filled with `unstack` leaves its first list unused
            continue
        if "string" not in dtypes and not dtypes.isdisjoint(FLOATS) and not any(map(body.is_pinned, group)):
            yield group


def _unroll(body: Body, group: list[Any], max_steps: int, max_nodes: int) -> int:
    """Replace the group and return how many nodes that adds, or raise `Refusal` with nothing changed."""
    nodes = NewNodes(f"{group[-1].name}/unrolled/", max_nodes)
    evaluator = Evaluator(body, nodes, max_steps)
    values: dict[str, Any] = {}
    finished: dict[str, str] = {}

    def lookup(reference: str) -> Any:
        if reference in values:
            return values[reference]
        inner = values.get(body.origin(reference))  # such as the count of turns, which the gradient's loop is given
        known = inner.known if isinstance(inner, Value) else body.operand(reference)
        return Value(reference, known)

    for node in group:
        step = step_of(body, node)
        waits: Waits = tuple(finished.get(name, name) for name in step.controls)
        outputs, done = evaluator.run(step, list(map(lookup, step.inputs)), waits)
        values.update(zip(step.outputs, outputs, strict=True))
        finished[node.name] = nodes.join(Site(step.function, node.name, ""), done)
    if any(isinstance(values.get(reference), TensorList) for reference in body.definition.ret.values()):
        raise Refusal("its lists leave the function, as they do when the gradient is taken outside it")

    read = {x for node in body.nodes.values() if node.name not in finished for x in node.input}
    read.update(body.definition.ret.values())
    results = {x: value.reference for x, value in values.items() if x in read and isinstance(value, Value)}
    count = nodes.add_to(body, [*results.values(), *finished.values()])
    for draws in evaluator.draws.values():
        draws.replace(body)
    for node in group:
        done_name = finished[node.name]
        # Nothing reads the other outputs once the group is gone.
        body.remove(node, [results.get(x, f"^{done_name}") for x in body.outputs(node)], [done_name])
    return count

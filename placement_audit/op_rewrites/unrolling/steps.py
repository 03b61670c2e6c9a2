"""Read a function once into what each turn of a loop needs to know about it."""

from __future__ import annotations

import graphlib
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from placement_audit.compat.op_defs import attrs_of, function_attrs, op_def
from placement_audit.compat.types import Proto
from placement_audit.op_rewrites.body import Body
from placement_audit.op_rewrites.op import Operand


class Step(NamedTuple):
    node: Any
    function: str
    attrs: Mapping[str, Any]
    inputs: list[str]
    controls: list[str]  # names of nodes
    outputs: Mapping[str, Operand]  # by reference
    key: Hashable | None  # equal for nodes that compute the same from the same inputs; None for a stateful one


def step_of(body: Body, node: Proto) -> Step:
    outputs = {
        output: body.operand(output) if node.op == "Const" else Operand(body.dtype(output), body.shape(output))
        for output in body.outputs(node)
    }
    controls = [reference[1:] for reference in node.input if reference[0] == "^"]
    key = node.op, *((name, node.attr[name].SerializeToString(deterministic=True)) for name in sorted(node.attr))
    return Step(
        node,
        body.call.function,
        attrs_of(node),
        body.inputs(node),
        controls,
        outputs,
        None if is_stateful(node) else key,
    )


def is_stateful(node: Proto) -> bool:
    return bool(getattr(op_def(node.op), "is_stateful", True))  # an old `Defun` has no op definition


def in_order(body: Body) -> list[Any]:
    """The nodes, each after those that it reads or waits for."""
    sources = {name: [x.lstrip("^").partition(":")[0] for x in node.input] for name, node in body.nodes.items()}
    return [body.nodes[name] for name in graphlib.TopologicalSorter(sources).static_order() if name in body.nodes]


def callees(node: Proto) -> list[str]:
    if op_def(node.op) is None:
        return [node.op]
    attrs = attrs_of(node) if function_attrs(node.op) else {}
    named = [attrs[attr] for attr in function_attrs(node.op)]
    return [name for names in named for name in ([names] if isinstance(names, str) else names)]


def nodes_under(body: Body, functions: Iterable[str]) -> Iterator[Any]:
    """The nodes of these functions and of all that they call."""
    pending = list(dict.fromkeys(functions))
    seen = set(pending)
    while pending:
        for node in body.callee(pending.pop()).nodes.values():
            yield node
            new = [name for name in callees(node) if name not in seen]
            seen.update(new)
            pending += new

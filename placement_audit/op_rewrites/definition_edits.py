"""Rewire and delete the nodes of a FunctionDef."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from placement_audit.compat.op_defs import op_def
from placement_audit.compat.types import Proto


def redirect(definition: Proto, redirected: Mapping[str, str]) -> None:
    """Replace references everywhere. One that starts with "^" is a control edge."""

    def final(reference: str) -> str:
        while reference in redirected:
            reference = redirected[reference]
        return reference

    for node in definition.node_def:
        if not redirected.keys().isdisjoint(node.input):
            node.input[:] = list(map(final, node.input))
    for name, reference in list(definition.ret.items()):
        definition.ret[name] = final(reference)
    for name, node_name in list(definition.control_ret.items()):
        definition.control_ret[name] = final(f"^{node_name}")[1:]


def prune(definition: Proto, nodes: Mapping[str, Any], removed: set[str], candidates: list[str]) -> None:
    """Delete `removed`; then, of `candidates` and of the nodes that fed a deleted one, those that nothing needs."""

    def names(references: Iterable[str]) -> list[str]:
        return [reference.lstrip("^").partition(":")[0] for reference in references]

    uses: dict[str, int] = defaultdict(int)
    kept = (reference for name, node in nodes.items() if name not in removed for reference in node.input)
    for name in names([*kept, *definition.ret.values(), *definition.control_ret.values()]):
        uses[name] += 1
    pending = [*candidates, *names(reference for name in removed for reference in nodes[name].input)]
    while pending:
        name = pending.pop()
        if name in nodes and name not in removed and not uses[name]:
            signature = op_def(nodes[name].op)
            if signature is not None and not signature.is_stateful:
                removed.add(name)
                for source in names(nodes[name].input):
                    uses[source] -= 1
                    pending.append(source)
    for position in reversed([i for i, node in enumerate(definition.node_def) if node.name in removed]):
        del definition.node_def[position]

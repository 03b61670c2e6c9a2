"""Grappler's passes that remove nodes and edges. This is the one place that decides whether an op runs."""

from __future__ import annotations

from collections.abc import Hashable

from placement_audit.graph.node import Node, link, sweep
from placement_audit.graph.op_facts import COMMUTATIVE, PLUMBING, ROUTING, VARIABLE_READS
from placement_audit.graph.trace import OpSpec
from placement_audit.predict.grappler.constant_folding import bypass_identity, saves_edges

_NO_OP = OpSpec("NoOp")
_KEPT_WHEN_WAITED_FOR = ROUTING | {"_Arg"}


def prune(nodes: list[Node]) -> list[Node]:
    """Keep the results, the ops with side effects, and whatever they read. Then link each node to its readers.

    An op that others only wait for becomes a NoOp, as in `DependencyOptimizer`.
    """
    pending = [n for n in nodes if n.op == "_Retval" or (n.kind.stateful and n.op not in VARIABLE_READS)]
    needed = set(pending)
    waited_for: set[Node] = set()
    controls: list[Node] = []
    while pending or controls:
        while pending:
            node = pending.pop()
            controls += node.controls
            for producer, _ in node.inputs:
                if producer not in needed:
                    needed.add(producer)
                    pending.append(producer)
        while controls and not pending:
            node = controls.pop()
            if node in needed or node in waited_for:
                continue
            if node.op in _KEPT_WHEN_WAITED_FOR or _is_pivot(node):
                needed.add(node)
                pending.append(node)
            else:
                waited_for.add(node)
                controls += (*node.controls, *node.producers)
    for node in waited_for - needed:
        node.controls = list(dict.fromkeys((*node.producers, *node.controls)))
        node.kind, node.op, node.inputs, node.outputs, node.rewrite = _NO_OP, "NoOp", [], (), None
    needed |= waited_for
    kept = [node for node in nodes if node in needed]
    link(kept)
    return kept


def _is_pivot(node: Node) -> bool:
    """Whether it is the Identity through which others wait for one side of a Switch."""
    return node.op == "Identity" and node.inputs[0][0].op in ("Switch", "_SwitchN")


_NEVER_MERGED = ROUTING | {"_Arg", "_Retval", "NoOp", "Identity"}


def merge_duplicates(nodes: list[Node], merged: dict[Node, Node]) -> list[Node]:
    """`merged` is told, for each placed node that goes, the equal one that stays."""
    seen: dict[Hashable, Node] = {}

    def visit(node: Node) -> None:
        kind, op = node.kind, node.op
        if kind.stateful or op in _NEVER_MERGED or kind.callees:
            return
        operands: Hashable
        if op != "Const":
            operands = kind, frozenset(node.inputs) if op in COMMUTATIVE else tuple(node.inputs)
        elif (operands := kind.attrs.get("value")) is None:
            return  # what it holds is not known
        controls = frozenset(node.controls) if node.controls else None
        first = seen.setdefault((operands, node.outputs, node.device, controls), node)
        if first is not node:
            node.controls = []
            node.replacement = [(first, port) for port in range(len(node.outputs))], first
            if op != "Const":  # which does no work, and may be just a part of a rewrite
                merged[node.placed] = first.placed

    return sweep(nodes, visit)


# Grappler's `DependencyOptimizer`: remove the control edges that order nothing.
#
# Those that remain matter to a plugin, which does not fuse an op that has one.

# These two keep the pass linear. Past either, a redundant edge may stay.
_MAX_FORWARDED_CONTROLS = 32
_MAX_TRACKED_SOURCES = 4096


def reduce_dependencies(nodes: list[Node]) -> list[Node]:
    waiting = [node for node in nodes if node.controls or node.op == "NoOp"]
    _bypass_no_ops(waiting)
    _drop_implied_edges(nodes, waiting)
    freed = {node for node in waiting if node.op == "Identity" and not node.controls}
    return sweep(nodes, lambda node: bypass_identity(node) if node in freed else None) if freed else nodes


def _bypass_no_ops(waiting: list[Node]) -> None:
    """Let whoever waits for a NoOp wait for its inputs. Nobody need wait for a Const that itself waits for nothing."""
    bypassed: set[Node] = set()
    for node in waiting:
        controls: list[Node] = []
        for control in node.controls:
            if control in bypassed:
                controls += control.controls
            elif control.op != "Const" or control.controls:
                controls.append(control)
        node.controls = controls = list(dict.fromkeys(controls)) if len(controls) > 1 else controls
        if (
            node.op == "NoOp"
            and len(controls) <= _MAX_FORWARDED_CONTROLS
            and saves_edges(len(controls), len(node.waiters))
        ):
            bypassed.add(node)
    for node in bypassed:
        node.controls = []


def _drop_implied_edges(nodes: list[Node], waiting: list[Node]) -> None:
    """`TransitiveReduction`, for the edges that touch a pure op: no pass looks at the order among side effects."""
    sources = set(filter(_is_pure, {control for node in waiting for control in node.controls}))
    sources.update(*(node.controls for node in waiting if _is_pure(node) or node.op == "Identity"))
    if not sources:
        return
    bits: dict[Node, int] = {}  # one for each source
    upstream: dict[Node, int] = {}  # the bits of the sources that have run once this node has
    for node in nodes:
        implied = 0
        if node.op != "Merge":  # which waits for just one of its inputs
            for producer, _ in node.inputs:
                implied |= upstream.get(producer, 0)
        direct = 0
        for control in node.controls:
            bit = bits.get(control, 0)
            implied |= upstream.get(control, 0) & ~bit
            direct |= bit
        if implied & direct:
            node.controls = [control for control in node.controls if not implied & bits.get(control, 0)]
        implied |= direct
        if node in sources:
            if len(bits) == _MAX_TRACKED_SOURCES:
                bits, upstream, implied = {}, {}, 0
            bits[node] = 1 << len(bits)
            implied |= bits[node]
        if implied and node.op != "NextIteration":
            upstream[node] = implied


def _is_pure(node: Node) -> bool:
    return not node.kind.stateful and node.op not in PLUMBING

"""Report the CPU's work: real computation with its estimated cost, and what is expected or cheap."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator

from placement_audit.codes import MAX_NEGLIGIBLE_SHARE, Cause
from placement_audit.graph.node import Frame, Node
from placement_audit.graph.op_facts import SHAPE_QUERIES
from placement_audit.predict.roles import HostWorkReason
from placement_audit.predict.rules.context import RuleContext, listed, op_types, subject
from placement_audit.report.model import Finding
from placement_audit.support.iterables import grouped, reachable
from placement_audit.support.phrases import count

ON_INPUTS_ALONE = "on-inputs-alone"  # a detail of the cause: no weight comes before these ops

_MAX_PREPROCESSING_OPS = 1000  # looked at for each finding, so that the rule stays linear


def check_cpu_fallback(context: RuleContext) -> Iterator[Finding]:
    fallbacks = context.roles.nodes_with("fallback")
    if not fallbacks:
        return
    classes = {layer.name: layer.kind for layer in context.trace.layers}
    without_kernel: dict[int, list[Node]] = defaultdict(list)  # by colocation group
    for node in context.placed.nodes:
        if "GPU" not in node.supported:
            without_kernel[node.group].append(node)

    def cause(nodes: list[Node]) -> Hashable:
        """Layers share a finding if one argument or one line is to blame, or failing that, if they have one class."""
        layer, source, phase = nodes[0].origin
        blamed = phase == "optimizer" or source or classes.get(layer or "")
        return _rnn_obstacles(context, nodes) or (op_types(nodes), blamed)

    if lists := _lists_of_own_loop(context, fallbacks):
        source = context.source_of([node for node in lists if node.origin.layer is None], ())
        yield dataclasses.replace(_finding(context, lists, without_kernel), layers=(), source=source)
    taken = set(lists)
    others = (node for node in fallbacks if node not in taken)
    places = grouped(others, lambda node: node.origin.phase == "optimizer" or node.origin[:2])
    for alike in grouped(places, cause):
        yield _finding(context, [node for nodes in alike for node in nodes], without_kernel)


def _lists_of_own_loop(context: RuleContext, fallbacks: list[Node]) -> list[Node]:
    """A loop that the step itself writes is to blame for its lists, also for those of the layers that it calls."""
    lists = [n for n in fallbacks if n.op.startswith("TensorList") and n.origin.layer not in context.trace.recurrent]
    return lists if any(node.origin.layer is None and node.origin.source for node in lists) else []


def _rnn_obstacles(context: RuleContext, nodes: list[Node]) -> tuple[str, ...]:
    """The arguments that make a recurrent layer run as a loop, if these are that loop's ops."""
    layer, _, phase = nodes[0].origin
    recurrent = context.trace.recurrent.get(layer or "")
    return recurrent.obstacles if recurrent and phase != "optimizer" else ()


def _finding(context: RuleContext, nodes: list[Node], without_kernel: dict[int, list[Node]]) -> Finding:
    in_host_memory = [node for node in nodes if node.device == "GPU"]
    held = [node for node in nodes if node.device == "CPU" and "GPU" in node.supported]
    holders = [node for group in dict.fromkeys(n.group for n in held) for node in without_kernel.get(group, ())]
    culprits = [node for node in nodes if "GPU" not in node.supported] + in_host_memory + holders or nodes
    ops, obstacles = op_types(culprits), _rnn_obstacles(context, nodes)

    notes = context.kernel_notes(culprits, "GPU", named=ops)
    if in_host_memory:
        verbs = "has a GPU kernel that works", "have GPU kernels that work"
        kernel = subject(op_types(in_host_memory), *verbs, named=ops)
        notes.append(f"{kernel} in host memory, so TensorFlow's log says GPU while the CPU does the work")
    if held:
        reason = "an op that has no GPU kernel" if holders else "a variable or tensor that lives there"
        notes.append(f"{subject(op_types(held), 'must', 'must', named=ops)} share a device with {reason}")
    if looped := [node for node in nodes if node.frame.in_loop]:
        turns = max(node.frame.repeats or 0 for node in looped)
        often = f"each of the {turns:,} turns" if turns > 1 else "every turn"
        because = f", which the layer runs because of {listed(obstacles, 6)}" if obstacles else ""
        notes.append(f"{count(len(looped), 'op')} on {often} of a loop{because}")
    if any(node.frame.in_dataset_loop for node in nodes):
        notes.append("this happens for every element of the dataset that the function loops over")

    message = f"{subject(ops, 'runs', 'run')} on the CPU{context.part_of_step(nodes)}"
    followers = [follower for node in nodes for follower in context.roles.followers.get(node, ())]
    if followers:
        notes.append("the plan runs the work around this on the CPU too, which is faster than copying to and fro")
    share = context.cost.share([*nodes, *followers])
    if share is not None and share < MAX_NEGLIGIBLE_SHARE:
        message += ", at a negligible cost"
    cause, copied = _cause(context, nodes, culprits, obstacles), context.cost.copied_bytes([*nodes, *followers])
    return context.finding(
        "cpu-fallback", message, nodes, cause=cause, op_types=ops, notes=notes, bytes=copied, share=share
    )


def _cause(context: RuleContext, nodes: list[Node], culprits: list[Node], obstacles: tuple[str, ...]) -> Cause:
    if obstacles:
        return Cause("rnn-loop", obstacles)
    if all(node.op == "IsFinite" and node.origin.phase == "optimizer" for node in culprits):
        return Cause("loss-scaling")
    with_weights = {argument.layer for argument in context.trace.arguments if argument.layer}
    details = (ON_INPUTS_ALONE,) if _is_on_inputs_alone(nodes, with_weights) else ()
    if any("GPU" not in node.supported for node in culprits):
        return Cause("no-gpu-kernel", details)
    return Cause("host-memory-kernel" if any(node.device == "GPU" for node in culprits) else "colocated", details)


def _is_on_inputs_alone(nodes: list[Node], layers_with_weights: set[str]) -> bool:
    """Whether these ops compute on the batch's values before any weight does, and so could run in tf.data."""
    for node in nodes:
        is_at_the_top = node.frame == Frame(eager=node.frame.eager)
        if node.origin.phase != "forward" or node.origin.layer in layers_with_weights or not is_at_the_top:
            return False
    before = reachable(nodes, lambda node: [each for each in node.producers if each.op not in SHAPE_QUERIES])
    seen = list(itertools.islice(before, _MAX_PREPROCESSING_OPS + 1))
    kinds = {node.argument.kind for node in seen if node.argument}
    return len(seen) <= _MAX_PREPROCESSING_OPS and "variable" not in kinds and bool(kinds & {"data", "iterator"})


_PURPOSES: dict[HostWorkReason, str] = {
    "input": "the input pipeline",
    "text": "strings",
    "pinned": "what was pinned there on purpose",
    "metric": "metrics",
    "unused": "checks, and results that are constant or unused",
    "rnn-fallback-branch": "the loop that replaces a fused RNN kernel when a mask does not suit it",
    "indices": "indices and masks",
    "bookkeeping": "counters, shapes, seeds and scalars",
    "planned": "what is estimated to be faster there",
}


def check_host_work(context: RuleContext) -> Iterator[Finding]:
    reasons = context.roles.host_work_reasons
    for nodes in grouped(reasons, reasons.get):
        reason = reasons[nodes[0]]
        # Bookkeeping is everywhere, so no one layer or line stands for it.
        nowhere = {"layers": (), "source": None} if reason == "bookkeeping" else {}
        message = f"{count(len(nodes), 'op')} on the CPU for {_PURPOSES[reason]}"
        copied = 0 if reason == "rnn-fallback-branch" else context.cost.copied_bytes(nodes)
        yield context.finding("host-work", message, nodes, cause=Cause(reason), bytes=copied, **nowhere)


def unchecked(context: RuleContext) -> Iterator[str]:
    if context.trace.device_scope == "CPU" and context.trace.has_gpu:
        yield 'The step is under tf.device("CPU"), so no op there counts as a fallback, and the GPU was not judged.'
    if any(node.kind.callees and "Dataset" in node.op and not node.is_dataset_loop for node in context.placed.nodes):
        yield "The functions of a tf.data pipeline run on the CPU, and were not looked into."

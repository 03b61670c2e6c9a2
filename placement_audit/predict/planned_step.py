"""A step under `enable_rewrites()`: which of the CPU's work is still a fallback, and what a plain step would gain."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

from placement_audit.graph.node import Node
from placement_audit.graph.op_facts import PLANNED, PLUMBING
from placement_audit.predict.roles import HostWorkReason, Roles
from placement_audit.predict.rules.context import RuleContext
from placement_audit.predict.step_graph import Liveness, StepGraph
from placement_audit.predict.step_time import PricedOp, StepCost
from placement_audit.report.model import Finding
from placement_audit.support.iterables import reachable
from placement_audit.transforms.selection import rewrites_of

# Launches once fused, as counted on the stand-in GPU: for each weight, and for each layer in training.
_LAUNCHES_OF_UPDATE = {"AdamW": 2, "Nadam": 5, "Adamax": 8, "Lion": 8, "Lamb": 15, "Adafactor": 25, "Ftrl": 15}
_LAUNCHES_OF_NORMALIZATION = {"BatchNormalization": 4, "LayerNormalization": 8, "GroupNormalization": 12}
_LAUNCHES_OF_REPLACEMENT = 4


def roles_under_a_plan(
    roles: Roles, placed: StepGraph, optimized: StepGraph, liveness: Liveness, cost: StepCost
) -> Roles:
    """An op that the GPU cannot run stays a fallback, unless the step is as fast as on a GPU that had every kernel."""
    fallbacks = roles.nodes_with("fallback")
    on_cpu = {*fallbacks, *(node for node in placed.nodes if PLANNED in node.kind.attrs)}
    lacks_kernel = any(PLANNED not in node.kind.attrs or "GPU" not in node.supported for node in fallbacks)
    is_as_fast = not lacks_kernel or cost.total <= _seconds_with_every_kernel(on_cpu, optimized, liveness)

    def is_forced(node: Node) -> bool:
        is_by_choice = PLANNED in node.kind.attrs and "GPU" in node.supported
        return roles[node] == "fallback" and not is_as_fast and not is_by_choice

    planned = [node for node in fallbacks if not is_forced(node)]
    # The CPU's ops that hand data to one another are a region, whose first fallback bears the cost of what was moved.
    neighbours, followers = _neighbours(placed, on_cpu), {}
    for leader in filter(is_forced, fallbacks):
        region = reachable([leader], lambda node: neighbours.pop(node, ()))
        followers[leader] = [node for node in region if PLANNED in node.kind.attrs and not is_forced(node)]
    reasons: dict[Node, HostWorkReason] = roles.host_work_reasons | dict.fromkeys(planned, "planned")
    return Roles(roles.by_node | dict.fromkeys(planned, "host-work"), reasons, followers)


def _seconds_with_every_kernel(on_cpu: Container[Node], optimized: StepGraph, liveness: Liveness) -> float:
    """The step's time with these ops on the GPU. Every GPU leaves shapes and counters to the host."""
    on_host = [node for node in optimized.nodes if node.on_host]
    lifted = [node for node in on_host if node.placed in on_cpu and {t.dtype for t in node.outputs} != {"int32"}]
    lifted += [node for node in on_host if node.op in PLUMBING and node.frame.in_loop]
    were = [(node, node.device) for node in lifted]
    try:
        for node, _ in were:
            node.device, node.on_host = "GPU", False
        return StepCost(optimized, liveness).total
    finally:
        for node, device in were:
            node.device, node.on_host = device, True


def _neighbours(placed: StepGraph, on_cpu: Container[Node]) -> dict[Node, list[Node]]:
    """For each of these ops, those of them that it reads or is read by. A loop is beside its body."""
    neighbours: dict[Node, list[Node]] = defaultdict(list)
    for body in placed.bodies:
        for node in filter(on_cpu.__contains__, body.nodes):
            for other in (body.caller, *node.producers):
                if other is not None and other in on_cpu:
                    neighbours[node].append(other)
                    neighbours[other].append(node)
    return neighbours


def with_outlook(finding: Finding, left: Sequence[Finding] | None) -> Finding:
    """A plain step's finding, told whether it is among the fallbacks that are `left` with the rewrites."""
    if left is None or finding.code != "cpu-fallback":
        return finding
    alike = (other for other in left if not set(other.op_types).isdisjoint(finding.op_types))
    stays = any(not finding.layers or not set(other.layers).isdisjoint(finding.layers) for other in alike)
    return dataclasses.replace(finding, left_by_rewrites=stays)


def rough_seconds_with_rewrites(context: RuleContext) -> float:
    """For a step that is too large to rewrite just for an estimate. It leaves out the plan's small gains."""
    cost, costs = context.cost, context.cost.costs
    in_loops = [op for op in cost.ops if op.node.frame.in_loop]
    others = [op for op in cost.ops if not op.node.frame.in_loop]
    savings = [_saved_by_fusing(ops, launches, cost) for ops, launches in _fusable(others, context)]
    for node, gpu, _ in others:
        if node.on_host and context.roles[node] == "fallback" and rewrites_of(node.op, context.target):
            replaced = costs.gpu_seconds(gpu._replace(launches=_LAUNCHES_OF_REPLACEMENT))
            savings.append(cost.seconds[node.placed] - replaced)
    if any(op.node.on_host for op in in_loops):
        moved = sum(costs.cpu_seconds(op.cpu) for op in in_loops)
        unrolled = sum(costs.gpu_seconds(op.gpu) for op in in_loops)
        savings.append(sum(time for node, time in cost.seconds.items() if node.frame.in_loop) - min(moved, unrolled))
    return cost.total - sum(max(0.0, saving) for saving in savings)


def _fusable(ops: Sequence[PricedOp], context: RuleContext) -> Iterator[tuple[Sequence[PricedOp], int]]:
    """The optimizer's ops and each normalization's, with the launches that they would become."""
    kinds = {layer.name: layer.kind for layer in context.trace.layers}
    updates = [op for op in ops if op.node.origin.phase == "optimizer"]
    weights = {op.node.inputs[0][0] for op in updates if op.node.op.startswith("Assign")}
    trained = sum(bool(weight.argument and weight.argument.layer) for weight in weights)
    yield updates, trained * _LAUNCHES_OF_UPDATE.get(context.trace.optimizer or "", 1)
    layers: dict[str, list[PricedOp]] = defaultdict(list)
    for op in ops:
        layer, _, phase = op.node.origin
        if layer and phase != "optimizer" and kinds.get(layer) in _LAUNCHES_OF_NORMALIZATION:
            layers[layer].append(op)
    for layer, own in layers.items():
        yield own, _LAUNCHES_OF_NORMALIZATION[kinds[layer]] // (1 if updates else 3)


def _saved_by_fusing(ops: Sequence[PricedOp], launches: int, cost: StepCost) -> float:
    """A fused kernel reads and writes about a third of what its formula's ops do."""
    if any(op.node.op.startswith(("ResourceApply", "FusedBatchNorm")) for op in ops):
        return 0.0
    fused = launches * cost.costs.gpu_launch + sum(op.gpu.bytes for op in ops) / 3 / cost.costs.gpu_bandwidth
    return sum(cost.seconds[op.node.placed] for op in ops) - fused

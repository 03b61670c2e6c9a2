"""TensorFlow's graph optimizer, which runs after placement and leaves each op on its device."""

from __future__ import annotations

from placement_audit.graph.node import Node, sweep
from placement_audit.predict.grappler import arithmetic, constant_folding, pruning
from placement_audit.predict.step_graph import PlacedBody, StepGraph

_MIN_GRAPH_NODES = 4  # Grappler's default: it leaves a smaller graph alone


def optimize(placed: StepGraph) -> StepGraph:
    """The graph for which TensorFlow makes kernels. The placed graph is left as it is."""
    options = placed.trace.grappler
    min_nodes = options.get("min_graph_nodes") or _MIN_GRAPH_NODES
    graph = StepGraph(placed.trace, placed.target, problems=placed.problems)
    callers: dict[Node | None, Node | None] = {None: None}  # the copies of those that still run
    for body in placed.bodies:
        if body.caller in callers:
            optimized = not (options.get("disable_meta_optimizer") or body.compiled or len(body.nodes) < min_nodes)
            copy = PlacedBody(callers[body.caller], _sorted_copies(body.nodes), body.compiled, optimized)
            copy.nodes = _after_passes(graph, copy)
            graph.bodies.append(copy)
            callers.update({node.placed: node for node in copy.nodes if node.kind.callees})
    return graph


def _after_passes(graph: StepGraph, body: PlacedBody) -> list[Node]:
    nodes = body.nodes
    reduces = body.optimized and graph.enables("dependency_optimization")
    folds = body.optimized and graph.enables(constant_folding.PASS) and not body.is_dataset_loop  # off in tf.data
    if reduces or (body.optimized and not graph.trace.grappler.get("disable_model_pruning")):
        nodes = sweep(nodes, constant_folding.remove_if_no_op)
    if folds:
        nodes = sweep(nodes, constant_folding.Folder().visit)
    if body.optimized:
        nodes = pruning.merge_duplicates(nodes, graph.merged)
    nodes = pruning.prune(nodes)
    if body.optimized:
        nodes = arithmetic.rewrite_arithmetic(nodes, graph.enables)
    if not folds and not body.compiled:
        nodes = sweep(nodes, constant_folding.fold_at_run_time)
    return pruning.prune(pruning.reduce_dependencies(nodes) if reduces else nodes)


def _sorted_copies(nodes: list[Node]) -> list[Node]:
    """Producers come first, but for a loop's back edges. Otherwise the order stays."""
    copies: dict[Node, Node] = {}
    loop_merges: list[Node] = []
    pending = nodes[::-1]
    while pending:
        node = pending.pop()
        if node in copies:
            continue
        forward = node.inputs
        if node.op == "Merge":
            forward = [endpoint for endpoint in forward if endpoint[0].op != "NextIteration"]
        try:
            inputs = [(copies[producer], port) for producer, port in forward]
            controls = [copies[control] for control in node.controls] if node.controls else ()
        except KeyError:
            pending += (node, *node.controls, *[producer for producer, _ in reversed(forward)])
            continue
        copies[node] = copy = Node(
            node.name, node.kind, inputs, controls, node.outputs, node.requested, node.colocate, node.origin,
            node.frame, node.position, node.original, node.assigned, node.argument, None, [], (), node.supported,
            node.device, node.group, node.on_host, node,
        )  # fmt: skip
        if len(forward) < len(node.inputs):
            loop_merges.append(copy)
    for merge in loop_merges:
        merge.inputs = [(copies[producer], port) for producer, port in merge.placed.inputs]
    return list(copies.values())

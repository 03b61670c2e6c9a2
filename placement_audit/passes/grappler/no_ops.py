"""Remove the ops that hand on their input as it is: Identity, and a Cast or Reshape that changes nothing."""

from __future__ import annotations

from placement_audit.ir.editing import rewrite, spec_like, sweep, wait_for
from placement_audit.ir.graph import Endpoint, Node
from placement_audit.ir.op_facts import IDENTITIES
from placement_audit.ir.sizes import is_static
from placement_audit.passes.step_graph import StepGraph

# These change nothing if the result has the shape of the first input.
_RESIZING = frozenset({"BroadcastTo", "Tile", "Slice", "Pad", "Squeeze"})
_CANDIDATES = IDENTITIES | _RESIZING | {"Cast", "Reshape", "AddN"}


def remove_no_ops(graph: StepGraph) -> StepGraph:
    """The work of `ModelPruner`, and of the stages of other passes that reduce an op to an Identity."""
    if graph.enables("dependency_optimization") or not graph.trace.grappler.get("disable_model_pruning"):
        for body in graph.bodies:
            if body.optimized:
                body.nodes = sweep(body.nodes, _remove_if_no_op)
    return graph


def _remove_if_no_op(node: Node) -> None:
    if node.op not in _CANDIDATES:
        return
    if node.op in IDENTITIES:
        bypass_identity(node)
    elif _changes_nothing(node):
        if not is_static(node.outputs[0].shape):
            del node.inputs[1:]  # `RemoveRedundantReshapeOrBroadcastTo` leaves no control edge from the shape
        forward(node, node.inputs[0], "model_pruning", f"a {node.op} that changes nothing")


def _changes_nothing(node: Node) -> bool:
    producer, port = node.inputs[0]
    given, result = producer.outputs[port], node.outputs[0]
    if node.op == "Cast":
        return given.dtype == result.dtype
    if node.op == "AddN":
        return len(node.inputs) == 1
    if given != result or result.shape is None:
        return False
    # A Reshape keeps the number of elements, which settles one unknown dimension.
    return result.shape.count(None) <= 1 if node.op == "Reshape" else is_static(result.shape)


def forward(node: Node, kept: Endpoint, pass_name: str, pattern: str) -> None:
    """Make the node an Identity of one input, and remove that if possible. It still waits for its other inputs."""
    others = [producer for producer, _ in node.inputs if producer is not kept[0]]
    wait_for(node, [producer for producer in others if producer.op != "Const" or producer.controls])
    rewrite(node, spec_like(node.kind, "Identity"), [kept], pass_name, pattern)
    bypass_identity(node)


def bypass_identity(node: Node) -> None:
    """Remove an Identity under the conditions of `SafeToRemoveIdentity` and `BypassingNodeIsBeneficial`."""
    consumers, waiters = node.placed.consumers, node.placed.waiters
    if waiters and (node.inputs[0][0].op in ("Switch", "_SwitchN") or len(node.inputs) > 1):
        return  # it is how those nodes wait for one branch, or for several tensors
    if node.controls and (
        not saves_edges(1 + len(node.controls), len(consumers) + len(waiters))
        or any(consumer.op in ("Merge", "_Retval") for consumer in consumers)
    ):
        return
    node.replacement = node.inputs, node.inputs[0][0]


def saves_edges(incoming: int, outgoing: int) -> bool:
    """Whether joining a node's inputs directly to its readers takes no more edges than the node has."""
    return incoming * outgoing <= incoming + outgoing

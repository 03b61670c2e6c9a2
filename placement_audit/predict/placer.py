"""TensorFlow's `Placer::Run`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from placement_audit.graph.node import Node
from placement_audit.graph.op_facts import CALLS, PLUMBING, SHAPE_QUERIES
from placement_audit.graph.trace import Function, OpSpec
from placement_audit.predict.colocation import ColocationGraph, Group, Problem
from placement_audit.targets import Target, releases, resolve

_METADATA = frozenset({"Shape", "Size", "Rank"})
_IDENTITY_RULE_SINCE = releases.order("2.17")  # the TensorFlow release that added `MatchIdentityOperation`


def place(
    nodes: list[Node], devices: tuple[str, ...], default: str, numbers: Iterator[int], soft: bool, target: Target
) -> list[Problem]:
    """Give each node its `device`, and as its `group` one of the `numbers`. Their `supported` must be set."""
    colocation = ColocationGraph(nodes, devices, soft)
    matches_identities = releases.order(target.tensorflow) >= _IDENTITY_RULE_SINCE

    def assign(node: Node, group: Group, preferred: str) -> None:
        """The first member to be visited decides for its group."""
        if not group.device:
            if candidates := group.candidates(soft):
                fallback = default if default in candidates else candidates[0]
                group.device = preferred if preferred in candidates else fallback
            else:
                colocation.problems.append(_explain(group, devices))
                group.device = group.requested.type if group.requested.type in devices else default
            group.number = next(numbers)
        device, node.group = group.device, group.number
        # In a group that cannot be placed, each member is shown where it could run.
        node.device = device if device in node.supported or not node.supported else node.supported[0]

    generators = []
    for node, group in colocation.groups.items():
        if not node.inputs and len(node.outputs) == 1 and not node.assigned:
            generators.append((node, group))
        elif node.op in _METADATA or (matches_identities and node.op == "Identity" and _match_identity_operation(node)):
            assign(node, group, node.inputs[0][0].device)
        else:
            assign(node, group, "")
    for node, group in generators:
        wanted = {reader.device for reader in (*node.consumers, *node.waiters)}
        assign(node, group, wanted.pop() if len(wanted) == 1 else "")
    return [*colocation.problems, *_resources_out_of_reach(nodes)]


def _explain(group: Group, devices: tuple[str, ...]) -> Problem:
    wanted, members = group.requested, tuple(group.members)
    if wanted.number or wanted.type not in devices:
        return Problem("no-such-device", tuple(m for m in members if m.requested), members, (str(wanted),))
    culprits = tuple(member for member in members if member.supported and wanted.type not in member.supported)
    return Problem("held-to-device", culprits or members[-1:], members, (wanted.type or "",))


def _match_identity_operation(node: Node) -> bool:
    if node.requested or node.controls or len(node.consumers) + len(node.waiters) > 1:
        return False
    # An original node that nothing reads has an edge to the graph's sink, which requests no device.
    reader = next((reader.requested for reader in (*node.consumers, *node.waiters)), "" if node.original else None)
    return node.inputs[0][0].requested == reader


def handed_back(functions: Mapping[str, Function], name: str) -> dict[int, int]:
    """By output of a function, the argument whose resource it returns: what `ComputeIOColocationGroups` finds."""
    function = functions[name]
    found = {}
    for output, (_, index, port) in enumerate(function.returns):
        if function.nodes[index].outputs[port].dtype != "resource":
            continue
        while index >= function.arity:
            node = function.nodes[index]
            if node.kind.op in CALLS:
                slot = handed_back(functions, node.kind.callees[0]).get(port)
            else:
                slot = port if node.kind.op in ("Identity", "IdentityN") else None
            if slot is None:
                break
            index, port = node.inputs[slot]
        else:
            found[output] = index
    return found


def _resources_out_of_reach(nodes: list[Node]) -> Iterator[Problem]:
    """An op that gets its variable through an IdentityN is placed freely, and raises if that is on another device."""
    for through in [node for node in nodes if node.op == "IdentityN"]:
        for port, tensor in enumerate(through.outputs):
            owner = _owner(through, port)
            for user in _users(through, port) if tensor.dtype == "resource" and owner.argument else ():
                if user.device != owner.device:
                    yield Problem("two-devices", (user,), (owner, user), (f"{owner.device}:0", f"{user.device}:0"))


def _owner(node: Node, port: int) -> Node:
    while node.op in ("Identity", "IdentityN"):
        node, port = node.inputs[port]
    return node


def _users(through: Node, port: int) -> Iterator[Node]:
    pending = [(through, port)]
    for endpoint in pending:
        for reader in dict.fromkeys(endpoint[0].consumers):
            if endpoint in reader.inputs and reader.op == "Identity":
                pending.append((reader, 0))
            elif endpoint in reader.inputs and reader.op not in PLUMBING:
                yield reader


class Support(NamedTuple):
    devices: tuple[str, ...]  # the GPU first
    known: bool = True  # False for an op that the table cannot judge
    host_memory: bool = False  # its GPU kernel leaves every result in host memory
    ambiguous: bool = False  # two kernels have an equal claim, so TensorFlow refuses both


def support_of(target: Target, devices: tuple[str, ...], kind: OpSpec) -> Support:
    if kind.callees == (kind.op,):  # a direct call of a function
        return Support(devices)
    if kind.attrs.get("_kernel") or not (target.kernels.knows(kind.op) or _needs_gpu(kind.op)):
        return Support(devices, known=False)
    matches = {device: target.kernels.best_matches(kind.op, device, kind.attrs) for device in devices}
    if any(len(found) > 1 for found in matches.values()):
        return Support((), ambiguous=True)
    kernels = {device: found[0] for device, found in matches.items() if found}
    gpu = kernels.get("GPU")
    returns_data = bool(kind.output_args) and kind.op not in SHAPE_QUERIES
    host_memory = gpu is not None and returns_data and set(kind.output_args) <= set(gpu.host_memory)
    return Support(tuple(kernels), host_memory=host_memory)


def _needs_gpu(op: str) -> bool:
    """Whether the op has no CPU kernel anywhere. A table then omits it because its GPU lacks it, not for being new."""
    kernels = resolve("cuda").kernels.kernels_for(op)
    return bool(kernels) and all(kernel.device == "GPU" for kernel in kernels)

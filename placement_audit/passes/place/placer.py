"""TensorFlow's `Placer::Run`."""

from __future__ import annotations

from collections.abc import Iterator

from placement_audit.ir.graph import Node
from placement_audit.passes.place.colocation import ColocationGraph, Group
from placement_audit.passes.place.problems import Problem

_METADATA = frozenset({"Shape", "Size", "Rank"})


class Placer:
    def __init__(
        self,
        devices: tuple[str, ...],
        default: str,
        group_numbers: Iterator[int],
        *,
        soft: bool,
        matches_identities: bool,
    ) -> None:
        self._devices = devices
        self._default = default
        self._soft = soft
        self._matches_identities = matches_identities
        self._group_numbers = group_numbers
        self._problems: list[Problem] = []

    def run(self, nodes: list[Node]) -> list[Problem]:
        """Give each node its `device` and `group`. Their `supported` must be set."""
        colocation = ColocationGraph(nodes, self._devices, self._soft)
        self._problems = colocation.problems
        generators = []
        for node, group in colocation.groups.items():
            if not node.inputs and len(node.outputs) == 1 and not node.assigned:
                generators.append((node, group))
            elif node.op in _METADATA or (self._matches_identities and _match_identity_operation(node)):
                self._assign(node, group, node.inputs[0][0].device)
            else:
                self._assign(node, group, "")
        for node, group in generators:
            wanted = {reader.device for reader in (*node.consumers, *node.waiters)}
            self._assign(node, group, wanted.pop() if len(wanted) == 1 else "")
        return self._problems

    def _assign(self, node: Node, group: Group, preferred: str) -> None:
        """The first member to be visited decides for its group."""
        if not group.device:
            candidates = group.candidates(self._soft)
            if not candidates:
                self._problems.append(self._explain(group))
                device = group.requested.type if group.requested.type in self._devices else self._default
            elif preferred in candidates:
                device = preferred
            else:
                device = self._default if self._default in candidates else candidates[0]
            group.device, group.number = device or self._default, next(self._group_numbers)
        device, node.group = group.device, group.number
        # In a group that cannot be placed, each member is shown where it could run.
        node.device = device if device in node.supported or not node.supported else node.supported[0]

    def _explain(self, group: Group) -> Problem:
        wanted, members = group.requested, tuple(group.members)
        if wanted.number or wanted.type not in self._devices:
            return Problem("no-such-device", tuple(m for m in members if m.requested), members, (str(wanted),))
        culprits = tuple(member for member in members if member.supported and wanted.type not in member.supported)
        return Problem("held-to-device", culprits or members[-1:], members, (wanted.type or "",))


def _match_identity_operation(node: Node) -> bool:
    if node.op != "Identity" or node.requested or node.controls or len(node.consumers) + len(node.waiters) > 1:
        return False
    # An original node that nothing reads has an edge to the graph's sink, which requests no device.
    reader = next((reader.requested for reader in (*node.consumers, *node.waiters)), "" if node.original else None)
    return node.inputs[0][0].requested == reader

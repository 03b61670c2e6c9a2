"""TensorFlow's `ColocationGraph`: a union-find over the nodes that must share a device."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from placement_audit.graph.devices import ANYWHERE, DeviceSpec, parse_device
from placement_audit.graph.node import Node
from placement_audit.graph.op_facts import CALLS, FORWARDING
from placement_audit.support.iterables import reachable


@dataclass(frozen=True)
class Problem:
    cause: Literal[
        "no-kernel",  # on any device
        "held-to-device",  # on which a member of the group has no kernel
        "no-common-device",  # some members run on the GPU alone, and others on the CPU alone
        "two-devices",  # what must share a device is held to two
        "no-such-device",
    ]
    culprits: tuple[Node, ...]
    members: tuple[Node, ...] = ()  # of the group, or of both groups
    devices: tuple[str, ...] = ()  # those in question

    @property
    def pinned_members(self) -> list[Node]:
        """The other members whose device was fixed before placement, such as variables."""
        return [node for node in self.members if node.assigned and node not in self.culprits]

    @property
    def is_conflict(self) -> bool:
        """Whether colocation is to blame. A lone op that was asked for on the wrong device only lacks a kernel."""
        if self.cause != "held-to-device":
            return self.cause == "no-common-device"
        if self.culprits[0].frame.single_device:  # held there by its caller, whatever it is tied to
            return False
        all_asked = all(node.requested for node in self.culprits)
        return bool(self.pinned_members) or (len(self.members) > len(self.culprits) and not all_asked)


# `REGISTER_INPUT_COLOCATION_EXEMPTION`: all but IdentityN run functions, which reach a resource wherever it is.
_EXEMPT = CALLS | {
    *("MapDataset", "ParallelMapDataset", "ParallelMapDatasetV2", "FlatMapDataset", "FilterDataset"),
    *("InterleaveDataset", "ParallelInterleaveDataset", "ParallelInterleaveDatasetV2", "ParallelInterleaveDatasetV3"),
    *("ParallelInterleaveDatasetV4", "LegacyParallelInterleaveDatasetV2", "MapAndBatchDataset", "ScanDataset"),
    *("TakeWhileDataset", "GroupByWindowDataset", "GroupByReducerDataset", "ReduceDataset"),
    *("DeleteMultiDeviceIterator", "IdentityN"),
}
_HOST_ELEMENTS = ("string", "resource")
_DATASET = re.compile(r".*Dataset(V\d+)?")


class Group:
    """TensorFlow's root `Member`. `requested` repeats whatever `assigned` and `resource` set."""

    __slots__ = ("assigned", "device", "members", "number", "requested", "resource", "supported")

    def __init__(self, node: Node) -> None:
        self.members = [node]
        self.supported = node.supported
        self.device, self.number = "", 0  # the placer gives these
        self.assigned = self.resource = self.requested = ANYWHERE
        if node.assigned:
            self.assigned = self.requested = DeviceSpec(node.assigned, 0)
        elif node.requested:
            self.requested = parse_device(node.requested)
            if not node.inputs and len(node.outputs) == 1 and node.outputs[0].dtype == "resource":
                self.resource = self.requested

    def candidates(self, soft: bool) -> tuple[str, ...]:
        """`GetDevicesForNode`. Soft placement lets go of a request, then of a resource's device, never of a pin."""
        if self.requested is ANYWHERE:
            return self.supported
        for spec in (self.requested, self.assigned.overridden_by(self.resource), self.assigned)[: 3 if soft else 1]:
            if spec is ANYWHERE:
                return self.supported
            if not spec.number and (found := tuple(d for d in self.supported if spec.type in (None, d))):
                return found
        return ()


class ColocationGraph:
    def __init__(self, nodes: list[Node], devices: tuple[str, ...], soft: bool) -> None:
        self.problems: list[Problem] = []
        self.groups = {node: Group(node) for node in nodes}
        self._soft = soft
        for node, group in self.groups.items():
            if not node.supported:
                self.problems.append(Problem("no-kernel", (node,), (node,), devices))
                group.supported = devices  # so that its neighbours are judged on their own merits
        for producer, consumer in resource_edges(nodes):
            self._colocate_resource_edge(producer, consumer)
        self._colocate_all_nodes(nodes)
        kinds = {node.kind for node in nodes}
        has_host_lists = any(kind.attrs.get("element_dtype") in _HOST_ELEMENTS for kind in kinds)
        for node, group in self.groups.items() if has_host_lists or any(k.host_only_output for k in kinds) else ():
            if _takes_host_only_variant(node, group, has_host_lists) and "CPU" in group.supported:
                group.supported = ("CPU",)

    def _colocate_resource_edge(self, producer: Node, consumer: Node) -> None:
        source, sink = self.groups[producer], self.groups[consumer]
        if source is sink:
            return
        if _pins_agree(source, sink) and not source.requested.is_compatible(sink.requested):
            sink.requested = source.requested.overridden_by(sink.assigned).overridden_by(sink.resource)
        if (problem := self._colocate(source, sink, consumer)) is not None:
            self.problems.append(problem)

    def _colocate_all_nodes(self, nodes: list[Node]) -> None:
        """A `_class` label is only a string: nodes that share one are united whether or not a node has that name."""
        wanted = {label for node in nodes for label in node.colocate}
        first: dict[str, Node] = {}
        for node in nodes if wanted else ():
            for label in (*node.colocate, node.name) if node.name in wanted else node.colocate:
                mine, theirs = self.groups[node], self.groups[first.setdefault(label, node)]
                if mine is not theirs and (problem := self._colocate(mine, theirs, node)) and not self._soft:
                    self.problems.append(problem)

    def _colocate(self, one: Group, other: Group, node: Node) -> Problem | None:
        """`ColocateNodes`. It never holds the shared device types against a pin: that comes out at assignment."""
        if not _pins_agree(one, other) or not (self._soft or one.requested.is_compatible(other.requested)):
            devices = str(one.requested), str(other.requested)
            return Problem("two-devices", (node,), (*one.members, *other.members), devices)
        supported = one.supported
        if supported != other.supported:
            supported = tuple(device for device in supported if device in other.supported)
        if not supported:
            members = (*one.members, *other.members)
            return Problem("no-common-device", tuple(m for m in members if len(m.supported) == 1), members)
        large, small = (one, other) if len(one.members) >= len(other.members) else (other, one)
        large.supported = supported
        large.assigned = one.assigned.overridden_by(other.assigned)
        large.resource = one.resource.overridden_by(other.resource)
        if one.requested != other.requested:
            merged = one.requested.softly_merged(other.requested)
            large.requested = merged.overridden_by(large.assigned).overridden_by(large.resource)
        large.members += small.members
        for member in small.members:
            self.groups[member] = large
        return None


def resource_edges(nodes: Sequence[Node]) -> Iterator[tuple[Node, Node]]:
    for node in nodes:
        for producer, port in node.inputs:
            dtype = producer.outputs[port].dtype
            if dtype == "resource":
                # `AddInspectionConstraints`: a handle that a call hands back is the one that it was given.
                source, output = producer, port
                while source.handed_back and output in source.handed_back:
                    source, output = source.inputs[source.handed_back[output]]
                if node.op not in _EXEMPT and source.op not in CALLS:
                    yield source, node
            elif dtype == "variant" and _DATASET.fullmatch(node.op) and _DATASET.fullmatch(producer.op):
                yield producer, node


def _pins_agree(one: Group, other: Group) -> bool:
    return (one.assigned is ANYWHERE or one.assigned.is_compatible(other.assigned)) and (
        one.resource is ANYWHERE or one.resource.is_compatible(other.resource)
    )


def _takes_host_only_variant(node: Node, group: Group, has_host_lists: bool) -> bool:
    """`AddHostOnlyDataTypesConstraints`: datasets, and lists of strings, cannot be copied to a device."""
    for producer, port in node.inputs:
        if producer.outputs[port].dtype == "variant":
            break
    else:
        return False
    hands_on = (node.op in FORWARDING or node.op in CALLS) and group.assigned is ANYWHERE
    if hands_on and any(producer.kind.host_only_output for producer, _ in node.inputs):
        return True
    return has_host_lists and _list_elements(node) in _HOST_ELEMENTS


def _list_elements(node: Node) -> str | None:
    """The element dtype of the first list op that a search back along variant edges meets."""
    pending, seen = [node], {node}
    while pending:
        here = pending.pop()
        dtype: str | None = here.kind.attrs.get("element_dtype") if "TensorList" in here.op else None
        if dtype not in (None, "variant"):
            return dtype
        for producer, port in reversed(here.inputs):
            if producer.outputs[port].dtype == "variant" and producer not in seen:
                seen.add(producer)
                pending.append(producer)
    return None


def shortest_chain(members: Sequence[Node], starts: Sequence[Node], ends: Collection[Node]) -> list[Node]:
    """From one of `starts` to one of `ends`; empty where nothing ties them."""
    ties: dict[Node | str, list[Node]] = defaultdict(list)  # by a node for its resource edges, and by label
    for producer, consumer in resource_edges(members):
        ties[producer].append(consumer)
        ties[consumer].append(producer)
    for member in members:
        for label in (*member.colocate, member.name):
            ties[label].append(member)
    chains = {start: [start] for start in starts}

    def tied_to(node: Node) -> list[Node]:
        """All who share a label are one step from each other, so no tie need be followed twice."""
        tied = ties.pop(node, []) + [other for label in (*node.colocate, node.name) for other in ties.pop(label, ())]
        chains.update({other: [*chains[node], other] for other in tied if other not in chains})
        return tied

    return next((chains[node] for node in reachable(starts, tied_to) if node in ends), [])

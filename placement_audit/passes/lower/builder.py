"""Add nodes to a graph in the order, and under the names, that TensorFlow would."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from placement_audit.ir.graph import Endpoint, Frame, Node
from placement_audit.ir.trace import OpSpec, Origin, TensorType, Trace, device_name

# A nested function's ops serve the purpose of its call, unless their own comes later in this list.
_PHASE_RANKS = {None: 0, "input": 0, "forward": 1, "loss": 2, "optimizer": 3, "backward": 4, "metric": 5}


class GraphBuilder:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.functions = trace.functions
        self.nodes: list[Node] = []
        self._names = 0

    def new_name(self, prefix: str, part: str) -> str:
        """`Graph::NewName`: one counter serves the whole graph."""
        self._names += 1
        return f"{prefix}/{part}/_{self._names - 1}"

    def add(
        self,
        like: Node,
        name: str,
        op: str,
        inputs: Sequence[Endpoint] = (),
        controls: Sequence[Node] = (),
        *,
        outputs: int = 1,
        device: str | None = None,
        colocate: tuple[str, ...] = (),
        frame: Frame | None = None,
    ) -> Node:
        """A node that hands on its first input, or a NoOp. Whatever is not given is as for `like`."""
        types = (inputs[0][0].outputs[inputs[0][1]],) * outputs if inputs else ()
        node = Node(
            name,
            plumbing_kind(op, types[0].dtype if types else None),
            list(inputs),
            list(controls),
            types,
            like.requested if device is None else device,
            colocate,
            like.origin,
            frame or like.frame,
            like.position,
        )
        self.nodes.append(node)
        return node

    def add_call(self, like: Node, name: str, callee: str, inputs: Sequence[Endpoint], frame: Frame) -> Node:
        """The call of a branch or a loop's body, which is inlined in its turn."""
        function = self.functions[callee]
        types: tuple[TensorType, ...] = tuple(
            function.nodes[index].outputs[port] for _, index, port in function.returns
        )
        kind = OpSpec("PartitionedCall", {"f": callee}, callees=(callee,))
        node = Node(name, kind, list(inputs), [], types, like.requested, (), like.origin, frame, like.position)
        self.nodes.append(node)
        return node


@functools.cache
def plumbing_kind(op: str, dtype: str | None) -> OpSpec:
    return OpSpec(op, {"T": dtype} if dtype and op != "LoopCond" else {})


def device_of(node: Node) -> str:
    return device_name(node.assigned) if node.assigned else node.requested


@functools.lru_cache(maxsize=4096)
def inherited(own: Origin, call: Origin) -> Origin:
    phase = own.phase if _PHASE_RANKS[own.phase] > _PHASE_RANKS[call.phase] else call.phase
    return Origin(own.layer or call.layer, own.source or call.source, phase)

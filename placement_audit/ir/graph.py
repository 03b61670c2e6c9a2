"""The op graph's node. Lowering makes it, the placer gives it a device, and Grappler works on a copy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from placement_audit.ir.op_facts import DATASET_LOOPS
from placement_audit.ir.trace import Argument, OpSpec, Origin, Shape, TensorType


class Frame(NamedTuple):
    """When a node runs. The nodes of one function body share it."""

    repeats: int | None = 1  # times per step; None in a loop of unknown length
    in_loop: bool = False
    is_rnn_fallback_branch: bool = False  # in the branch that runs only if a fused RNN kernel cannot
    function: str | None = None  # the call whose body this is, where that is placed on its own
    compiled: bool = False  # by XLA
    single_device: bool = False  # run by its caller's device, with no placer to send an op elsewhere
    in_dataset_loop: bool = False  # each turn of which is a step to `repeats` and `in_loop`


class Rewrite(NamedTuple):
    """How a pass came to make a node."""

    pass_name: str  # for Grappler's passes, the option that turns the pass off
    pattern: str  # what was matched, as a user would write it
    sources: tuple[Node, ...]  # the placed nodes whose work the new node does


@dataclass(slots=True, eq=False, repr=False)
class Node:
    name: str
    kind: OpSpec
    inputs: list[Endpoint]
    controls: Sequence[Node]  # most nodes have none, and share one empty tuple
    outputs: tuple[TensorType, ...]
    requested: str
    colocate: tuple[str, ...]
    origin: Origin
    frame: Frame
    position: int  # of the top-level node that this one came from
    original: bool = False  # of the function itself, not inlined or added by lowering
    assigned: str | None = None  # the device type that it is pinned to before placement
    argument: Argument | None = None
    # For a node that was expanded or removed: what now gives each output, and what signals that it has run.
    replacement: tuple[list[Endpoint], Node] | None = None
    consumers: list[Node] = field(default_factory=list)  # one for each data edge
    waiters: Sequence[Node] = ()  # one for each control edge

    supported: tuple[str, ...] = ()  # the device types that have a kernel for it
    device: str = ""
    group: int = 0  # nodes that share a number must share a device
    on_host: bool = False  # the CPU does its work: it is there, or its GPU kernel works in host memory

    copy_of: Node | None = None  # in the optimized graph
    rewrite: Rewrite | None = None
    handed_back: Mapping[int, int] | None = None  # for a call: by output, the input whose resource it is
    op: str = field(init=False)  # `kind.op`, which every pass reads for every node

    def __post_init__(self) -> None:
        self.op = self.kind.op

    @property
    def placed(self) -> Node:
        """The node of the placed graph that this one stands for."""
        return self.copy_of or self

    @property
    def preserved(self) -> bool:
        """Whether it is in Grappler's `NodesToPreserve`, which no pass may fold, merge or fuse."""
        return self.kind.stateful or self.op in ("_Arg", "_Retval")

    @property
    def is_dataset_loop(self) -> bool:
        """Whether it runs a function on the GPU for each element of a dataset. `Dataset.scan` keeps to the CPU."""
        return self.op in DATASET_LOOPS and not self.kind.attrs.get("use_default_device")

    @property
    def input_types(self) -> list[TensorType]:
        return [producer.outputs[port] for producer, port in self.inputs]

    @property
    def full_name(self) -> str:
        return f"{self.frame.function}/{self.name}" if self.frame.function else self.name

    def __repr__(self) -> str:
        return f"<{self.op} {self.name}>"


Endpoint = tuple[Node, int]


def shape_of(endpoint: Endpoint) -> Shape:
    return endpoint[0].outputs[endpoint[1]].shape


def current(endpoint: Endpoint) -> Endpoint:
    """Follow an endpoint to its replacement. Edges are rewired when next needed, not as nodes are expanded."""
    while (replacement := endpoint[0].replacement) is not None:
        endpoint = replacement[0][endpoint[1]]
    return endpoint


def current_control(node: Node) -> Node:
    while node.replacement is not None:
        node = node.replacement[1]
    return node

"""The op graph's node, and edits to a graph. Lowering makes it, the placer gives it a device, Grappler edits a copy."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from placement_audit.graph.op_facts import DATASET_LOOPS
from placement_audit.graph.trace import Argument, OpSpec, Origin, Shape, TensorType, is_users_function


class Frame(NamedTuple):
    """When a node runs. The nodes of one function body share it."""

    repeats: int | None = 1  # times per step; None in a loop of unknown length
    in_loop: bool = False
    is_rnn_fallback_branch: bool = False  # in the branch that runs only if a fused RNN kernel cannot
    function: str | None = None  # the call whose body this is, where that is placed on its own
    compiled: bool = False  # by XLA
    single_device: bool = False  # run by its caller's device, with no placer to send an op elsewhere
    in_dataset_loop: bool = False  # each turn of which is a step to `repeats` and `in_loop`
    eager: bool = False  # in an eager step, and outside the user's functions: no pass of a plugin's sees it

    def calling(self, function: str) -> Frame:
        return self._replace(eager=False) if self.eager and is_users_function(function) else self


class Provenance(NamedTuple):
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
    rewrite: Provenance | None = None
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
    def producers(self) -> list[Node]:
        return [producer for producer, _ in self.inputs]

    @property
    def variable(self) -> Argument | None:
        """The argument that it stands for, if that is a variable."""
        return self.argument if self.argument and self.argument.kind == "variable" else None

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


def source_of(endpoint: Endpoint, through: Container[str]) -> Endpoint:
    """Where a value comes from, past the ops of these types, which hand on their first input."""
    endpoint = current(endpoint)
    while endpoint[0].op in through:
        endpoint = current(endpoint[0].inputs[0])
    return endpoint


# The attrs that choose a kernel and that the op which is replaced does not have.
_INDEX_ATTRS = {"Tile": "Tmultiples", "ExpandDims": "Tdim", "BroadcastTo": "Tidx"}


def rewrite(
    node: Node, kind: OpSpec, inputs: Sequence[Endpoint], pass_name: str, pattern: str, absorbed: Iterable[Node] = ()
) -> None:
    """Turn `node` into another op that gives the same results. It also does the work of the `absorbed` nodes."""
    sources = node.rewrite.sources if node.rewrite else (node.placed,)
    for other in absorbed:
        sources += other.rewrite.sources if other.rewrite else (other.placed,)
        wait_for(node, other.controls)
    for producer, _ in set(inputs).difference(node.inputs):
        producer.consumers.append(node)  # never too few, so that a check for a sole reader stays safe
    node.kind, node.op, node.inputs = kind, kind.op, list(inputs)
    node.rewrite = Provenance(pass_name, pattern, sources)
    node.on_host = node.device == "CPU" or (node.on_host and node.outputs[0].dtype == "int32")


def new_node(like: Node, part: str, kind: OpSpec, inputs: Sequence[Endpoint], output: TensorType) -> Node:
    """A node that a rewrite of `like` needs. The caller puts it into the graph."""
    node = Node(f"{like.name}/{part}", kind, [*inputs], [], (output,), "", (), like.origin, like.frame, like.position)
    node.device, node.on_host, node.copy_of, node.rewrite = like.device, like.on_host, like.placed, like.rewrite
    return node


def new_constant(like: Node, part: str, output: TensorType, value: float | None = None) -> Node:
    return new_node(like, part, constant_spec(output.dtype, value), (), output)


@functools.lru_cache(maxsize=4096)
def constant_spec(dtype: str, value: float | None) -> OpSpec:
    return OpSpec("Const", {"dtype": dtype} if value is None else {"dtype": dtype, "value": value})


@functools.lru_cache(maxsize=4096)
def spec_like(kind: OpSpec, op: str, dtype: str | None = None) -> OpSpec:
    """Another op on the same dtypes. Give `dtype` if the old op may have no attr for it, as the logical ops do not."""
    attrs = {**kind.attrs, "T": dtype} if dtype else kind.attrs
    return OpSpec(op, {**attrs, _INDEX_ATTRS[op]: "int32"} if op in _INDEX_ATTRS else attrs)


def wait_for(node: Node, controls: Sequence[Node]) -> None:
    if controls:
        node.controls = list(dict.fromkeys((*node.controls, *controls)))


def sweep(nodes: list[Node], visit: Callable[[Node], Sequence[Node] | None]) -> list[Node]:
    """Visit nodes that are in topological order, and return those that remain.

    `visit` may set a node's `replacement`, whose readers then inherit its control inputs. It returns any new nodes.
    """
    kept: list[Node] = []
    for node in nodes:
        for producer, _ in node.inputs:
            if producer.replacement is not None:
                _rewire(node)
                break
        else:
            for control in node.controls:
                if control.replacement is not None:
                    _rewire(node)
                    break
        if added := visit(node):
            kept += added
        if node.replacement is None:
            kept.append(node)
    return kept


def _rewire(node: Node) -> None:
    controls: list[Node] = []
    for control in node.controls:
        controls += (control,) if control.replacement is None else (control.replacement[1], *control.controls)
    for slot, (producer, port) in enumerate(node.inputs):
        if producer.replacement is not None:
            node.inputs[slot] = producer.replacement[0][port]
            controls += producer.controls
    if controls:
        node.controls = list(dict.fromkeys(controls))


def link(nodes: list[Node]) -> None:
    """Set every node's `consumers` and `waiters` from the others' `inputs` and `controls`."""
    for node in nodes:
        node.consumers.clear()
        node.waiters = ()
    waiters: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for producer, _ in node.inputs:
            producer.consumers.append(node)
        for control in node.controls:
            waiters[control].append(node)
    for control, waiting in waiters.items():
        control.waiters = waiting

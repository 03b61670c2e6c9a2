"""Edit a graph in place. Edits leave `consumers` and `waiters` out of date until `link` is called."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from placement_audit.ir.graph import Endpoint, Node, Rewrite
from placement_audit.ir.trace import OpSpec, TensorType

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
    node.rewrite = Rewrite(pass_name, pattern, sources)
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

"""Give each placed op its role. A fallback is told from harmless CPU work by what it handles and where that goes."""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

from placement_audit.graph.devices import parse_device
from placement_audit.graph.node import Node, source_of
from placement_audit.graph.op_facts import PLANNED, PLUMBING, SHAPE_QUERIES, is_input_pipeline, runs_python
from placement_audit.graph.sizes import MAX_BOOKKEEPING_ELEMENTS, byte_size, elements, is_real_or_complex, is_static
from placement_audit.graph.trace import Role, TensorType, device_name
from placement_audit.predict.step_graph import Liveness, PlacedBody, StepGraph
from placement_audit.support.iterables import reachable

# A table of 32 or 64-bit integers is taken for packed weights from this size on. Smaller ones hold indices.
_MIN_PACKED_WEIGHT_BYTES = 1_000_000


def _starts_growth(node: Node, batch_size: int | None) -> bool:
    for tensor in node.outputs:
        if tensor.shape == ():
            if tensor.dtype == "variant" and "TensorList" in node.op:
                return True
        elif _is_large(tensor, batch_size) and node.op != "Pack" and tensor.dtype != "int32":
            return True
        elif node.op == "_Arg" or _feeds_data(node):
            # A body's int32 arguments are shapes, unless they are a dataset's element.
            if not node.frame.function or tensor.dtype != "int32" or _is_batch(node):
                return True
        elif is_real_or_complex(tensor.dtype):
            # A large Pack alone does not count: it holds one scalar for each weight.
            if node.kind.stateful or "Random" in node.op or not is_static(tensor.shape):
                return True
        elif _is_large(tensor, batch_size):
            return True
    return False


def _readers_of_extent(node: Node) -> list[Node]:
    """The ops that read a result which is no scalar, and no shape."""
    if node.op in SHAPE_QUERIES:
        return []
    if len(node.outputs) == 1:
        return node.consumers if _has_extent(node.outputs[0]) else []
    extended = {(node, port) for port, tensor in enumerate(node.outputs) if _has_extent(tensor)}
    return [reader for reader in node.consumers if not extended.isdisjoint(reader.inputs)]


def _readers_giving_integers(node: Node) -> list[Node]:
    readers = (reader for reader in node.consumers if reader.op not in SHAPE_QUERIES)
    return [each for each in readers if any("int" in out.dtype or out.dtype == "resource" for out in each.outputs)]


def _feeds_data(node: Node) -> bool:
    """Whether it belongs to the input pipeline, or casts or unpacks a batch that is still on the CPU."""
    if node.op in ("Cast", "DeserializeSparse", "RaggedTensorFromVariant"):
        producer, _ = source_of(node.inputs[0], ("Identity", "Switch"))
        return producer.device == "CPU" and (_is_batch(producer) or (producer.op != "Cast" and _feeds_data(producer)))
    return is_input_pipeline(node.op)


def _is_batch(node: Node) -> bool:
    if node.argument is None or node.argument.kind != "data":
        return False
    return not node.frame.function or (node.frame.in_dataset_loop and node.device == "CPU")


@functools.lru_cache(maxsize=65536)
def _is_large(tensor: TensorType, batch_size: int | None) -> bool:
    return is_static(tensor.shape) and elements(tensor, batch_size) > MAX_BOOKKEEPING_ELEMENTS


def _has_extent(tensor: TensorType) -> bool:
    return tensor.dtype == "variant" or (tensor.shape != () and tensor.dtype != "resource")


def _holds_quantized_weights(node: Node) -> bool:
    argument = node.argument
    if argument is not None and argument.kind not in ("variable", "constant"):
        return False
    tensor = TensorType(argument.dtype, argument.shape) if argument else node.outputs[0]
    if "int" not in tensor.dtype or not _is_large(tensor, None):
        return False
    if not tensor.dtype.endswith(("32", "64")):
        return True
    is_table = node.variable is not None and len(tensor.shape or ()) > 1
    return is_table and byte_size(tensor, None) >= _MIN_PACKED_WEIGHT_BYTES


HostWorkReason = Literal[
    "input", "text", "pinned", "metric", "unused", "rnn-fallback-branch", "indices", "bookkeeping", "planned"
]


@dataclass(frozen=True)
class Roles:
    by_node: dict[Node, Role]  # every placed node, in the program's order
    host_work_reasons: dict[Node, HostWorkReason]
    # For a fallback, the ops that a plan has moved to the CPU beside it. Their time is part of its cost.
    followers: dict[Node, list[Node]] = field(default_factory=dict)

    def __getitem__(self, node: Node) -> Role:
        return self.by_node[node.placed]

    def nodes_with(self, role: Role) -> list[Node]:
        return [node for node, own in self.by_node.items() if own == role]


def assign_roles(placed: StepGraph, liveness: Liveness) -> Roles:
    roles: dict[Node, Role] = {}
    reasons: dict[Node, HostWorkReason] = {}
    unknown = {kind for kind in {node.kind for node in placed.nodes} if not placed.support(kind).known}
    for body in placed.bodies:
        host_work = _HostWork(placed, body.nodes, liveness)
        is_input = _reduces_data(body)
        for node in body.nodes:
            if node.op in PLUMBING:
                roles[node] = "plumbing"
            elif node.kind in unknown:
                roles[node] = "unknown"
            elif node.on_host and placed.trace.has_gpu:
                reason = "input" if is_input else host_work.reason(node)
                roles[node] = "host-work" if reason else "fallback"
                if reason:
                    reasons[node] = reason
            elif node.op == "EagerPyFunc" and not (body.compiled and node.device == "GPU"):
                roles[node] = "unknown"
            else:
                roles[node] = "compute"
    # Keras pins a text layer to the CPU itself, and the layer's work on indices is part of its work on strings.
    text_layers = {node.origin.layer for node, reason in reasons.items() if reason == "text"} - {None}
    reasons.update({n: "text" for n, why in reasons.items() if why == "pinned" and n.origin.layer in text_layers})
    for problem in placed.problems:
        for node in problem.culprits:
            roles[node] = "conflict"
            reasons.pop(node, None)
    return Roles(roles, reasons)


def _reduces_data(body: PlacedBody) -> bool:
    """Whether it is the function of a `Dataset.reduce` that uses no variable, and so only sums up the data."""
    is_reduction = body.caller is not None and body.caller.op == "ReduceDataset"
    return is_reduction and not any(node.variable for node in body.nodes)


class _HostWork:
    """Judges the CPU's ops in one function."""

    def __init__(self, placed: StepGraph, nodes: list[Node], liveness: Liveness) -> None:
        self._default_device = placed.default_device
        self._nodes = nodes
        self._liveness = liveness
        self._batch_size = placed.trace.batch_size

    def reason(self, node: Node) -> HostWorkReason | None:
        """Why this op is harmless on the CPU, or None if it is a fallback."""
        useful = self._liveness.is_useful(node)
        if _feeds_data(node):
            return "input"
        if node.origin.phase == "metric" or (not useful and self._liveness.has_lasting_effect(node)):
            return "metric"
        growing = self._growing_tensors(node)
        if not growing:
            return "bookkeeping"
        if any(tensor.dtype == "string" for tensor in (*node.input_types, *node.outputs)) and not runs_python(node.op):
            return "text"
        if self._is_pinned_on_purpose(node):
            return "pinned"
        is_data = any(is_real_or_complex(t.dtype) for t in growing) or not self._quantized.isdisjoint(node.producers)
        if not (is_data or node.frame.in_loop):
            return "indices"
        worker = self._liveness.worker(node)
        if not useful or worker is None or not worker.on_host:
            return "unused"
        return "rnn-fallback-branch" if node.frame.is_rnn_fallback_branch else None

    def _growing_tensors(self, node: Node) -> list[TensorType]:
        """Those of the node's inputs and outputs that grow with the batch, the width or the sequence."""
        if node.op in SHAPE_QUERIES:
            return []
        growing = self._growing
        tensors = [producer.outputs[port] for producer, port in node.inputs if producer in growing]
        return [tensor for tensor in (*tensors, *(node.outputs if node in growing else ())) if _has_extent(tensor)]

    @functools.cached_property
    def _growing(self) -> set[Node]:
        """The nodes whose non-scalar results grow."""
        starts = [node for node in self._nodes if _starts_growth(node, self._batch_size)]
        return {node for node in reachable(starts, _readers_of_extent) if node.op not in SHAPE_QUERIES}

    @functools.cached_property
    def _quantized(self) -> set[Node]:
        """The nodes that give integer weights, or integers computed from them."""
        weights = [node for node in self._nodes if node.op in ("_Arg", "Const") and _holds_quantized_weights(node)]
        return set(reachable(weights, _readers_giving_integers))

    def _is_pinned_on_purpose(self, node: Node) -> bool:
        if node.device != "CPU" or PLANNED in node.kind.attrs:
            return False
        pins = self._cpu_variables.get(node.group, [])
        if (self._default_device == "CPU" and not node.frame.in_dataset_loop) or any(pins):
            return True
        # `colocate_with` writes a variable's full device name; a variable can be on the CPU for its dtype alone.
        return parse_device(node.requested).type == "CPU" and not (pins and node.requested == device_name("CPU"))

    @functools.cached_property
    def _cpu_variables(self) -> dict[int, list[bool]]:
        """By colocation group, for each of its variables on the CPU, whether the user pinned it."""
        pins: dict[int, list[bool]] = defaultdict(list)
        for node in self._nodes:
            if node.variable and node.device == "CPU":
                pins[node.group].append(node.variable.pinned)
        return pins

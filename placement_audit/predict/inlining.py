"""TensorFlow's `InlineFunctionBody`, for a multi-device call."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from placement_audit.errors import AuditError
from placement_audit.graph.devices import completed
from placement_audit.graph.node import Endpoint, Frame, Node, current
from placement_audit.graph.op_facts import CALLS
from placement_audit.graph.trace import MAX_NESTING, Function, OpSpec, Origin, Trace, device_name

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
        kind = plumbing_kind(op, types[0].dtype if types else None)
        device, frame = like.requested if device is None else device, frame or like.frame
        node = Node(name, kind, [*inputs], [*controls], types, device, colocate, like.origin, frame, like.position)
        self.nodes.append(node)
        return node

    def add_call(self, like: Node, name: str, callee: str, inputs: Sequence[Endpoint], frame: Frame) -> Node:
        """The call of a branch or a loop's body, which is inlined in its turn."""
        function = self.functions[callee]
        types = tuple(function.nodes[index].outputs[port] for _, index, port in function.returns)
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


def inlinable(builder: GraphBuilder, node: Node) -> bool:
    if not is_call(node) or must_compile(node):
        return False
    attrs = builder.functions[node.kind.callees[0]].attrs
    return not attrs.get("_noinline") and "api_implements" not in attrs


def is_call(node: Node) -> bool:
    return node.op in CALLS or node.kind.callees == (node.op,)


def must_compile(node: Node) -> bool:
    return is_call(node) and bool(node.kind.attrs.get("_XlaMustCompile"))


def inline(builder: GraphBuilder, call: Node) -> None:
    function = builder.functions[call.kind.callees[0]]
    prefix = f"Func/{call.name}"

    def identity(role: str, endpoint: Endpoint, controls: list[Node], device: str) -> Node:
        name = builder.new_name(prefix, role)
        return builder.add(call, name, "Identity", [endpoint], controls, device=device, colocate=(endpoint[0].name,))

    gate = []
    if call.controls:
        gate = [builder.add(call, builder.new_name(prefix, "input_control_node"), "NoOp", controls=call.controls)]
    body = [identity("input", given, gate, device_of(given[0])) for given in map(current, call.inputs)]
    for node, declared in zip(body, function.nodes, strict=False):
        if declared.outputs[0].shape is not None:  # a loop's body may declare a looser shape than it is given
            node.outputs = declared.outputs

    labels = _renamed_labels(function, call, body)
    single_device = call.op not in CALLS
    frame = call.frame if single_device else call.frame._replace(single_device=False)
    for template in function.nodes[function.arity :]:
        name, kind, _, _, types, device, colocate, origin = template
        device = call.requested if single_device else completed(device, call.requested)
        colocate = colocate and tuple([labels.get(label, label) for label in colocate])
        origin = inherited(origin, call.origin)
        body.append(Node(f"{call.name}/{name}", kind, [], (), types, device, colocate, origin, frame, call.position))
    for node, template in zip(body[function.arity :], function.nodes[function.arity :], strict=True):
        node.inputs = [(body[index], port) for index, port in template.inputs]
        if template.controls:
            node.controls = [body[index] for index in template.controls]
        elif gate and (not node.inputs or is_call(node)):
            node.controls = gate  # so that nothing runs unless the call would have
    builder.nodes += body[function.arity :]

    outputs = [(identity("output", (body[index], port), [], ""), 0) for _, index, port in function.returns]
    effects = [body[index] for index in function.control_returns] or gate
    done = builder.add(call, builder.new_name(prefix, "output_control_node"), "NoOp", controls=effects)
    builder.add(call, call.name, "NoOp", controls=[done])
    call.replacement = outputs, done


def _renamed_labels(function: Function, call: Node, arguments: list[Node]) -> dict[str, str]:
    """A `_class` label that names nothing in the body stays as it is, and can tie two calls together."""
    if not any(template.colocate for template in function.nodes):
        return {}
    labels = {template.name: f"{call.name}/{template.name}" for template in function.nodes}
    labels.update((template.name, node.name) for template, node in zip(function.nodes, arguments, strict=False))
    return labels


MAX_OPS = 2_000_000  # ResNet50's training step has about 15,000


def check_limits(functions: Mapping[str, Function], entry: str) -> None:
    @functools.cache
    def size(name: str, depth: int) -> int:
        if depth > MAX_NESTING:
            raise AuditError(f"Functions are recursive, or nest more than {MAX_NESTING} deep, which is the limit.")
        nodes = functions[name].nodes
        return len(nodes) + sum([size(callee, depth + 1) for node in nodes for callee in node.kind.callees])

    if size(entry, 0) > MAX_OPS:
        raise AuditError(f"With its calls inlined, the graph has more than {MAX_OPS:,} ops, which is the limit.")

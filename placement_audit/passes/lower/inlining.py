"""TensorFlow's `InlineFunctionBody`, for a multi-device call."""

from __future__ import annotations

from placement_audit.ir.devices import completed
from placement_audit.ir.graph import Endpoint, Node, current
from placement_audit.ir.op_facts import CALLS
from placement_audit.ir.trace import Function
from placement_audit.passes.lower.builder import GraphBuilder, device_of, inherited


def inlinable(builder: GraphBuilder, node: Node) -> bool:
    if not is_call(node) or node.kind.attrs.get("_XlaMustCompile"):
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
        body.append(
            Node(
                f"{call.name}/{template.name}",
                template.kind,
                [],
                (),
                template.outputs,
                call.requested if single_device else completed(template.device, call.requested),
                template.colocate and tuple([labels.get(label, label) for label in template.colocate]),
                inherited(template.origin, call.origin),
                frame,
                call.position,
            )
        )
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

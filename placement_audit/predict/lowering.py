"""From a function to its op graph: `PinArgsAndRets`, then `LowerFunctionalOpsPass`, which also inlines calls."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from placement_audit.errors import AuditError
from placement_audit.graph.devices import completed, parse_device
from placement_audit.graph.node import Endpoint, Frame, Node, current, link, source_of
from placement_audit.graph.op_facts import CALLS, CONDITIONALS, LOOPS, is_fused_rnn
from placement_audit.graph.trace import MAX_NESTING, Argument, Function, OpSpec, Origin, Trace, device_name

MAX_OPS = 2_000_000  # ResNet50's training step has about 15,000

_KEEP_SCALARS = ("Identity", "Switch", "Enter", "Max", "Cast")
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
        kind = _plumbing_kind(op, types[0].dtype if types else None)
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
def _plumbing_kind(op: str, dtype: str | None) -> OpSpec:
    return OpSpec(op, {"T": dtype} if dtype and op != "LoopCond" else {})


def _device_of(node: Node) -> str:
    return device_name(node.assigned) if node.assigned else node.requested


@functools.lru_cache(maxsize=4096)
def _inherited(own: Origin, call: Origin) -> Origin:
    phase = own.phase if _PHASE_RANKS[own.phase] > _PHASE_RANKS[call.phase] else call.phase
    return Origin(own.layer or call.layer, own.source or call.source, phase)


def _inlinable(builder: GraphBuilder, node: Node) -> bool:
    if not is_call(node) or must_compile(node):
        return False
    attrs = builder.functions[node.kind.callees[0]].attrs
    return not attrs.get("_noinline") and "api_implements" not in attrs


def is_call(node: Node) -> bool:
    return node.op in CALLS or node.kind.callees == (node.op,)


def must_compile(node: Node) -> bool:
    return is_call(node) and bool(node.kind.attrs.get("_XlaMustCompile"))


def _inline(builder: GraphBuilder, call: Node) -> None:
    """`InlineFunctionBody`, for a multi-device call."""
    function = builder.functions[call.kind.callees[0]]
    prefix = f"Func/{call.name}"

    def identity(role: str, endpoint: Endpoint, controls: list[Node], device: str) -> Node:
        name = builder.new_name(prefix, role)
        return builder.add(call, name, "Identity", [endpoint], controls, device=device, colocate=(endpoint[0].name,))

    gate = []
    if call.controls:
        gate = [builder.add(call, builder.new_name(prefix, "input_control_node"), "NoOp", controls=call.controls)]
    body = [identity("input", given, gate, _device_of(given[0])) for given in map(current, call.inputs)]
    for node, declared in zip(body, function.nodes, strict=False):
        if declared.outputs[0].shape is not None:  # a loop's body may declare a looser shape than it is given
            node.outputs = declared.outputs

    labels = _renamed_labels(function, call, body)
    single_device = call.op not in CALLS
    frame = call.frame.calling(call.kind.callees[0])
    frame = frame if single_device else frame._replace(single_device=False)
    for template in function.nodes[function.arity :]:
        name, kind, _, _, types, device, colocate, origin = template
        device = call.requested if single_device else completed(device, call.requested)
        colocate = colocate and tuple([labels.get(label, label) for label in colocate])
        origin = _inherited(origin, call.origin)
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


def check_limits(functions: Mapping[str, Function], entry: str) -> None:
    @functools.cache
    def size(name: str, depth: int) -> int:
        if depth > MAX_NESTING:
            raise AuditError(f"Functions are recursive, or nest more than {MAX_NESTING} deep, which is the limit.")
        nodes = functions[name].nodes
        return len(nodes) + sum([size(callee, depth + 1) for node in nodes for callee in node.kind.callees])

    if size(entry, 0) > MAX_OPS:
        raise AuditError(f"With its calls inlined, the graph has more than {MAX_OPS:,} ops, which is the limit.")


class Instantiation(NamedTuple):
    """A function that is placed on its own."""

    function: str
    arguments: Sequence[Argument]
    frame: Frame
    caller: Node | None = None  # None for the step's own function


def loop_frame(loop: Node, trace: Trace) -> Frame:
    """The frame of the loop's body."""
    if trace.step != "call" and loop.origin.phase is None and loop.origin.source is None:
        return loop.frame  # Keras's own loop for `steps_per_execution`, each turn of which is a step
    turns, outer = _turns(loop, trace), loop.frame.repeats
    return loop.frame._replace(in_loop=True, repeats=turns * outer if turns and outer else None)


def _turns(loop: Node, trace: Trace) -> int | None:
    # `tf.while_loop` passes its counter first and its `maximum_iterations` second.
    if len(loop.inputs) > 1:
        limit, _ = source_of(loop.inputs[1], _KEEP_SCALARS)
        if limit.op == "Const" and limit.kind.attrs.get("value", -1) >= 0:
            return int(limit.kind.attrs["value"])
    if (recurrent := trace.recurrent.get(loop.origin.layer or "")) and recurrent.time_steps:
        return recurrent.time_steps
    if loop.origin.phase == "backward" and len(loop.inputs) > 2:
        return _turns_of_forward_loop(source_of(loop.inputs[2], _KEEP_SCALARS)[0], trace)
    # Keras 2 gives no limit, but runs once for each element of the list that the loop reads.
    lists = (current(endpoint)[0] for endpoint in loop.inputs)
    shapes = (node.input_types[0].shape for node in lists if node.op == "TensorListFromTensor")
    return next((shape[0] for shape in shapes if shape), None)


def _turns_of_forward_loop(counter: Node, trace: Trace) -> int | None:
    """A gradient's loop is given the final counter of the loop that it differentiates, lowered or not."""
    if counter.op in LOOPS:
        return _turns(counter, trace)
    inside = counter.inputs[0][0].frame.repeats if counter.op == "Exit" else None
    return inside // counter.frame.repeats if inside and counter.frame.repeats else None


def _lower_conditional(builder: GraphBuilder, node: Node) -> None:
    """`CondBuilder` and `CaseBuilder`, which differ in their names and in what they colocate."""
    name, attrs, is_if = functools.partial(builder.new_name, node.name), node.kind.attrs, node.op.endswith("If")
    if is_if:
        op, selector_name, merge_name, shared = "Switch", "switch_pred", "output", node.colocate
        branches = [(name("then"), attrs["then_branch"], 1), (name("else"), attrs["else_branch"], 0)]
    else:
        op, selector_name, merge_name, shared = "_SwitchN", "branch_index", "merge", ()
        branches = [(name(f"branch{port}"), callee, port) for port, callee in enumerate(attrs["branches"])]
    add, ways = functools.partial(builder.add, node, colocate=shared), len(branches)
    choice, *given = map(current, node.inputs)
    selector = add(name(selector_name), op, [choice] * 2, node.controls, outputs=ways)
    labels = ("f", "t") if is_if else range(ways)
    pivots = [add(name(f"pivot_{label}"), "Identity", [(selector, port)]) for port, label in enumerate(labels)]
    switches = []
    for source, port in given:
        switches.append(add(name(source.name), op, [(source, port), choice], outputs=ways, device=source.requested))
        # TensorFlow means to colocate a Case's with their producers too, but leaves out the "loc:@" that would do so.
        switches[-1].colocate = (source.name,) if is_if else ()
    # Beside a fused RNN kernel, the other branch runs only for a mask that it cannot take.
    fused = {f for _, f, _ in branches if any(is_fused_rnn(each.kind.op) for each in builder.functions[f].nodes)}
    calls = []
    for call_name, callee, port in branches:
        frame = node.frame._replace(is_rnn_fallback_branch=True) if fused and callee not in fused else node.frame
        calls.append(builder.add_call(node, call_name, callee, [(switch, port) for switch in switches], frame))
        calls[-1].controls = [pivots[port]]
    merges = [add(name(merge_name), "Merge", [(call, port) for call in calls]) for port in range(len(node.outputs))]
    for merge, declared in zip(merges, node.outputs, strict=True):
        merge.outputs = (declared,)
    done = add(name("branch_executed"), "Merge", [(pivots[port], 0) for _, _, port in branches], calls)
    builder.add(node, node.name, "NoOp", controls=[done])
    node.replacement = [(merge, 0) for merge in merges], done


def _lower_while(builder: GraphBuilder, node: Node) -> None:
    name = functools.partial(builder.new_name, node.name)

    def carry(part: str, op: str, like: Node, inputs: list[Endpoint], frame: Frame, outputs: int = 1) -> Node:
        added = builder.add(node, name(part), op, inputs, outputs=outputs, device=like.requested, frame=frame)
        added.assigned = like.assigned
        return added

    cond_name, body_name = name("cond"), name("body")
    given = [current(endpoint) for endpoint in node.inputs]
    inside = loop_frame(node, builder.trace)
    passed_through = {index for _, index, _ in builder.functions[node.kind.attrs["body"]].returns}
    # A resource that the body hands back unchanged enters the loop, and needs none of the other nodes.
    varying = [i for i, declared in enumerate(node.outputs) if declared.dtype != "resource" or i not in passed_through]

    enters = [carry("enter", "Enter", source, [(source, port)], node.frame) for source, port in given]
    if node.controls:
        gate = builder.add(node, name("LoopControlInputs"), "NoOp", controls=node.controls)
        for enter in enters:
            enter.controls = [gate]
    merges = {i: carry("merge", "Merge", enters[i], [(enters[i], 0)], inside) for i in varying}
    cond_inputs = [(merges.get(i, enter), 0) for i, enter in enumerate(enters)]
    cond = builder.add_call(node, cond_name, node.kind.attrs["cond"], cond_inputs, inside)
    cond.controls = [merges[varying[0]]]
    go_on = builder.add(node, name("LoopCond"), "LoopCond", [(cond, 0)], frame=inside)
    switches = {
        i: carry(f"{given[i][0].name}_switch", "Switch", merge, [(merge, 0), (go_on, 0)], inside, outputs=2)
        for i, merge in merges.items()
    }
    body_inputs = [(switches[i], 1) if i in switches else (enter, 0) for i, enter in enumerate(enters)]
    body = builder.add_call(node, body_name, node.kind.attrs["body"], body_inputs, inside)
    body.controls = [builder.add(node, name("loop_body_control"), "Identity", [body_inputs[varying[0]]], frame=inside)]
    exits = {i: carry("exit", "Exit", switch, [(switch, 0)], node.frame) for i, switch in switches.items()}
    done = builder.add(node, name("LoopExecuted"), "NoOp", controls=list(exits.values()))
    builder.add(node, node.name, "NoOp", controls=[done])
    for i, merge in merges.items():
        again = carry("next_iteration", "NextIteration", merge, [(body, i)], inside)
        again.controls = [body]
        merge.inputs.append((again, 0))
    node.replacement = [(exits[i], 0) if i in exits else endpoint for i, endpoint in enumerate(given)], done


def op_graph(trace: Trace, instantiation: Instantiation, devices: Sequence[str]) -> list[Node]:
    """The nodes in the order in which the placer visits them. `devices` are the types present, the default first."""
    builder = GraphBuilder(trace)
    _instantiate(builder, instantiation, devices)
    for node in builder.nodes:  # expanding appends to the list, so nested constructs get their turn
        if not node.kind.callees:
            continue
        if _inlinable(builder, node):
            _inline(builder, node)
        elif node.kind.attrs.get("_lower_using_switch_merge") and node.op in CONDITIONALS | LOOPS:
            (_lower_while if node.op in LOOPS else _lower_conditional)(builder, node)
    return _connected([node for node in builder.nodes if node.replacement is None])


def _instantiate(builder: GraphBuilder, instantiation: Instantiation, devices: Sequence[str]) -> None:
    function_name, arguments, frame, caller = instantiation
    function, nodes = builder.functions[function_name], builder.nodes
    for position, template in enumerate(function.nodes):
        origin = _inherited(template.origin, caller.origin) if caller else template.origin
        name, kind, _, _, outputs, device, colocate, _ = template
        nodes.append(Node(name, kind, [], (), outputs, device, colocate, origin, frame, position, original=True))
    for node, template in zip(nodes, function.nodes, strict=True):
        node.inputs = [(nodes[index], port) for index, port in template.inputs]
        if template.controls:
            node.controls = [nodes[index] for index in template.controls]
    for node, argument in zip(nodes, arguments, strict=False):
        node.assigned, node.argument = argument.device, argument
        node.origin = node.origin if caller else Origin(argument.layer)
    for name, index, port in function.returns:
        result = builder.add(nodes[index], f"{name}_RetVal", "_Retval", [(nodes[index], port)], device="")
        result.position = len(nodes)
        if caller is not None and result.outputs[0].dtype != "resource":
            result.assigned = caller.device
        else:
            _pin_result(result, devices)


def _pin_result(result: Node, devices: Sequence[str]) -> None:
    producer = result.inputs[0][0]
    while producer.op == "Identity" and not producer.requested and not producer.colocate:
        producer = producer.inputs[0][0]
    dtype = result.outputs[0].dtype
    if producer.colocate:
        result.colocate = producer.colocate[:1]
    elif not (dtype == "resource" and is_call(producer)) and (dtype != "variant" or producer.op == "_Arg"):
        wanted = parse_device(_device_of(producer))
        if wanted.type is not None:
            result.assigned = wanted.type if wanted.type in devices and not wanted.number else devices[0]


def _connected(nodes: list[Node]) -> list[Node]:
    for node in nodes:
        for producer, _ in node.inputs:
            if producer.replacement is not None:
                node.inputs = [*map(current, node.inputs)]
                break
        if node.controls:
            node.controls = list(dict.fromkeys(map(_current_control, node.controls)))
    link(nodes)
    return nodes


def _current_control(node: Node) -> Node:
    while node.replacement is not None:
        node = node.replacement[1]
    return node

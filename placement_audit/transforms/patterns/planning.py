"""Put on the CPU the ops that the function's plan has chosen for it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from placement_audit.compat.lazy import Tensor, tf
from placement_audit.compat.types import Proto
from placement_audit.graph.op_facts import ANONYMOUS, LOOPS, NO_LAUNCH, PLANNED
from placement_audit.graph.trace import Shape
from placement_audit.transforms.cases import Draw
from placement_audit.transforms.registry import function_rewrite
from placement_audit.transforms.selection import MOVE

if TYPE_CHECKING:
    from placement_audit.transforms.engine.body import Body, VariableUse

_CPU = "/device:CPU:0"


def _example(draw: Draw) -> tuple[Callable[..., Any], list[Any]]:
    """A recurrent loop that reads one variable and counts in another, and its gradient."""
    weights, count = tf.Variable(draw.floats((3, 3), -0.5, 0.5, plain=True)), tf.Variable(0, dtype="int64")

    def cell(state: Tensor, given: Tensor) -> Tensor:
        count.assign_add(1)
        return tf.tanh(given + state @ weights)

    def recur(series: Tensor) -> list[Tensor]:
        by_step = tf.transpose(tf.ensure_shape(series, [None, 20, 3]), [1, 0, 2])
        states = tf.scan(cell, by_step, tf.zeros_like(by_step[0]), parallel_iterations=1)
        return [states, *tf.gradients(tf.square(states), [series, weights]), count.read_value()]

    return recur, [draw.floats((draw.batch(), 20, 3))]


@function_rewrite(
    MOVE,
    triggers=(),
    stage="plan",
    ops=(),
    title="run loops, chains of tiny ops and the neighbours of a fallback on the CPU, where that is faster",
    example=_example,
)
def move(body: Body) -> None:
    moves = body.moves
    if not moves.nodes:
        return
    for name in moves.nodes:
        node = body.nodes[name]
        pin(node)
        if node.op in LOOPS or node.op not in NO_LAUNCH:
            body.applied(node)
    _share_reads(body, moves.same_reads)
    _move_constants(body, moves.nodes, moves.constants)
    _untie(body, {*moves.nodes, *moves.constants})
    for name, variables in moves.variables.items():
        _copy_variables(body, body.nodes[name], variables)
    for reference in body.definition.ret.values():
        node = body.producer(reference)
        if (
            node is not None
            and (PLANNED in node.attr or node.name in moves.all_on_cpu)
            and body.dtype(reference) == "variant"
        ):
            # TensorFlow returns a list on the GPU, unless what makes it is colocated with something.
            pin(node)
            node.attr["_class"].list.s[:] = [f"loc:@{node.name}".encode()]
    body.refresh()


def pin(node: Proto) -> None:
    node.device = _CPU
    node.attr[PLANNED].b = True
    node.attr.pop("_class", None)
    if node.op in LOOPS:  # or it would be taken apart, and its plumbing placed again
        node.attr["_lower_using_switch_merge"].b = False


def _share_reads(body: Body, same_reads: Mapping[str, str]) -> None:
    """A layer that is applied at every time step reads its weights each time, and each read would be copied."""
    for name, first in same_reads.items():
        body.nodes[name].input.append(f"^{first}")  # a write that waits for this read must not overtake the other
    redirected = {f"{name}:value:0": f"{first}:value:0" for name, first in same_reads.items()}
    body.redirect(redirected, body.nodes.values() if redirected else ())


def _move_constants(body: Body, moved: tuple[str, ...], constants: tuple[str, ...]) -> None:
    """A constant lives on one device, and would be copied from the GPU in every step."""
    on_cpu = set(moved)
    for name in constants:
        constant = body.nodes[name]
        readers = body.readers(constant)
        if body.is_returned(constant) or not on_cpu.issuperset(reader.name for reader in readers):
            twin = body.definition.node_def.add()
            twin.CopyFrom(constant)
            twin.name = body.unused_name(f"{name}/on_cpu")
            body.adopt(twin, (body.call.function, name), body.shapes(name))
            for reader in (reader for reader in readers if reader.name in on_cpu):
                reader.input[:] = [
                    x.replace(name, twin.name, 1) if x.startswith(f"{name}:") else x for x in reader.input
                ]
            constant = twin
        pin(constant)


def _untie(body: Body, moved: set[str]) -> None:
    """An op that is colocated with a moved one would have to follow it, even away from its variable."""
    labels = {f"loc:@{name}".encode() for name in moved}
    for node in body.nodes.values() if labels else ():
        if "_class" in node.attr and not labels.isdisjoint(node.attr["_class"].list.s):
            node.attr["_class"].list.s[:] = [label for label in node.attr["_class"].list.s if label not in labels]


def _copy_variables(body: Body, loop: Proto, variables: Mapping[int, VariableUse]) -> None:
    """A loop on the CPU cannot reach a variable on the GPU, so each run gets a copy. What it writes is copied back."""
    waits = [reference for reference in loop.input if reference[0] == "^"]
    redirected, writes = {}, []

    def add(op_type: str, *inputs: str, shape: Shape = None, on_cpu: bool = True, **dtypes: str) -> Proto:
        node = body.new_node(op_type, loop, inputs, [shape], **dtypes)
        node.ClearField("device")
        if on_cpu:
            pin(node)
        return node

    def assign(target: str, source: str, use: VariableUse, after: list[str], *, to_cpu: bool) -> str:
        read = add("ReadVariableOp", source, *after, shape=use.shape, on_cpu=not to_cpu, dtype=use.dtype)
        return "^" + str(add("AssignVariableOp", target, f"{read.name}:value:0", on_cpu=to_cpu, dtype=use.dtype).name)

    others = list(body.nodes.values())
    for position, use in variables.items():
        original, copy = loop.input[position], add("VarHandleOp", dtype=use.dtype)
        copy.attr["shape"].shape.unknown_rank = True
        copy.attr["shared_name"].s = ANONYMOUS.encode()
        handle = f"{copy.name}:resource:0"
        ready = add("Identity", handle, assign(handle, original, use, waits, to_cpu=True), T="resource")
        loop.input[position] = f"{ready.name}:output:0"
        redirected[f"{loop.name}:output:{position}"] = original
        if use.is_written:
            writes.append(assign(original, handle, use, [f"^{loop.name}"], to_cpu=False))
    if writes:
        redirected[f"^{loop.name}"] = "^" + add("NoOp", *writes).name
    body.redirect(redirected, others)

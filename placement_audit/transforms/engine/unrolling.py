"""Find the nodes of a function that share lists, such as a loop and its gradient, and unroll each such group."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from placement_audit.compat.graphs import NodeDef, attrs_of, callees, interface_of, is_stateful, must_compile
from placement_audit.compat.lazy import Tensor
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Proto
from placement_audit.graph.op_facts import CALLS, LOOPS
from placement_audit.graph.trace import Shape
from placement_audit.support.iterables import reachable
from placement_audit.transforms.engine import constants
from placement_audit.transforms.engine.body import Body, node_name
from placement_audit.transforms.engine.unrolled_nodes import (
    ListOps,
    NewNodes,
    Step,
    TensorList,
    TurnSite,
    Value,
    step_of,
)
from placement_audit.transforms.op import Operand, Refusal, is_known
from placement_audit.transforms.registry import FLOATS

# Seeded random ops in a loop, such as Keras 2's recurrent dropout.
#
# Each copy of such an op would start from the same seed. So one op stays in a small loop of its own, which draws the
# numbers of all turns beforehand: the same numbers that the original draws.

DRAWN_AHEAD = frozenset({"RandomUniform", "RandomStandardNormal", "TruncatedNormal"})
_RESIZING = frozenset(
    {"ConcatV2", "Pad", "PadV2", "MirrorPad", "Slice", "StridedSlice", "Tile", "Range", "Where", "Unique"}
    | {"DynamicPartition", "SplitV", "TopKV2"}
)


def is_seeded(node: Proto) -> bool:
    return any(seed in node.attr and node.attr[seed].i for seed in ("seed", "seed2"))


def _may_resize_batch(body: Body, node: Proto) -> bool:
    shape = body.shape(body.outputs(node)[0])
    if shape is not None and None not in shape:
        return False
    if shape is None or None in shape[1:]:
        return True
    attrs = body.op(node).attrs
    if node.op == "StridedSlice":
        return not (attrs["begin_mask"] & attrs["end_mask"] | attrs["ellipsis_mask"]) & 1
    last = body.value(body.inputs(node)[-1])
    if node.op == "Tile":
        return not last or last[0] != 1
    return node.op != "ConcatV2" or last is None or last % len(shape) == 0


def _draw_in_turns(shape: Tensor, op_type: str, attrs: tuple[tuple[str, Any], ...], turns: int) -> Any:
    def draw(turn: Tensor, drawn: Tensor) -> tuple[Tensor, Tensor]:
        numbers = getattr(tf.raw_ops, op_type)(shape=shape, **dict(attrs))
        return turn + 1, tf.tensor_scatter_nd_update(drawn, tf.reshape(turn, [1, 1]), tf.expand_dims(numbers, 0))

    empty = tf.zeros(tf.concat([[turns], tf.cast(shape, tf.int32)], 0), dict(attrs)["dtype"])
    return tf.unstack(tf.while_loop(lambda turn, _: turn < turns, draw, (0, empty), parallel_iterations=1)[1], turns)


class Draws:
    """The results of one random op on successive turns, as the outputs of a node that `replace` fills in."""

    def __init__(self, body: Body, nodes: NewNodes, step: Step, site: TurnSite, shape: Value) -> None:
        loop = body.callee(step.function)
        if not is_known(shape.known.value) and any(_may_resize_batch(loop, node) for node in loop.of_type(*_RESIZING)):
            raise Refusal("a seeded random op in it may draw another shape on each turn")
        self._step = step
        self._first_shape = shape
        self._shapes: list[Shape] = []
        self._name = nodes.copy(NodeDef(op="IdentityN"), site, [shape.reference], self._shapes, None)

    def next(self, shape: Value) -> Value:
        if shape.known.value != self._first_shape.known.value:
            raise Refusal("a seeded random op in it draws another shape on each turn")
        (result,) = self._step.outputs.values()
        self._shapes.append(result.shape)
        return Value(f"{self._name}:output:{len(self._shapes) - 1}", result)

    def replace(self, body: Body) -> None:
        """Call it once the new nodes are in the function."""
        if node := body.nodes.get(self._name):
            node.attr["T"].list.type.extend([self._step.node.attr["dtype"].type] * len(self._shapes))
            attrs = tuple((name, self._step.attrs[name]) for name in ("dtype", "seed", "seed2"))
            body.replace(node, _draw_in_turns, [node.input[0]], self._step.node.op, attrs, len(self._shapes))


Waits = tuple[str, ...]  # the names of nodes
LIST_MAKERS = frozenset({"EmptyTensorList", "TensorListReserve", "TensorListFromTensor"})


def can_inline(body: Body, node: Proto) -> bool:
    """Whether it is a plain call. Grappler swaps Keras 2's RNN functions, and XLA compiles its own."""
    if node.op not in CALLS:
        return False
    definition = body.callee(node.attr["f"].func.name).definition
    return not (interface_of(definition) or must_compile(definition))


class Evaluator:
    def __init__(self, body: Body, nodes: NewNodes, max_steps: int) -> None:
        self.draws: dict[TurnSite, Draws] = {}
        self._body = body
        self._nodes = nodes
        self._max_steps = max_steps
        self._lists = ListOps(nodes, max_steps)
        self._steps = functools.cache(self._read)
        self._only_reads = False  # inside a loop that changes nothing, so that one read of a variable serves all turns

    def _read(self, function: str) -> list[Step]:
        callee = self._body.callee(function)
        return [step_of(callee, node) for node in callee.in_order()]

    def run(self, step: Step, inputs: Sequence[Any], waits: Waits, device: str = "") -> tuple[list[Any], Waits]:
        """The node's outputs, and the nodes that whatever waited for it must wait for."""
        node = step.node
        site = TurnSite(step.function, node.name, node.device or device)
        has_list = any(isinstance(value, TensorList) for value in inputs)
        if node.op in LOOPS and has_list:
            return self._loop(step, inputs, waits, site)
        gives_variant = any(output.dtype == "variant" for output in step.outputs.values())
        if (has_list or gives_variant) and can_inline(self._body, node):
            return self._inline(step.attrs["f"], inputs, waits, site.device)
        if has_list or node.op in LIST_MAKERS:
            shape = [None, *(output.shape for output in step.outputs.values())][-1]
            return self._lists.run(node.op, step.attrs, site, inputs, shape), waits
        if node.op in DRAWN_AHEAD and is_seeded(node):
            if site not in self.draws:
                self.draws[site] = Draws(self._body, self._nodes, step, site, inputs[0])
            return [self.draws[site].next(inputs[0])], ()
        if node.op == "Identity" and not waits:
            return [inputs[0]], ()
        if node.op == "Tile" and step.attrs["T"] == "bool":
            return [self._tiled_mask(step, site, *inputs)], waits
        return self._copy(step, inputs, waits, site)

    def _tiled_mask(self, step: Step, site: TurnSite, mask: Value, multiples: Value) -> Value:
        """Keras tiles a mask on every turn, and the GPU tiles floats."""
        (output,) = step.outputs.values()
        inputs, results = [self._nodes.cast(site, mask, "float32"), multiples], [Operand("float32", output.shape)]
        (tiled,) = self._nodes.make("Tile", site, inputs, results, T="float32", Tmultiples=step.attrs["Tmultiples"])
        return self._nodes.cast(site, tiled, "bool")

    def _copy(self, step: Step, inputs: Sequence[Value], waits: Waits, site: TurnSite) -> tuple[list[Any], Waits]:
        node, results = step.node, list(step.outputs.values())
        if node.op in constants.FOLDED and all(result.dtype in constants.DTYPES for result in results):
            known = [value.known for value in inputs]
            results = [x._replace(value=constants.fold(node.op, step.attrs, known, i)) for i, x in enumerate(results)]
            if not waits and all(is_known(result.value) for result in results):
                return [self._nodes.constant(site, result.value, result.dtype) for result in results], ()
        key = (node.op, step.attrs["dtype"]) if self._only_reads and node.op == "ReadVariableOp" else step.key
        references = [*(value.reference for value in inputs), *(f"^{name}" for name in dict.fromkeys(waits))]
        name = self._nodes.copy(node, site, references, [result.shape for result in results], key)
        ports = (reference.partition(":")[2] for reference in step.outputs)
        return [Value(f"{name}:{port}", result) for port, result in zip(ports, results, strict=True)], (name,)

    def _loop(self, step: Step, values: Sequence[Any], waits: Waits, site: TurnSite) -> tuple[list[Any], Waits]:
        own = self._body.callee(step.attrs["body"]).of_type(*DRAWN_AHEAD)
        ahead = {id(node) for node in own if is_seeded(node)}
        inner = (node for body in self._body.tree.reachable(callees(step.node)) for node in body.nodes.values())
        stateful = [node for node in inner if is_stateful(node) and id(node) not in ahead]
        if any(map(is_seeded, stateful)):
            raise Refusal("the copies of a seeded random op in it would all draw the same numbers")
        outer, effects = self._only_reads, set(waits)
        self._only_reads = outer or all(node.op == "ReadVariableOp" for node in stateful)
        for _ in range(self._max_steps + 1):
            (again,), done = self._inline(step.attrs["cond"], values, waits, site.device)
            if not again.number("the number of steps"):
                self._only_reads = outer
                return list(values), (*effects, *done)
            values, done = self._inline(step.attrs["body"], values, waits if self._only_reads else done, site.device)
            if self._only_reads:
                effects.update(done)
            else:
                waits = (self._nodes.join(site, done),) if done else ()
        raise Refusal(f"it has more than {self._max_steps:,} steps")

    def _inline(self, function: str, arguments: Sequence[Any], after: Waits, device: str) -> tuple[list[Any], Waits]:
        """Copy a function's nodes, of which the stateful ones wait for `after`. Returns its results and its effects."""
        callee = self._body.callee(function)
        values = dict(zip(callee.arguments, arguments, strict=True))
        done: dict[str, Waits] = {}
        effects = list(after)
        for step in self._steps(function):
            waits = () if self._only_reads else tuple(x for name in step.controls for x in done.get(name, ()))
            if step.node.op == "Identity" and callee.is_returned(step.node):
                effects, waits = [*effects, *waits], ()  # TensorFlow makes every result wait for the effects
            if step.key is None:
                waits += after
            outputs, done[step.node.name] = self.run(step, [values[x] for x in step.inputs], waits, device)
            values.update(zip(step.outputs, outputs, strict=True))
            if self._only_reads and step.key is None:
                effects += done[step.node.name]
        effects += [x for name in callee.definition.control_ret.values() for x in done[name]]
        return [values[result] for result in callee.results()], tuple(effects)


def unroll_loops(body: Body, max_steps: int, max_nodes: int) -> None:
    for group in list(_groups(body)):
        loops = [node for node in group if node.op in LOOPS or node.op in CALLS] or group[:1]
        if not body.is_worth_unrolling(node.name for node in group):
            continue
        try:
            max_nodes -= _unroll(body, group, max_steps, max_nodes)
        except Refusal as refusal:
            body.refused(loops[0], str(refusal))
        else:
            for loop in loops:
                body.applied(loop)


def _list_dtypes(body: Body, node: Proto) -> set[str]:
    """The dtypes of the lists that start at this node."""
    if node.op in LIST_MAKERS:
        return {attrs_of(node)["element_dtype"]}
    if node.op in CALLS and "variant" in map(body.dtype, body.outputs(node)) and can_inline(body, node):
        callee = body.callee(node.attr["f"].func.name)
        return {dtype for inner in callee.of_type(*LIST_MAKERS, *CALLS) for dtype in _list_dtypes(callee, inner)}
    return set()


def _groups(body: Body) -> Iterator[list[Any]]:
    """The groups that hold floating-point data and are not pinned to the CPU, each in topological order."""
    starts = {node.name: found for node in body.of_type(*LIST_MAKERS, *CALLS) if (found := _list_dtypes(body, node))}
    if not starts:
        return
    ordered, sharing = body.in_order(), {name: list[str]() for name in starts}
    for node in ordered:
        for reference in body.inputs(node):
            if (source := node_name(reference)) in sharing and body.dtype(reference) == "variant":
                sharing[source].append(node.name)
                sharing.setdefault(node.name, []).append(source)
    for start in filter(sharing.__contains__, starts):
        names = set(reachable([start], sharing.pop))
        group = [node for node in ordered if node.name in names]
        dtypes = {dtype for name in names for dtype in starts.get(name, ())}
        if len(group) == 1:  # a TensorArray that is filled with `unstack` leaves its first list unused
            continue
        if "string" not in dtypes and not dtypes.isdisjoint(FLOATS) and not any(map(body.is_pinned, group)):
            yield group


def _unroll(body: Body, group: list[Any], max_steps: int, max_nodes: int) -> int:
    """Replace the group and return how many nodes that adds, or raise `Refusal` with nothing changed."""
    nodes = NewNodes(f"{group[-1].name}/unrolled/", max_nodes)
    evaluator = Evaluator(body, nodes, max_steps)
    values: dict[str, Any] = {}
    finished: dict[str, str] = {}

    def lookup(reference: str) -> Any:
        if reference in values:
            return values[reference]
        inner = values.get(body.origin(reference))  # such as the count of turns, which the gradient's loop is given
        known = inner.known if isinstance(inner, Value) else body.operand(reference)
        return Value(reference, known)

    for node in group:
        step = step_of(body, node)
        waits: Waits = tuple(finished.get(name, name) for name in step.controls)
        outputs, done = evaluator.run(step, list(map(lookup, step.inputs)), waits)
        values.update(zip(step.outputs, outputs, strict=True))
        finished[node.name] = nodes.join(TurnSite(step.function, node.name, ""), done)
    if any(isinstance(values.get(reference), TensorList) for reference in body.definition.ret.values()):
        raise Refusal("its lists leave the function, as they do when the gradient is taken outside it")

    read = {x for node in body.nodes.values() if node.name not in finished for x in node.input}
    read.update(body.definition.ret.values())
    results = {x: value.reference for x, value in values.items() if x in read and isinstance(value, Value)}
    count = nodes.add_to(body, [*results.values(), *finished.values()])
    for draws in evaluator.draws.values():
        draws.replace(body)
    for node in group:
        done_name = finished[node.name]
        # Nothing reads the other outputs once the group is gone.
        body.remove(node, [results.get(x, f"^{done_name}") for x in body.outputs(node)], [done_name])
    return count

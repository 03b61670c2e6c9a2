"""Run a loop in part: counters and lists are worked out here, and every other op is copied for each turn."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from placement_audit.compat.types import Proto
from placement_audit.ir.op_facts import CALLS, LOOPS
from placement_audit.op_rewrites import constants
from placement_audit.op_rewrites.body import Body
from placement_audit.op_rewrites.op import Operand, Refusal, is_known
from placement_audit.op_rewrites.unrolling.draws import DRAWN_AHEAD, Draws, is_seeded
from placement_audit.op_rewrites.unrolling.lists import ListOps, TensorList
from placement_audit.op_rewrites.unrolling.nodes import NewNodes, Site, Value
from placement_audit.op_rewrites.unrolling.steps import Step, callees, in_order, is_stateful, nodes_under, step_of

Waits = tuple[str, ...]  # the names of nodes
LIST_MAKERS = frozenset({"EmptyTensorList", "TensorListReserve", "TensorListFromTensor"})


def can_inline(body: Body, node: Proto) -> bool:
    """Whether it is a plain call. Grappler swaps Keras 2's RNN functions, and XLA compiles its own."""
    if node.op not in CALLS:
        return False
    attrs = body.callee(node.attr["f"].func.name).definition.attr
    return "api_implements" not in attrs and not ("_XlaMustCompile" in attrs and attrs["_XlaMustCompile"].b)


class Evaluator:
    def __init__(self, body: Body, nodes: NewNodes, max_steps: int) -> None:
        self.draws: dict[Site, Draws] = {}
        self._body = body
        self._nodes = nodes
        self._max_steps = max_steps
        self._lists = ListOps(nodes, max_steps)
        self._steps = functools.cache(self._read)
        self._only_reads = False  # inside a loop that changes nothing, so that one read of a variable serves all turns

    def _read(self, function: str) -> list[Step]:
        callee = self._body.callee(function)
        return [step_of(callee, node) for node in in_order(callee)]

    def run(self, step: Step, inputs: Sequence[Any], waits: Waits, device: str = "") -> tuple[list[Any], Waits]:
        """The node's outputs, and the nodes that whatever waited for it must wait for."""
        node = step.node
        site = Site(step.function, node.name, node.device or device)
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
        if (
            node.op == "Tile" and step.attrs["T"] == "bool"
        ):  # Keras tiles a mask on every turn, and the GPU tiles floats
            (output,) = step.outputs.values()
            sources, result = (
                [self._nodes.cast(site, inputs[0], "float32"), inputs[1]],
                Operand("float32", output.shape),
            )
            tiled = self._nodes.make("Tile", site, sources, [result], T="float32", Tmultiples=step.attrs["Tmultiples"])
            return [self._nodes.cast(site, tiled[0], "bool")], waits
        return self._copy(step, inputs, waits, site)

    def _copy(self, step: Step, inputs: Sequence[Value], waits: Waits, site: Site) -> tuple[list[Any], Waits]:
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

    def _loop(self, step: Step, values: Sequence[Any], waits: Waits, site: Site) -> tuple[list[Any], Waits]:
        own = self._body.callee(step.attrs["body"]).of_type(*DRAWN_AHEAD)
        ahead = {id(node) for node in own if is_seeded(node)}
        stateful = [x for x in nodes_under(self._body, callees(step.node)) if is_stateful(x) and id(x) not in ahead]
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
        definition = callee.definition
        effects += [x for name in definition.control_ret.values() for x in done[name]]
        return [values[definition.ret[output.name]] for output in definition.signature.output_arg], tuple(effects)

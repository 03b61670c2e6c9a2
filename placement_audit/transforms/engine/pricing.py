"""Price a function's ops and tensors for the planner, and say what may go where."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from placement_audit.compat.graphs import attrs_of
from placement_audit.graph.cost import seconds_of, work_of
from placement_audit.graph.devices import parse_device
from placement_audit.graph.node import Endpoint, Frame, Node, shape_of
from placement_audit.graph.op_facts import (
    CALLS,
    CONDITIONALS,
    LOOPS,
    NO_LAUNCH,
    SHAPE_QUERIES,
    SHAPE_READERS,
    is_input_pipeline,
)
from placement_audit.graph.sizes import TensorSizes
from placement_audit.graph.trace import Function, Origin, Trace, device_name
from placement_audit.tracing.function_defs import FunctionReader
from placement_audit.transforms.engine.body import Body, Call, CallTree, Moves, VariableUse
from placement_audit.transforms.engine.need import cpu_refuses, has_cpu_kernel, host_ports
from placement_audit.transforms.fusions import launches_saved
from placement_audit.transforms.planner import (
    CPU,
    GPU,
    Link,
    Options,
    Plan,
    Price,
    PricedGraph,
    plan,
    rates_of,
    total,
    wins,
)

_SMALLEST_EXTENT = 32
_COPIES = frozenset({"Identity", "StopGradient", "PreventGradient"})  # Grappler removes them
_READS = frozenset({"ReadVariableOp", "ResourceGather", "ResourceGatherNd"})
_WRITES = frozenset({"AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"})


class Extent(NamedTuple):
    """What stands for the unknown dimensions. The defaults are large, since a small guess would favour the CPU."""

    batch: int = 128
    length: int = 128

    @classmethod
    def of(cls, batch: int | None, length: int | None) -> Extent:
        """A function is planned once, and a later call may be larger than a small first one."""
        return cls(max(batch or cls().batch, _SMALLEST_EXTENT), max(length or cls().length, _SMALLEST_EXTENT))


Uses = Mapping[int, VariableUse | None]  # by position; None for a resource that no copy can stand in for
Replacement = Callable[[Body, str], Body | None]  # the function that would replace the node with this name
_NO_VALUE = VariableUse("", None, 0, False)


class Summary(NamedTuple):
    """One run of a function, or of a node that calls some."""

    plain: Price
    on_cpu: Price | None  # None if something in it cannot run there
    unrolled: Price  # with everything that can on the GPU, and no list
    uses: Uses


class Pricing:
    """Prices for one call of the entry function. Ops of the types in `kept` are not moved."""

    def __init__(self, tree: CallTree, extent: Extent, replacement: Replacement, kept: frozenset[str]) -> None:
        self.tree = tree
        self.target = tree.replacer.target
        self.extent = extent
        self.replacement = replacement
        self.kept = kept
        self.reader = FunctionReader(tree.library)
        self.kernel = functools.cache(lambda kind: self.target.kernels.find(kind.op, "GPU", kind.attrs))
        self.has_cpu_kernel = functools.cache(lambda kind: has_cpu_kernel(kind.op, kind.attrs))
        self.launches = functools.cache(self._launches)
        self._summaries: dict[tuple[str, int], Summary] = {}

    def summary(self, function: str, turns: int) -> Summary:
        if (function, turns) not in self._summaries:
            self._summaries[function, turns] = Summary(Price(), None, Price(), {})  # for one that calls itself
            self._summaries[function, turns] = PricedFunction(self, self.tree.traced(function), turns).summary()
        return self._summaries[function, turns]

    def runs_steps(self, functions: Sequence[str]) -> bool:
        """Whether a loop of these takes batches or writes weights. Each turn of such a loop is planned as a step."""
        if any("TensorListPushBack" in self.tree.traced(function).by_op for function in functions):
            return False  # it keeps its turns for a gradient, so it is part of a model, and writes only statistics
        return any(
            any("int" not in attrs_of(node)["dtype"] for node in body.of_type(*_WRITES))
            or any("Iterator" in op or op.startswith("ResourceApply") for op in body.by_op)
            for body in self.tree.reachable(functions)
        )

    def _launches(self, template: Body) -> int:
        self.tree.library.update(template.library.owned())
        return PricedFunction(self, template, turns=1).launches()


class PricedFunction:
    """`turns` is given for a loop's body, and for what that calls. Nothing there is replaced: the loop goes as one."""

    def __init__(self, pricing: Pricing, body: Body, turns: int = 0) -> None:
        self._pricing, self._body, self._turns = pricing, body, turns
        self._costs = pricing.target.costs
        function = pricing.reader.read(body.definition, body.shapes, lambda _: Origin())
        self.nodes, self._results, self._same_reads = _live(function, merge_reads=not turns)
        trace = Trace("", "call", "", {}, (), batch_size=pricing.extent.batch, sequence_length=pricing.extent.length)
        self._sizes = TensorSizes(self.nodes.values(), trace)
        self.folded = {node for name, node in self.nodes.items() if name in body.folded}
        self.called = {node: self._called(node) for node in self.nodes.values() if _runs_functions(node)}
        self._options = {node: self._options_of(node) for node in self.nodes.values() if self._is_op(node)}

    def graph(self) -> PricedGraph:
        return PricedGraph({node.name: options for node, options in self._options.items()}, list(self._links()))

    def plan(self) -> Plan:
        return plan(self.graph(), rates_of(self._costs), launches_saved(self._body.definition))

    def moves(self, chosen: Plan) -> Moves:
        """The plan's moves, with the nodes that must go along."""
        on_cpu = {
            n for n, options in self._options.items() if options.device(chosen.choices.get(n.name, "leave")) == CPU
        }
        moved = {node for node in on_cpu if node.name in chosen.choices}
        for node in self.nodes.values():
            if follows_its_input(node) and node not in self.folded and _dtype(node.inputs[0]) != "resource":
                moved.update([node] * (node.inputs[0][0] in moved))
        ordered = [node for node in self.nodes.values() if node in moved]
        constants = (producer.name for node in ordered for producer, _ in node.inputs if producer in self.folded)
        crossing = {source(endpoint)[0].name for node in on_cpu for endpoint in node.inputs}
        return Moves(
            tuple(node.name for node in ordered),
            tuple(dict.fromkeys(constants)),
            {node.name: self._copied_variables(node) or {} for node in ordered if node.op in LOOPS},
            frozenset(node.name for node in on_cpu),
            {name: first for name, first in self._same_reads.items() if first in crossing},
        )

    def is_worth_unrolling(self, names: Iterable[str]) -> bool:
        """Whether the nodes that share some lists would be faster unrolled on the GPU than whole on the CPU."""
        nodes = [self.nodes[name] for name in names if name in self.nodes]
        callers = [node for node in nodes if node in self.called]
        summaries = [
            self.called[node] if node.op in LOOPS else self._summary_of(node, 1, self._pricing.extent.length)
            for node in callers
        ]
        on_cpu = [
            self._options[n].on_cpu if n.op in LOOPS else s.on_cpu for n, s in zip(callers, summaries, strict=True)
        ]
        ends = [node for node in nodes if node.op in ("TensorListFromTensor", "TensorListStack")]
        copies = [self._copy(work_of(node, self._sizes)[1]) for node in ends]
        unrolled = total(summary.unrolled for summary in summaries)
        return None in on_cpu or wins(unrolled, total([*filter(None, on_cpu), *copies]), rates_of(self._costs))

    def summary(self) -> Summary:
        on_cpu = [self._price_on_cpu(node) for node in self._options]
        unrolled = [self._price_unrolled(node) for node in self._options]
        can_move = None not in on_cpu and "_XlaMustCompile" not in self._body.definition.attr
        whole = total(price for price in on_cpu if price) if can_move else None
        return Summary(self.graph().price({}), whole, total(unrolled), self._uses())

    def launches(self) -> int:
        return sum(node.op not in NO_LAUNCH and not self._is_on_host(node) for node in self._options)

    def _turns_of(self, loop: Node) -> int:
        given = [source(endpoint)[0] for endpoint in loop.inputs]
        if len(given) > 1 and given[1].op == "Const" and (limit := given[1].kind.attrs.get("value", -1)) > 0:
            return int(limit)  # `maximum_iterations`
        for node in given:
            if node.op in LOOPS:  # a gradient's loop goes back through this one
                return self._turns_of(node)
            if node.op == "TensorListFromTensor" and (shape := shape_of(node.inputs[0])) and shape[0]:
                return shape[0]
        return self._pricing.extent.length

    def _is_op(self, node: Node) -> bool:
        return not (node in self.folded or node.op in ("_Arg", "NoOp") or follows_its_input(node))

    # Ops

    def _options_of(self, node: Node) -> Options:
        body = self._body
        is_pinned = body.is_pinned(body.nodes[node.name])
        if node in self.called:
            return self._options_of_caller(node, is_pinned)
        is_tied = any(tensor.dtype == "resource" for tensor in (*node.input_types, *node.outputs))
        is_pinned |= is_tied and any(map(body.is_cpu_resource, body.inputs(body.nodes[node.name])))
        on_gpu, on_cpu = self._prices(node)
        if is_pinned or self._is_on_host(node):
            return Options(None, on_cpu, None if is_pinned or self._turns else self._replaced(node, on_gpu))
        has_effect = node.kind.stateful and "Random" not in node.op and node.op != "TruncatedNormal"
        stays = is_tied or has_effect or is_input_pipeline(node.op) or "Optional" in node.op
        return Options(on_gpu, None if stays or not self._may_run_on_cpu(node) else on_cpu)

    def _prices(self, node: Node) -> tuple[Price, Price]:
        on_gpu, on_cpu = seconds_of(node, self._sizes, self._costs)
        launches = int(node.op not in NO_LAUNCH)
        return Price(launches, 0, max(0, on_gpu - launches * self._costs.gpu_launch)), Price(0, 0, on_cpu)

    def _is_on_host(self, node: Node) -> bool:
        kernel = self._pricing.kernel(node.kind)
        if kernel is None or node.op in SHAPE_QUERIES:  # their answer is in host memory, but their input is not
            return kernel is None
        return bool(node.outputs) and all(host_ports(node.kind, kernel)[1])

    def _may_run_on_cpu(self, node: Node) -> bool:
        if is_held_on_gpu(node.requested, self._body.call) or node.op in self._pricing.kept:
            return False
        return node in self.called or (self._pricing.has_cpu_kernel(node.kind) and not cpu_refuses(node))

    def _replaced(self, node: Node, on_gpu: Price) -> Price | None:
        """The op's own work, and one more pass over its tensors for each further launch."""
        if (replacement := self._pricing.replacement(self._body, node.name)) is None:
            return None
        launches = self._pricing.launches(replacement)
        passes = max(0, launches - 1) * work_of(node, self._sizes)[1] / self._costs.gpu_bandwidth
        return Price(launches, 0, on_gpu.seconds + passes)

    def _price_on_cpu(self, node: Node) -> Price | None:
        if not self._may_run_on_cpu(node):
            return None
        return self.called[node].on_cpu if node in self.called else self._prices(node)[1]

    def _price_unrolled(self, node: Node) -> Price:
        if node in self.called:
            return self.called[node].unrolled
        if "TensorList" in node.op or all(output.dtype == "int32" for output in node.outputs):
            return Price(launches=node.op == "TensorListGetItem")
        on_gpu, on_cpu = self._prices(node)
        return total([on_cpu, Price(crossings=2)]) if self._is_on_host(node) else on_gpu

    # Calls, conditionals and loops

    def _called(self, node: Node) -> Summary:
        if node.op in LOOPS and not self._pricing.runs_steps(node.kind.callees):
            return self._summary_of(node, self._turns_of(node), self._turns_of(node))
        # Outside a loop, each function gets a plan of its own.
        return self._summary_of(node, 1, self._turns) if self._turns else Summary(Price(), None, Price(), {})

    def _summary_of(self, node: Node, turns: int, length: int) -> Summary:
        parts = [self._pricing.summary(callee, length) for callee in node.kind.callees]
        share = turns / len(parts) if node.op in CONDITIONALS else turns
        can_move = all(part.on_cpu for part in parts) and not node.kind.attrs.get("_XlaMustCompile")
        uses: dict[int, VariableUse | None] = {}
        for part in parts:
            for position, use in part.uses.items():
                position += node.op in CONDITIONALS
                uses[position] = _joined(uses.get(position, use), use)
        return Summary(
            total(part.plain for part in parts).times(share),
            total(part.on_cpu for part in parts if part.on_cpu).times(share) if can_move else None,
            total(part.unrolled for part in parts).times(share),
            uses,
        )

    def _options_of_caller(self, node: Node, is_pinned: bool) -> Options:
        summary = self.called[node]
        if is_pinned:
            return Options(None, summary.on_cpu or Price())
        copied = self._copied_variables(node) if node.op in LOOPS and self._may_run_on_cpu(node) else None
        if copied is None or summary.on_cpu is None:
            return Options(summary.plain, None)
        copies = [self._copy(use.size).times(1 + use.is_written) for use in copied.values()]
        return Options(summary.plain, total([summary.on_cpu, *copies]))

    def _copied_variables(self, loop: Node) -> dict[int, VariableUse] | None:
        """The variables of which the loop needs a copy on the CPU. None if a copy cannot stand in for one."""
        references, uses = self._body.inputs(self._body.nodes[loop.name]), self.called[loop].uses
        # A handle that is merely passed in would still tie the loop to the GPU.
        held = [i for i, x in enumerate(loop.inputs) if _dtype(x) == "resource"]
        handles = {i: source(loop.inputs[i]) for i in held if not self._body.is_cpu_resource(references[i])}
        copied = {}
        for position, handle in handles.items():
            use = uses.get(position, _NO_VALUE)
            if use and not use.dtype:  # a gradient's loop asks only for the shape
                use = self._reads.get(handle)
            if use is None:
                return None
            copied[position] = use
        return copied if len(set(handles.values())) == len(handles) else None

    @functools.cached_property
    def _reads(self) -> Mapping[Endpoint, VariableUse]:
        """What is known of each variable from the function's own reads, and from its loops."""
        uses = [(node.inputs[0], self._use(node, 0)) for node in self.nodes.values() if node.op in _READS]
        uses += [(node.inputs[i], use) for node, summary in self.called.items() for i, use in summary.uses.items()]
        return {source(handle): use._replace(is_written=False) for handle, use in uses if use and use.dtype}

    def _uses(self) -> Uses:
        """What the function does with the resources that it is given."""
        uses: dict[int, VariableUse | None] = {}
        for node in self._options:
            for position, endpoint in enumerate(node.inputs):
                index = self._body.arguments.get(source(endpoint)[0].name) if _dtype(endpoint) == "resource" else None
                if index is not None and (node not in self.called or position in self.called[node].uses):
                    use = self._use(node, position)
                    uses[index] = _joined(uses.get(index, use), use)
        return uses

    def _use(self, node: Node, position: int) -> VariableUse | None:
        if node in self.called:
            return self.called[node].uses[position]
        if node.op not in _READS | _WRITES:
            return _NO_VALUE if node.op == "VariableShape" else None
        value = node.inputs[1] if node.op in _WRITES else (node, 0)
        shape = None if "Gather" in node.op else shape_of(value)
        return VariableUse(node.kind.attrs["dtype"], shape, self._sizes[value].bytes, node.op in _WRITES)

    # Tensors

    def _links(self) -> Iterator[Link]:
        readers: dict[Endpoint, list[str]] = defaultdict(list)
        for node in self._options:
            for position, endpoint in enumerate(node.inputs):
                readers[source(endpoint)] += self._end(node, position, is_output=False)
        for endpoint in self._results:
            if self._turns or shape_of(endpoint) != ():  # a loss or a metric is wanted on the host anyway
                readers[source(endpoint)] += self._beyond(endpoint)
        for (node, port), ends in readers.items():
            if node not in self.folded and node.outputs[port].dtype != "resource":
                ends = [*dict.fromkeys([*self._end(node, port, is_output=True), *ends])]
                if len(ends) > 1:
                    yield Link(tuple(ends), self._crossing(node, port))

    def _end(self, node: Node, port: int, *, is_output: bool) -> list[str]:
        """Where an op's input or output lies: with the op, or on one device whatever is chosen for it."""
        endpoint = (node, port) if is_output else node.inputs[port]
        if node.op == "_Arg":
            return [CPU] if self._body.arguments[node.name] in self._body.call.cpu_tensors else self._beyond(endpoint)
        if node.op in SHAPE_READERS and is_output:
            return [CPU]
        if node in self.called:
            is_own = node.op in LOOPS or self._options[node].on_gpu is None
            return [node.name] if is_own and _dtype(endpoint) != "int32" else self._beyond(endpoint)
        kernel = self._pricing.kernel(node.kind)
        if kernel and self._options[node].on_gpu and host_ports(node.kind, kernel)[is_output][port]:
            return [CPU]
        is_index = _dtype(endpoint) == "int32" and not is_output and self._options[node].replaced is not None
        return [CPU] if is_index else [node.name]

    def _beyond(self, endpoint: Endpoint) -> list[str]:
        """Where another function has the tensor. Only the CPU reads a list, so one that is handed on is there."""
        dtype = _dtype(endpoint)
        return [CPU] if dtype in ("int32", "string") or (dtype == "variant" and not self._turns) else [GPU]

    def _crossing(self, node: Node, port: int) -> Price:
        if node.outputs[port].dtype == "variant" and not (is_input_pipeline(node.op) or "Optional" in node.op):
            return Price(crossings=self._turns or self._pricing.extent.length)  # a list, element by element
        return self._copy(self._sizes[node, port].bytes)

    def _copy(self, size: int) -> Price:
        return Price(0, 1, self._costs.copy_seconds(size) - self._costs.crossing_latency)


def is_held_on_gpu(requested: str, call: Call) -> bool:
    """Whether the user's scope asks for the GPU. A device's full name is what Keras takes from a variable."""
    device = parse_device(requested).type
    return call.on_gpu if device is None else device == "GPU" and requested != device_name("GPU")


def follows_its_input(node: Node) -> bool:
    """Whether the op costs nothing wherever its input is, and so need not be placed on its own."""
    return node.op in _COPIES or (node.op in SHAPE_READERS and len(node.inputs) == 1)


def source(endpoint: Endpoint) -> Endpoint:
    """The tensor that this one is a copy of. A loop hands back the handles that it was given."""
    while (node := endpoint[0]).op in _COPIES or (node.op in LOOPS and _dtype(endpoint) == "resource"):
        endpoint = node.inputs[endpoint[1]]
    return endpoint


def _dtype(endpoint: Endpoint) -> str:
    return endpoint[0].outputs[endpoint[1]].dtype


def _runs_functions(node: Node) -> bool:
    return node.op in CALLS or node.op in CONDITIONALS or node.op in LOOPS or node.kind.callees == (node.op,)


def _joined(one: VariableUse | None, other: VariableUse | None) -> VariableUse | None:
    return (
        one
        and other
        and VariableUse(
            one.dtype or other.dtype,
            one.shape or other.shape,
            max(one.size, other.size),
            one.is_written or other.is_written,
        )
    )


class _Live(NamedTuple):
    nodes: dict[str, Node]  # the arguments and what the results and effects need, producers first
    results: list[Endpoint]
    same_reads: dict[str, str]  # for a read that is left out, the one that stands for it


def _live(function: Function, merge_reads: bool) -> _Live:
    """Reads of one variable that wait for the same ops give one value, which need cross to the CPU only once."""
    made: dict[int, Node] = {}
    reads: dict[Hashable, Node] = {}
    pending = [*function.control_returns, *(index for _, index, _ in function.returns), *range(function.arity)]
    while pending:
        index = pending.pop()
        name, kind, inputs, controls, outputs, device, colocate, origin = function.nodes[index]
        if index in made:
            continue
        if missing := [each for each in (*(producer for producer, _ in inputs), *controls) if each not in made]:
            pending += (index, *missing)
            continue
        endpoints = [(made[producer], port) for producer, port in inputs]
        made[index] = Node(name, kind, endpoints, (), outputs, device, colocate, origin, Frame(), index)
        if merge_reads and kind.op == "ReadVariableOp":
            made[index] = reads.setdefault((inputs, frozenset(controls)), made[index])
    return _Live(
        {node.name: node for node in made.values()},
        [(made[index], port) for _, index, port in function.returns],
        {function.nodes[index].name: node.name for index, node in made.items() if node.position != index},
    )

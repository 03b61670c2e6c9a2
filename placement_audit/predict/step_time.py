"""Estimate where a step's time goes, by adding up the prices of its ops and of the tensors that cross."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from placement_audit.graph.cost import EAGER_OP_SECONDS, STEP_SECONDS, StepWork, Work, cpu_work_of, work_of
from placement_audit.graph.node import Endpoint, Node
from placement_audit.graph.op_facts import NO_LAUNCH, PLUMBING, runs_python
from placement_audit.graph.sizes import ASSUMED_LENGTH, MAX_BOOKKEEPING_ELEMENTS, TensorSizes, list_sizes
from placement_audit.predict.step_graph import Liveness, StepGraph


class Crossing(NamedTuple):
    bytes: int
    tensors: int = 1  # a list is copied whole, element by element
    is_scalar: bool = False


def _find_crossings(graph: StepGraph, sizes: TensorSizes) -> Iterator[tuple[Node, Crossing]]:
    """What is copied to or from an op that works in host memory, each time that it runs.

    TensorFlow copies a tensor once however many ops read it, so it counts for the first of them.
    """
    charged: dict[Endpoint, Node] = {}
    for node in graph.nodes:
        on_host = node.on_host
        for endpoint in node.inputs:
            if endpoint[0].on_host != on_host and (endpoint not in charged or charged[endpoint].op in PLUMBING):
                charged[endpoint] = node if on_host else endpoint[0]
    has_variants = any(producer.outputs[port].dtype == "variant" for producer, port in charged)
    lists = list_sizes(graph.nodes, sizes) if has_variants else {}
    for (producer, port), node in charged.items():
        tensor, size = producer.outputs[port], sizes[producer, port]
        if (whole := lists.get((producer, port))) and whole.bytes:
            yield node, Crossing(whole.bytes, whole.tensors)
        # GPU kernels keep shapes and axes in host memory, so those go nowhere.
        elif size.bytes and not (tensor.dtype == "int32" and size.elements <= MAX_BOOKKEEPING_ELEMENTS):
            yield node, Crossing(size.bytes, is_scalar=tensor.shape == ())


class PricedOp(NamedTuple):
    """An op's work in one step, with all its runs, on either device."""

    node: Node
    gpu: Work
    cpu: Work


class StepCost:
    """Computed over the optimized graph. Its methods take the nodes of either graph.

    Attributes:
        total: The step's seconds, with Python's part.
        total_on_cpu: The same with the GPU hidden: nothing crosses, and a fused RNN is a loop.
        work, work_on_cpu: What those two are the price of.
    """

    def __init__(self, optimized: StepGraph, liveness: Liveness) -> None:
        self.costs = costs = optimized.target.costs
        self.sizes = TensorSizes(optimized.nodes, optimized.trace)
        self.seconds: dict[Node, float] = defaultdict(float)  # in one step, by placed node
        self.crossings: dict[Node, list[Crossing]] = defaultdict(list)  # in one run, by placed node
        self._liveness = liveness
        launched = [node for node in optimized.nodes if node.op not in NO_LAUNCH]
        self.ops = [self._priced(node, runs) for node in launched if (runs := self.runs(node))]
        self.work = self._add_up(optimized)
        self.work_on_cpu = StepWork(cpu=_sum([op.cpu for op in self.ops]))
        self._of_all_ops = costs.step_seconds(self.work)
        eager_ops = sum(self.runs(op.node) for op in self.ops) if optimized.trace.eager else 0
        self.in_python = STEP_SECONDS + eager_ops * EAGER_OP_SECONDS
        self.total = self.in_python + self._of_all_ops
        self.total_on_cpu = self.in_python + costs.step_seconds(self.work_on_cpu)

    def runs(self, node: Node) -> int:
        """How often it runs in one step. A loop of unknown length is taken to go over the sequence."""
        frame = node.frame
        if frame.is_rnn_fallback_branch:
            return 0
        batches = ASSUMED_LENGTH if frame.in_dataset_loop else 1
        return batches * (self.sizes.sequence_length if frame.repeats is None else frame.repeats)

    def share(self, nodes: Iterable[Node]) -> float | None:
        """The part of all ops' time that these and their copies take. None for Python code, whose time is unknown."""
        workers = self._workers(nodes)
        if not self._of_all_ops or any(runs_python(node.op) for node in workers):
            return None
        return min(1.0, sum(self.seconds.get(node, 0.0) for node in workers) / self._of_all_ops)

    def crossings_of(self, nodes: Iterable[Node]) -> list[Crossing]:
        """What crosses when each of these ops runs once."""
        return [crossing for node in self._workers(nodes) for crossing in self.crossings.get(node, ())]

    def copied_bytes(self, nodes: Iterable[Node]) -> int:
        """What crosses for these ops in one step. A loop of unknown length counts once."""
        crossing = ((node, each) for node in self._workers(nodes) for each in self.crossings.get(node, ()))
        return sum(each.bytes * (node.frame.repeats or 1) for node, each in crossing)

    def _workers(self, nodes: Iterable[Node]) -> list[Node]:
        workers = (self._liveness.worker(node.placed) for node in nodes)
        return list(dict.fromkeys(worker.placed for worker in workers if worker))

    def _priced(self, node: Node, runs: int) -> PricedOp:
        gpu = work_of(node, self.sizes)
        cpu = cpu_work_of(node, self.sizes, gpu)
        if runs == 1 and not node.frame.compiled:
            return PricedOp(node, gpu, cpu)
        launched = 0 if node.frame.compiled else runs  # XLA fuses its ops
        return PricedOp(
            node, *(Work(runs * each.operations, runs * each.bytes, launched * each.launches) for each in (gpu, cpu))
        )

    def _add_up(self, graph: StepGraph) -> StepWork:
        """Charge each node for its work and its crossings."""
        on_gpu, on_cpu = [], []
        for node, gpu, cpu in self.ops:
            if node.on_host or node.device == "CPU":
                on_cpu.append(cpu)
                self.seconds[node.placed] += self.costs.cpu_seconds(cpu)
            else:
                on_gpu.append(gpu)
                self.seconds[node.placed] += self.costs.gpu_seconds(gpu)
        waits = tensors = copied = 0
        for node, crossing in _find_crossings(graph, self.sizes):
            runs = self.runs(node)
            self.crossings[node.placed].append(crossing)
            self.seconds[node.placed] += runs * self.costs.copy_seconds(crossing.bytes, crossing.tensors)
            waits, tensors, copied = waits + runs, tensors + runs * crossing.tensors, copied + runs * crossing.bytes
        return StepWork(_sum([*on_gpu, Work(launches=tensors - waits)]), _sum(on_cpu), waits, copied)


def _sum(works: list[Work]) -> Work:
    return Work(*map(sum, zip(*works, strict=True)))

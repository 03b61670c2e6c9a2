"""Report steps that place, but spend their time launching small ops."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from placement_audit.codes import Cause
from placement_audit.graph.node import Node
from placement_audit.graph.op_facts import MATRIX_PRODUCTS, is_fused_rnn
from placement_audit.predict.rules.context import RuleContext, listed
from placement_audit.predict.step_time import StepCost
from placement_audit.report.advice import HIDE_GPU
from placement_audit.report.model import Finding
from placement_audit.support.iterables import grouped, unique
from placement_audit.support.phrases import count, duration, place, size


class _SlowLayer(NamedTuple):
    name: str
    cause: Cause
    fused_op: str
    nodes: list[Node]
    source: str | None


def check_slow_recurrent(context: RuleContext) -> Iterator[Finding]:
    for alike in grouped(_slow_layers(context), lambda layer: layer.cause):
        yield _finding(context, alike)


def unchecked(context: RuleContext) -> Iterator[str]:
    """Keras 3 guards its fused kernel with an Assert on the mask."""
    guarded = [
        f'"{layer}"'
        for layer, nodes in _nodes_by_recurrent_layer(context).items()
        if any(is_fused_rnn(node.op) for node in nodes) and any(node.op == "Assert" for node in nodes)
    ]
    if guarded and context.trace.keras == 3:
        yield (
            f"No mask's values were read. On the GPU, {listed(guarded, 3)} will raise unless every sequence is padded "
            "on the right and none is empty. enable_rewrites() lifts that where no initial state is given, and "
            "use_cudnn=False takes any mask, as a loop."
        )


def _nodes_by_recurrent_layer(context: RuleContext) -> dict[str, list[Node]]:
    trace = context.trace
    owners: dict[str | None, str] = {layer: layer for layer in trace.recurrent}
    # The cell of a subclass has a label of its own, which comes next.
    for layer, following in itertools.pairwise(trace.layers):
        if layer.name in trace.recurrent and following.kind.endswith("Cell"):
            owners[following.name] = layer.name
    found: dict[str, list[Node]] = defaultdict(list)
    for node in context.placed.nodes if owners else ():
        if node.origin.layer in owners and node.origin.phase != "optimizer":
            found[owners[node.origin.layer]].append(node)
    return found


def _slow_layers(context: RuleContext) -> Iterator[_SlowLayer]:
    for layer, nodes in _nodes_by_recurrent_layer(context).items():
        product = next((node for node in nodes if node.op in MATRIX_PRODUCTS and node.device == "GPU"), None)
        fused_op = product and _fused_op(context, product.outputs[0].dtype)
        has_fused_kernel, obstacles, _ = context.trace.recurrent[layer]
        if not (product and fused_op and has_fused_kernel):
            continue
        if obstacles or not any(is_fused_rnn(node.op) for node in nodes):
            running = [node for node in nodes if not node.frame.is_rnn_fallback_branch]
            yield _SlowLayer(layer, Cause("arguments", obstacles), fused_op, running, product.origin.source)
            continue
        # Without a mask the branch is there too, and is never taken.
        branch = [node for node in nodes if node.frame.is_rnn_fallback_branch]
        if any(node.kind.attrs.get("element_dtype") == "bool" for node in branch):
            yield _SlowLayer(layer, Cause("mask"), fused_op, branch, product.origin.source)


def _fused_op(context: RuleContext, dtype: str) -> str | None:
    """Keras 3 knows only the newer op."""
    ops = ("CudnnRNNV3",) if context.trace.keras == 3 else ("CudnnRNNV3", "CudnnRNN")
    return next((op for op in ops if context.target.kernels.find(op, "GPU", {"T": dtype})), None)


def _finding(context: RuleContext, layers: list[_SlowLayer]) -> Finding:
    cause, fused_op, names = layers[0].cause, layers[0].fused_op, tuple(layer.name for layer in layers)
    which = f'"{names[0]}"' if len(names) == 1 else count(len(names), "layer")
    working = [node for layer in layers for node in layer.nodes if context.roles[node] != "plumbing"]
    if cause.kind == "mask":
        message = f"A mask prevents {which} from using the fused kernel, unless sequences are padded on the right"
        notes = [
            "Keras 2 tests each batch's mask as it runs, and the placement log looks the same either way; "
            "no data was read",
            f"for a batch with left padding, a gap or an empty sequence, {_work(working)}",
            *(f"then {note}" for note in _crossings(context, working)),
        ]
    else:
        blamed = listed(cause.details, 6) or "Something other than the usual arguments"
        message = f"{blamed} {'prevent' if len(cause.details) > 1 else 'prevents'} {which} from using the fused kernel"
        notes = [f"in place of one {fused_op} for the sequence, {_work(working)}", *_crossings(context, working)]
    sources = unique(layer.source for layer in layers)
    if len(sources) > 1:
        notes.append(f"also at {listed(map(place, sources[1:]))}")
    source = sources[0] if sources else context.source_of((), names)
    missed = () if cause.kind == "mask" else (fused_op,)
    return Finding("slow-recurrent", message, missed, layers=names, source=source, notes=tuple(notes), cause=cause)


def _work(working: list[Node]) -> str:
    looped = [node for node in working if node.frame.in_loop]
    if not looped:
        return f"its time steps are unrolled into {count(len(working), 'op')}"
    turns = {node.frame.repeats for node in looped}
    often = f"each of {count(max(filter(None, turns)), 'time step')}" if None not in turns else "every time step"
    if looped[0].frame.compiled:
        return f"XLA compiles a loop that takes a turn for {often}"
    return f"a loop runs {count(len(looped), 'op')} at {often}"


def _crossings(context: RuleContext, working: list[Node]) -> Iterator[str]:
    looped = [node for node in working if node.frame.in_loop]
    crossings = [crossing for crossing in context.cost.crossings_of(looped) if not crossing.is_scalar]
    if crossings:
        total = size(sum(crossing.bytes for crossing in crossings))
        yield f"each time step makes {count(len(crossings), 'crossing')} between CPU and GPU, about {total} in all"


# The estimates are rough, so the CPU must win clearly.
MIN_SLOWDOWN = 1.5
MIN_SECONDS_LOST = 0.0005
_MAX_BATCH_SIZE = 65_536  # worth naming


def check_small_workload(context: RuleContext) -> Iterator[Finding]:
    """The CPU alone must clearly beat the best that the step can do with the GPU."""
    cost, batch_size = context.cost, context.trace.batch_size
    on_gpu, on_cpu = min(context.seconds_with_rewrites or cost.total, cost.total), cost.total_on_cpu
    if on_gpu < MIN_SLOWDOWN * on_cpu or on_gpu - on_cpu < MIN_SECONDS_LOST or not _can_be_estimated(context):
        return
    at = f"At a batch of {batch_size:,}, the" if batch_size else "The"
    rewritten = f", and {duration(on_gpu)} with enable_rewrites()" if on_gpu < cost.total else ""
    estimate = (
        f"an estimate: it takes {duration(on_cpu)} on the CPU alone; with the GPU, where each op takes "
        f"{duration(cost.costs.gpu_launch)} just to start, {duration(cost.total)}{rewritten}"
    )
    needed = _batch_size_to_break_even(cost, on_gpu - on_cpu, batch_size)
    larger = f"the GPU would catch up at a batch of about {needed:,}; " if needed else ""
    notes = estimate, f"{larger}`placement-audit compare` times both for real"
    message = f"{at} step may well run faster on the CPU"
    yield Finding("small-workload", message, notes=notes, cause=Cause("launch-bound"), suggestions=(HIDE_GPU,))


def _can_be_estimated(context: RuleContext) -> bool:
    trace, nodes = context.trace, context.optimized.nodes
    if trace.eager or context.placed.default_device != "GPU" or context.placed.is_compiled_whole:
        return False
    if any(body.is_dataset_loop for body in context.optimized.bodies):
        return False
    if not any(argument.kind == "variable" for argument in trace.arguments) or context.roles.nodes_with("unknown"):
        return False
    shapes = [argument.shape for argument in trace.arguments if argument.kind == "data"]
    shapes += [tensor.shape for node in nodes if node.op == "IteratorGetNext" for tensor in node.outputs]
    knows_sizes = all(shape is not None and None not in shape[bool(trace.batch_size) :] for shape in shapes)
    return knows_sizes and all(node.frame.repeats is not None or node.frame.is_rnn_fallback_branch for node in nodes)


def _batch_size_to_break_even(cost: StepCost, seconds_lost: float, batch_size: int | None) -> int | None:
    """The next power of two. Only the work on the batch grows with it, and the launches stay."""
    costs = cost.costs
    gain = sum(
        costs.cpu_seconds(cpu._replace(launches=0)) - costs.gpu_seconds(gpu._replace(launches=0))
        for node, gpu, cpu in cost.ops
        if node.origin.phase != "optimizer" and not node.on_host
    )
    if not batch_size or gain <= 0:
        return None
    needed: int = 2 ** math.ceil(math.log2(batch_size * (1 + seconds_lost / gain)))
    return needed if needed <= _MAX_BATCH_SIZE else None

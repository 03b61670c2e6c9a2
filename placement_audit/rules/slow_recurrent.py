"""Report an LSTM or GRU that misses its fused kernel, and runs as many small ops for each time step."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from placement_audit.analysis.recurrent import nodes_by_recurrent_layer
from placement_audit.codes import Cause, Code
from placement_audit.ir.graph import Node
from placement_audit.ir.op_facts import MATRIX_PRODUCTS, is_fused_rnn
from placement_audit.report.model import Finding, Suggestion
from placement_audit.report.phrases import count, place, size
from placement_audit.rules.context import RuleContext
from placement_audit.rules.wording import grouped, listed, unique

CODE: Code = "slow-recurrent"

_BARE_CELLS = {"RNN(LSTMCell)": "LSTM", "RNN(GRUCell)": "GRU"}


class _SlowLayer(NamedTuple):
    name: str
    cause: Cause
    fused_op: str
    nodes: list[Node]
    source: str | None


def check(context: RuleContext) -> Iterator[Finding]:
    for alike in grouped(_slow_layers(context), lambda layer: layer.cause):
        yield (_for_mask if alike[0].cause.kind == "mask" else _for_arguments)(context, alike)


def unchecked(context: RuleContext) -> Iterator[str]:
    """Keras 3 guards its fused kernel with an Assert on the mask."""
    guarded = [
        f'"{layer}"'
        for layer, nodes in nodes_by_recurrent_layer(context.placed).items()
        if any(is_fused_rnn(node.op) for node in nodes) and any(node.op == "Assert" for node in nodes)
    ]
    if guarded and context.trace.keras == 3:
        yield (
            f"No mask's values were read. On the GPU, {listed(guarded, 3)} will raise unless every sequence is padded "
            "on the right and none is empty. enable_rewrites() lifts that where no initial state is given, and "
            "use_cudnn=False takes any mask, as a loop."
        )


def _slow_layers(context: RuleContext) -> Iterator[_SlowLayer]:
    for layer, nodes in nodes_by_recurrent_layer(context.placed).items():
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


def _for_arguments(context: RuleContext, layers: list[_SlowLayer]) -> Finding:
    obstacles, fused_op = layers[0].cause.details, layers[0].fused_op
    blamed = listed(obstacles, 6) or "Something other than the usual arguments"
    message = f"{blamed} {'prevent' if len(obstacles) > 1 else 'prevents'} {_names(layers)} from using the fused kernel"
    notes = [f"in place of one {fused_op} for the sequence, {_work(context, layers)}", *_crossings(context, layers)]
    suggestions = []
    if obstacles and context.trace.step == "call":  # a model gets a rewrite instead, which can be checked
        fixes = [f"use {_BARE_CELLS[each]} for {each}" if each in _BARE_CELLS else f"drop {each}" for each in obstacles]
        suggestions.append(Suggestion(f"{listed(fixes)}, to regain the fused kernel"))
    return _finding(context, layers, message, notes, op_types=(fused_op,), suggestions=tuple(suggestions))


def _for_mask(context: RuleContext, layers: list[_SlowLayer]) -> Finding:
    notes = [
        "Keras 2 tests each batch's mask as it runs, and the placement log looks the same either way; no data was read",
        f"for a batch with left padding, a gap or an empty sequence, {_work(context, layers)}",
        *(f"then {note}" for note in _crossings(context, layers)),
    ]
    message = f"A mask prevents {_names(layers)} from using the fused kernel, unless sequences are padded on the right"
    return _finding(context, layers, message, notes)


def _finding(context: RuleContext, layers: list[_SlowLayer], message: str, notes: list[str], **fields: Any) -> Finding:
    names = tuple(layer.name for layer in layers)
    sources = unique(layer.source for layer in layers)
    if len(sources) > 1:
        notes.append(f"also at {listed(map(place, sources[1:]))}")
    source = sources[0] if sources else context.source_of((), names)
    cause = layers[0].cause
    return context.finding(CODE, message, (), cause=cause, layers=names, source=source, notes=tuple(notes), **fields)


def _names(layers: list[_SlowLayer]) -> str:
    return f'"{layers[0].name}"' if len(layers) == 1 else count(len(layers), "layer")


def _work(context: RuleContext, layers: list[_SlowLayer]) -> str:
    working = [node for layer in layers for node in layer.nodes if context.roles[node] != "plumbing"]
    looped = [node for node in working if node.frame.in_loop]
    if not looped:
        return f"its time steps are unrolled into {count(len(working), 'op')}"
    turns = {node.frame.repeats for node in looped}
    often = f"each of {count(max(filter(None, turns)), 'time step')}" if None not in turns else "every time step"
    if looped[0].frame.compiled:
        return f"XLA compiles a loop that takes a turn for {often}"
    return f"a loop runs {count(len(looped), 'op')} at {often}"


def _crossings(context: RuleContext, layers: list[_SlowLayer]) -> Iterator[str]:
    looped = [n for layer in layers for n in layer.nodes if n.frame.in_loop and context.roles[n] != "plumbing"]
    crossings = [crossing for crossing in context.cost.crossings_of(looped) if crossing.tensor.shape != ()]
    if crossings:
        total = size(sum(crossing.bytes for crossing in crossings))
        yield f"each time step makes {count(len(crossings), 'crossing')} between CPU and GPU, about {total} in all"

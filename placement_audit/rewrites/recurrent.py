"""Give an LSTM or GRU the arguments that its fused kernel needs, or take it off a kernel that ignores its mask.

Before: `LSTM(8, recurrent_dropout=0.2)`, a loop of small ops. After: `LSTM(8, dropout=0.2)`, one CudnnRNN op.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from placement_audit.compat import objects
from placement_audit.compat.keras import adapter_for
from placement_audit.compat.layers import descendants
from placement_audit.compat.rnn import changes_for_fusing
from placement_audit.compat.types import Layer, Model, is_a, is_stock
from placement_audit.errors import AuditError
from placement_audit.rewrites import proposal, saved
from placement_audit.rewrites.copy import copy_model
from placement_audit.rewrites.editor import ModelEditor, as_tensors, find_layers, on_cpu
from placement_audit.rewrites.proposal import Proposal, Situation
from placement_audit.support.iterables import grouped, unique
from placement_audit.targets.defects import defects_of
from placement_audit.targets.defects.ignored_arguments import IGNORED_MASK
from placement_audit.targets.defects.reported import FLOAT16_LSTM

_SAME_ALGORITHM = {"unroll", "use_cudnn"}
_OTHER_OUTPUTS = {"activation", "recurrent_activation", "reset_after"}


def fuse_recurrent(model: Model, *, layers: Iterable[str]) -> Any:
    """A copy of the model in which the LSTMs and GRUs in `layers` have the arguments that the fused kernel needs."""
    editor = ModelEditor(model)
    for layer in find_layers(editor.model, layers):
        if not any(map(_has_fused_cell, descendants(layer))):
            raise AuditError(f'The layer "{layer.name}" is no LSTM or GRU, so it has no fused kernel.')
        for rnn in filter(_could_fuse, _with_templates(_unwrapped(layer))):
            _rebuild(editor, rnn, "recurrent", arguments=_changes(rnn))
    return editor.finished()


def unfuse_recurrent(model: Model, *, layers: Iterable[str]) -> Any:
    """A copy of the model in which the LSTMs and GRUs in `layers` are built from their cells, and so run as loops."""
    editor = ModelEditor(model)
    for layer in find_layers(editor.model, layers):
        rnns = [p for p in _with_templates(descendants(layer)) if is_a(p, "LSTM", "GRU") and is_stock(type(p))]
        if not rnns:
            raise AuditError(f'The layer "{layer.name}" holds none of Keras\'s own LSTMs and GRUs.')
        for rnn in rnns:
            _rebuild(editor, rnn, "from-cell")
    return editor.finished()


def _with_templates(layers: list[Any]) -> list[Any]:
    """Keras 2's Bidirectional saves the RNN that it was given, which never runs, in place of its own two."""
    templates = [vars(layer).get("layer") for layer in layers if is_a(layer, "Bidirectional")]
    return list(unique([*templates, *layers]))


def _rebuild(editor: ModelEditor, rnn: Any, edit: str, **arguments: Any) -> None:
    if saved.is_rebuilt_by_code(editor.model, rnn):
        saved.remember(editor.model, rnn, edit, **arguments)
    editor.inherit(saved.EDITS[edit](rnn, **arguments))


def propose(case: Situation) -> Iterator[Proposal]:
    findings = case.caused_by(IGNORED_MASK.name)
    if labels := unique(label for finding in findings for label in finding.layers):
        yield Proposal(
            "build the layer from its cell, which honours the mask, also once saved",
            proposal.rewrite_call("unfuse_recurrent", case.model, layers=labels),
            findings,
            "It then runs as a loop, which is slower on the GPU.",
        )
    yield from _for_speed(case)


def _for_speed(case: Situation) -> Iterator[Proposal]:
    """One rewrite for each set of changes, so that a harmless one does not wait on one that alters training."""
    slow = [each for each in case.caused_by("arguments", "rnn-loop") if not case.involves_float64(each)]
    blamed = (label for finding in slow for label in finding.layers if label in case.layers)
    rnns = {label: [rnn for rnn in _unwrapped(case.layers[label]) if _should_fuse(rnn, case)] for label in blamed}
    for labels in grouped(filter(rnns.get, rnns), lambda label: _describe(rnns[label][0])):
        is_masked = _is_masked(labels, case)
        if is_masked and would_lose_mask(labels, case):
            continue
        changed = {name for label in labels for rnn in rnns[label] for name in _changes(rnn)}
        details = (
            "The layer then computes another function: train it anew." if changed & _OTHER_OUTPUTS else "",
            "Masked sequences must be padded on the right, and none may be empty." if is_masked else "",
        )
        yield Proposal(
            title=f"regain the fused kernel with {_describe(rnns[labels[0]][0])}",
            snippet=proposal.rewrite_call("fuse_recurrent", case.model, layers=labels),
            findings=[finding for finding in slow if set(finding.layers) & set(labels)],
            detail=" ".join(filter(None, details)),
            keeps_outputs=not changed & _OTHER_OUTPUTS,
            keeps_algorithm=changed <= _SAME_ALGORITHM,
            objection=functools.partial(_bad_padding, labels=labels) if adapter_for(case.model).major == 3 else None,
            only_layers=frozenset(labels),
        )


def harmless_arguments(label: str, case: Situation) -> dict[str, Any]:
    """The arguments that give an LSTM or GRU its fused kernel, if they leave its numbers alone. Else none."""
    layer = case.layers.get(label)
    changes = _changes(layer) if layer and is_a(layer, "LSTM", "GRU") and _should_fuse(layer, case) else {}
    return changes if changes.keys() <= _SAME_ALGORITHM and not _is_masked([label], case) else {}


def would_lose_mask(labels: Collection[str], case: Situation) -> bool:
    """Whether the fused kernel would trade these layers' slow step for wrong numbers."""
    return not case.rewritten and IGNORED_MASK in defects_of(case.target) and _is_masked(labels, case)


def _is_masked(labels: Collection[str], case: Situation) -> bool:
    """A mask may also be passed by hand. Keras's loop gives it three axes, where those of dropout have two."""
    own = {op.name for op in case.report.op_records if op.layer in labels}
    flags = (edge for edge in case.report.edge_records if edge.dtype == "bool" and edge.head in own)
    return any(len(edge.shape or ()) == 3 for edge in flags) or (case.model is not None and has_masks(case.model))


def has_masks(model: Model) -> bool:
    return any(getattr(layer, "mask_zero", is_a(layer, "Masking")) for layer in descendants(model))


def _bad_padding(model: Model, x: Any, labels: list[str]) -> str:
    """Keras 2 falls back to the loop on a mask that the fused kernel cannot take, but Keras 3 raises."""
    copy = copy_model(model, on_cpu=True)
    masks: list[Any] = []
    for layer in find_layers(copy, labels):
        for rnn in filter(_has_fused_cell, descendants(layer)):
            objects.watch_mask(rnn, masks.append)
    with on_cpu(copy):
        copy(as_tensors(x), training=False)
    for mask in (np.asarray(mask, bool) for mask in masks if mask is not None):
        if not mask[:, 0].all() or (mask[:, 1:] & ~mask[:, :-1]).any():
            return "the batch has a sequence that is empty or not padded on the right, on which the fused kernel raises"
    return ""


def _unwrapped(layer: Layer) -> list[Any]:
    return descendants(layer) if is_a(layer, "Bidirectional", "TimeDistributed") else [layer]


def _could_fuse(layer: Any) -> bool:
    """Whether it is an RNN that misses the fused kernel and could have it."""
    return _has_fused_cell(layer) and bool(_changes(layer) or not is_a(layer, "LSTM", "GRU"))


def _should_fuse(layer: Any, case: Situation) -> bool:
    may_abort = FLOAT16_LSTM in defects_of(case.target) and layer.compute_dtype == "float16"
    return _could_fuse(layer) and not (may_abort and is_a(layer.cell, "LSTMCell"))


def _has_fused_cell(layer: Any) -> bool:
    if is_a(layer, "LSTM", "GRU"):
        return True
    is_plain = is_a(layer, "RNN") and all(map(is_stock, (type(layer), type(layer.cell))))
    return is_plain and is_a(layer.cell, "LSTMCell", "GRUCell")


def _changes(rnn: Layer) -> dict[str, Any]:
    return changes_for_fusing(adapter_for(rnn), rnn)


def _describe(rnn: Any) -> str:
    parts = [f"{name}={proposal.literal(value)}" for name, value in _changes(rnn).items()]
    if not is_a(rnn, "LSTM", "GRU"):
        cell = type(rnn.cell).__name__
        parts.insert(0, f"{cell.removesuffix('Cell')} in place of RNN({cell})")
    return ", ".join(parts)

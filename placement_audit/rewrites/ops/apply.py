"""Replace an op that the target lacks by ops that it has.

Before: `Dense(8, activation="elu")`, with Elu and EluGrad on the CPU. After: the same layer, with where, tanh and exp.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from placement_audit.compat.keras import adapter_for
from placement_audit.compat.types import Model
from placement_audit.report.model import Finding, Report
from placement_audit.rewrites import saved, snippets
from placement_audit.rewrites.editor import ModelEditor, edited
from placement_audit.rewrites.ops import keras3_layers
from placement_audit.rewrites.ops.equivalents import EQUIVALENTS, check_names, replacing
from placement_audit.rewrites.rewrite import Case, Rewrite, culprits

_FIXABLE = ("cpu-fallback", "missing-kernel", "colocation-conflict")


def replace_ops(model: Model, names: Sequence[str], *, layers: Iterable[str] | None = None, stock: bool = True) -> Any:
    """A copy of the model in which `layers` (by default, all of it) build the named ops out of others.

    With `stock`, a Keras 3 layer is rewritten with Keras's own layers where they can express the change.
    """
    names = [names] if isinstance(names, str) else names
    check_names(names)
    return edited(model, functools.partial(_replace, names=names, labels=layers, stock=stock))


def propose(report: Report, case: Case) -> Iterator[Rewrite]:
    """One rewrite for each set of ops, however many findings and layers have them."""
    wanted: dict[tuple[str, ...], dict[Finding, list[str]]] = {}
    for finding in report.findings:
        names = replacing(finding.op_types)
        if names and finding.code in _FIXABLE:
            ops = [op for op in culprits(report, finding) if replacing([op.op])]
            if not ops or any(op.dtype != "float64" for op in ops):
                in_layers = [op.layer if op.phase not in ("loss", "optimizer") else None for op in ops]
                labels = [label or case.model.name for label in in_layers or finding.layers or [None]]
                wanted.setdefault(names, {})[finding] = labels
    for names, labels_of in wanted.items():
        yield from rewrites(case.model, names, [label for own in labels_of.values() for label in own], labels_of)


def rewrites(
    model: Model, names: Sequence[str], labels: Iterable[str], findings: Iterable[Finding], **settings: Any
) -> Iterator[Rewrite]:
    """The rewrite, and after it the same without stock layers, in case this Keras's own have the same fault."""
    labels = list(dict.fromkeys(labels))
    has_stock_form = adapter_for(model).major == 3 and any(map(keras3_layers.has_form, names))
    for stock in (True, False) if has_stock_form else (True,):
        options = {} if stock else {"stock": False}
        yield Rewrite(
            title="; ".join(EQUIVALENTS[name].title for name in names),
            snippet=snippets.rewrite_call("replace_ops", model, names, layers=labels, **options),
            findings=tuple(findings),
            only_ops=frozenset().union(*(EQUIVALENTS[name].op_types for name in names)),
            equivalents=names,
            keeps_update=all(EQUIVALENTS[name].keeps_update for name in names),
            **{"last_resort": not stock, **settings},
        )


def _replace(editor: ModelEditor, names: Sequence[str], labels: Iterable[str] | None, stock: bool) -> None:
    for layer in [editor.model] if labels is None else editor.layers(labels):
        if not (stock and len(names) == 1 and keras3_layers.express(editor, layer, names[0])):
            saved.use_equivalents(editor.model, layer, names)

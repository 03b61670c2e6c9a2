"""Do without XLA on a device that has no XLA compiler.

Before: `jit_compile=True`, or a grouped convolution, which Keras compiles whatever it is told. After: plain ops.
"""

from __future__ import annotations

from collections.abc import Iterator

from placement_audit.codes import kind_of
from placement_audit.compat.classes import is_a
from placement_audit.compat.layers import named_layers
from placement_audit.compat.types import Layer
from placement_audit.report.model import Report
from placement_audit.rewrites.model import recompile
from placement_audit.rewrites.ops import apply as ops
from placement_audit.rewrites.rewrite import Case, Rewrite
from placement_audit.targets.keras_history import XLA_ON_EVERY_GPU

_COMPILED_BY_KERAS = ("whole-step", "compiled-optimizer", "no-xla-kernel")


def propose(report: Report, case: Case) -> Iterator[Rewrite]:
    model, layers = case.model, named_layers(case.model)
    # An op that XLA cannot compile may be in a compiled step, or in a compiled function of a layer's.
    compiled = [f for f in report.findings if kind_of(f.cause) in _COMPILED_BY_KERAS]
    islands = [f for f in report.findings if kind_of(f.cause) in ("compiled-function", "no-xla-kernel")]
    if case.target.tensorflow == XLA_ON_EVERY_GPU:  # a legacy optimizer is proposed instead
        compiled = [finding for finding in compiled if kind_of(finding.cause) != "compiled-optimizer"]
    if compiled:
        snippet = recompile.snippet(model, jit_compile="False")
        yield Rewrite("turn jit_compile off", snippet, tuple(compiled), is_plain=True, sets_jit_compile=True)
    if islands:
        labels = [label for finding in islands for label in finding.layers or [model.name]]
        name = "grouped" if all(_is_grouped(layers.get(label)) for label in labels) else "no-xla"
        yield from ops.rewrites(
            model, [name], labels, islands, **({"last_resort": True} if case.target.has_xla else {})
        )


def _is_grouped(layer: Layer | None) -> bool:
    return is_a(layer, "Conv", "BaseConv") and getattr(layer, "groups", 1) > 1

"""Compile a model with another optimizer or without XLA, and keep all else that it was compiled with."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from placement_audit.codes import kind_of
from placement_audit.compat import objects, optimizers
from placement_audit.compat.keras import adapter_for
from placement_audit.compat.layers import named_layers
from placement_audit.compat.types import Layer, Model, Optimizer, is_a, is_stock
from placement_audit.errors import AuditError
from placement_audit.report.model import Report
from placement_audit.rewrites import ops, proposal
from placement_audit.rewrites.editor import ModelEditor
from placement_audit.rewrites.proposal import Proposal, Situation
from placement_audit.targets.target import XLA_ON_EVERY_GPU

_DEFAULTS = {"run_eagerly": (None, False), "steps_per_execution": (None, 1), "jit_compile": (None, False)}


def recompile(model: Model, *, optimizer: Any = None, jit_compile: bool | None = None) -> Any:
    """A copy of a compiled model with another optimizer, or with XLA on or off.

    An optimizer of the same algorithm goes on from the old one's step count and slots.
    """
    editor = ModelEditor(model)
    keras = adapter_for(model)
    if not keras.is_compiled(model):
        raise AuditError(f'The model "{model.name}" is not compiled: call `model.compile(...)` first.')
    if optimizer is not None:
        old, new = editor.model.optimizer, keras.api.optimizers.get(optimizer)
        same_algorithm = old is not None and algorithm(optimizers.unwrapped(old)) == algorithm(new)
        if keras.major == 3 and is_a(old, "LossScaleOptimizer"):
            new = type(old)(optimizers.unwrapped(new), old.initial_scale, old.dynamic_growth_steps)
        editor.use_optimizer(new, keep_slots=same_algorithm)
    if jit_compile is not None:
        objects.amend_compilation(editor.model, jit_compile=jit_compile)
        objects.mark_jit_as_explicit(editor.model)
        inner = optimizers.unwrapped(editor.model.optimizer)
        if not jit_compile and getattr(inner, "jit_compile", False):
            inner.jit_compile = False
    return editor.finished()


def algorithm(optimizer: Optimizer) -> str:
    """The name of the built-in optimizer that this one is or extends."""
    name = next(cls.__name__ for cls in type(optimizer).__mro__ if is_stock(cls))
    return "Adam" if name == "AdamW" else name


def snippet(model: Model, **changes: str) -> str:
    """Plain `compile` where it loses nothing and its other arguments can be written down; else `recompile`."""
    arguments = _written_arguments(model, keeps_optimizer="optimizer" not in changes)
    if arguments is not None:
        return proposal.call("model.compile", **{"optimizer": "model.optimizer", **arguments, **changes})
    return proposal.on_a_copy(model, proposal.call("model = rewrites.recompile", "model", **changes))


def _written_arguments(model: Model, keeps_optimizer: bool) -> dict[str, str] | None:
    given = objects.compile_arguments(model)
    optimizer = optimizers.unwrapped(model.optimizer)
    if not given or type(model).compile is not adapter_for(model).api.Model.compile:
        return None
    if optimizer is not model.optimizer or optimizers.steps_taken(optimizer):
        return None
    is_compiled_apart = keeps_optimizer and getattr(optimizer, "jit_compile", False)  # `compile` cannot turn that off
    if is_compiled_apart or objects.trainability_changed_since_compile(model):
        return None
    written = {}
    for name, value in given.items():
        if value is None or any(value is default for default in _DEFAULTS.get(name, ())):
            continue
        try:
            written[name] = proposal.literal(value)
        except TypeError:
            if name not in ("loss", "optimizer"):
                return None
            written[name] = f"model.{name}"
    return written


# Do without XLA on a device that has no XLA compiler.
#
# Before: `jit_compile=True`, or a grouped convolution, which Keras compiles whatever it is told. After: plain ops.

_COMPILED_BY_KERAS = ("whole-step", "compiled-optimizer", "no-xla-kernel")


def propose(report: Report, case: Situation) -> Iterator[Proposal]:
    model, layers = case.model, named_layers(case.model)
    # An op that XLA cannot compile may be in a compiled step, or in a compiled function of a layer's.
    compiled = [f for f in report.findings if kind_of(f.cause) in _COMPILED_BY_KERAS]
    islands = [f for f in report.findings if kind_of(f.cause) in ("compiled-function", "no-xla-kernel")]
    if case.target.tensorflow == XLA_ON_EVERY_GPU:  # a legacy optimizer is proposed instead
        compiled = [finding for finding in compiled if kind_of(finding.cause) != "compiled-optimizer"]
    if compiled:
        code = snippet(model, jit_compile="False")
        yield Proposal("turn jit_compile off", code, tuple(compiled), is_plain=True, sets_jit_compile=True)
    if islands:
        labels = [label for finding in islands for label in finding.layers or [model.name]]
        name = "grouped" if all(_is_grouped(layers.get(label)) for label in labels) else "no-xla"
        yield ops.replacing_ops(model, [name], labels, islands, last_resort=case.target.has_xla)


def _is_grouped(layer: Layer | None) -> bool:
    return is_a(layer, "Conv", "BaseConv") and getattr(layer, "groups", 1) > 1

"""Compile a model with another optimizer or without XLA, and keep all else that it was compiled with."""

from __future__ import annotations

from typing import Any

from placement_audit.compat import model_editing, optimizers
from placement_audit.compat.classes import is_a, is_stock
from placement_audit.compat.keras import adapter_for
from placement_audit.compat.types import Model, Optimizer
from placement_audit.errors import AuditError
from placement_audit.rewrites import snippets
from placement_audit.rewrites.editor import ModelEditor, edited

_DEFAULTS = {"run_eagerly": (None, False), "steps_per_execution": (None, 1), "jit_compile": (None, False)}


def recompile(model: Model, *, optimizer: Any = None, jit_compile: bool | None = None) -> Any:
    """A copy of a compiled model with another optimizer, or with XLA on or off.

    An optimizer of the same algorithm goes on from the old one's step count and slots.
    """

    def edit(editor: ModelEditor) -> None:
        if not adapter_for(editor.model).is_compiled(editor.model):
            raise AuditError(f'The model "{model.name}" is not compiled: call `model.compile(...)` first.')
        if optimizer is not None:
            _switch_optimizer(editor, adapter_for(model).api.optimizers.get(optimizer))
        if jit_compile is not None:
            _set_xla(editor, jit_compile)

    return edited(model, edit)


def _switch_optimizer(editor: ModelEditor, optimizer: Optimizer) -> None:
    old = editor.model.optimizer
    same_algorithm = old is not None and algorithm(optimizers.unwrapped(old)) == algorithm(optimizer)
    if adapter_for(optimizer).major == 3 and is_a(old, "LossScaleOptimizer"):
        optimizer = type(old)(optimizers.unwrapped(optimizer), old.initial_scale, old.dynamic_growth_steps)
    editor.use_optimizer(optimizer, keep_slots=same_algorithm)


def _set_xla(editor: ModelEditor, on: bool) -> None:
    model_editing.amend_compilation(editor.model, jit_compile=on)
    model_editing.mark_jit_as_explicit(editor.model)
    optimizer = optimizers.unwrapped(editor.model.optimizer)
    if not on and getattr(optimizer, "jit_compile", False):
        optimizer.jit_compile = False


def algorithm(optimizer: Optimizer) -> str:
    """The name of the built-in optimizer that this one is or extends."""
    name = next(cls.__name__ for cls in type(optimizer).__mro__ if is_stock(cls))
    return "Adam" if name == "AdamW" else name


def snippet(model: Model, **changes: str) -> str:
    """Plain `compile` where it loses nothing and its other arguments can be written down; else `recompile`."""
    arguments = _written_arguments(model, keeps_optimizer="optimizer" not in changes)
    if arguments is not None:
        return snippets.call("model.compile", **{"optimizer": "model.optimizer", **arguments, **changes})
    return snippets.on_a_copy(model, snippets.call("model = rewrites.recompile", "model", **changes))


def _written_arguments(model: Model, keeps_optimizer: bool) -> dict[str, str] | None:
    given = model_editing.compile_arguments(model)
    optimizer = optimizers.unwrapped(model.optimizer)
    if not given or type(model).compile is not adapter_for(model).api.Model.compile:
        return None
    if optimizer is not model.optimizer or optimizers.steps_taken(optimizer):
        return None
    is_compiled_apart = keeps_optimizer and getattr(optimizer, "jit_compile", False)  # `compile` cannot turn that off
    if is_compiled_apart or model_editing.trainability_changed_since_compile(model):
        return None
    written = {}
    for name, value in given.items():
        if value is None or any(value is default for default in _DEFAULTS.get(name, ())):
            continue
        try:
            written[name] = snippets.literal(value)
        except TypeError:
            if name not in ("loss", "optimizer"):
                return None
            written[name] = f"model.{name}"
    return written

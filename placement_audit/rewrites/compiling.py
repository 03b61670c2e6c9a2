"""Compile a model with another optimizer or without XLA, and keep all else that it was compiled with."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Sequence
from typing import Any

from placement_audit.codes import kind_of
from placement_audit.compat import objects, optimizers
from placement_audit.compat.keras import adapter_for
from placement_audit.compat.types import Layer, Model, Optimizer, is_a, is_stock
from placement_audit.errors import AuditError
from placement_audit.report.model import Finding
from placement_audit.rewrites import ops, proposal
from placement_audit.rewrites.editor import ModelEditor
from placement_audit.rewrites.proposal import Proposal, Situation, literal
from placement_audit.targets.defects import defects_of
from placement_audit.targets.defects.graph_pass import RMSPROP_MOMENTUM
from placement_audit.targets.target import XLA_ON_EVERY_GPU
from placement_audit.tracing.emulation import keeps_non_legacy_optimizers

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
        same_algorithm = old is not None and _algorithm(optimizers.unwrapped(old)) == _algorithm(new)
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


def _algorithm(optimizer: Optimizer) -> str:
    """The name of the built-in optimizer that this one is or extends."""
    name = next(cls.__name__ for cls in type(optimizer).__mro__ if is_stock(cls))
    return "Adam" if name == "AdamW" else name


def _compile_snippet(model: Model, **changes: str) -> str:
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
            written[name] = literal(value)
        except TypeError:
            if name not in ("loss", "optimizer"):
                return None
            written[name] = f"model.{name}"
    return written


# Do without XLA on a device that has no XLA compiler.
#
# Before: `jit_compile=True`, or a grouped convolution, which Keras compiles whatever it is told. After: plain ops.


def propose_without_xla(case: Situation) -> Iterator[Proposal]:
    model = case.model
    # An op that XLA cannot compile may be in a compiled step, or in a compiled function of a layer's.
    causes = ["whole-step", "no-xla-kernel"]
    if case.target.tensorflow != XLA_ON_EVERY_GPU:  # there a legacy optimizer is proposed instead
        causes.append("compiled-optimizer")
    if compiled := case.caused_by(*causes):
        code = _compile_snippet(model, jit_compile="False")
        yield Proposal("turn jit_compile off", code, compiled, is_plain=True, sets_jit_compile=True)
    if islands := case.caused_by("compiled-function", "no-xla-kernel"):
        labels = [label for finding in islands for label in finding.layers or [model.name]]
        name = "grouped" if all(_is_grouped(case.layers.get(label)) for label in labels) else "no-xla"
        yield ops.replacing_ops(model, [name], labels, islands, last_resort=case.target.has_xla)


def _is_grouped(layer: Layer | None) -> bool:
    return is_a(layer, "Conv", "BaseConv") and getattr(layer, "groups", 1) > 1


# Switch to an optimizer whose update has kernels on the target.
#
# Before: Keras 2's legacy Adagrad, whose ResourceSparseApplyAdagradV2 runs on the CPU alone. After: the non-legacy
# Adagrad with the same settings, which updates with ordinary ops.

_OTHERS = ("Adam", "Nadam", "RMSprop", "SGD")
_LIKE_ADAM = ("Adam", "Nadam", "Adamax")  # their learning rates mean much the same
_CLIPPING = ("clipnorm", "clipvalue", "global_clipnorm")
_LEGACY_FILES = "In Keras 2.13 and 2.14, a .keras file with it loads only with compile=False: save as .h5."
_NOT_SETTINGS = ("name", "is_legacy_optimizer", "jit_compile", "ema_momentum", "learning_rate", "weight_decay_rate")


def propose_counterpart(case: Situation) -> Iterator[Proposal]:
    """Propose the other class of the same algorithm: Keras 2 has most of them twice."""
    findings = _blamed(case) + case.caused_by("compiled-optimizer")
    if not findings or adapter_for(case.model).major != 2:
        return
    legacy = not optimizers.is_legacy(case.optimizer)
    if (legacy or _non_legacy_runs(case)) and (counterpart := _counterpart(case.optimizer, legacy)):
        name, settings, undecayed = counterpart
        yield Proposal(
            f"use the {'legacy' if legacy else 'non-legacy'} {name}, with the same settings",
            _optimizer_snippet(case.model, name, legacy, settings, undecayed),
            findings,
            _LEGACY_FILES if legacy else "Keras warns that non-legacy optimizers run more slowly on Apple silicon.",
            is_plain=True,
            may_change_training=_counterpart_difference(case),
            keeps_update=False,
        )


def _non_legacy_runs(case: Situation) -> bool:
    has_momentum = _algorithm(case.optimizer) == "RMSprop" and case.optimizer.get_config().get("momentum")
    may_abort = has_momentum and RMSPROP_MOMENTUM in defects_of(case.target) and not case.rewritten
    return keeps_non_legacy_optimizers(case.target) and not may_abort


def propose_others(case: Situation) -> Iterator[Proposal]:
    findings = _blamed(case)
    if not findings:
        return
    old = case.optimizer
    legacy, current = optimizers.is_legacy(old), _algorithm(old)
    kinds = [(name, legacy) for name in _OTHERS if name != current or not is_stock(type(old))]
    if legacy and current != "Adam" and keeps_non_legacy_optimizers(case.target):
        kinds.append(("Adam", False))
    for name, is_legacy in kinds:
        settings = {key: getattr(old, key) for key in _CLIPPING if getattr(old, key, None) is not None}
        keeps_rate = name in _LIKE_ADAM and current in _LIKE_ADAM
        if keeps_rate:
            settings["learning_rate"] = optimizers.learning_rate(old)
        details = "Its learning rate is the default, and needs tuning." * (not keeps_rate), _LEGACY_FILES * is_legacy
        yield Proposal(
            f"train with {'the legacy ' * is_legacy}{name}, which is another algorithm",
            _optimizer_snippet(case.model, name, is_legacy, settings),
            findings,
            " ".join(filter(None, details)),
            keeps_algorithm=False,
            keeps_update=False,
            last_resort=True,
        )


def _optimizer_snippet(
    model: Model, name: str, legacy: bool, settings: dict[str, Any], undecayed: Sequence[str] = ()
) -> str:
    old = "model.optimizer" + (".inner_optimizer" if hasattr(model.optimizer, "inner_optimizer") else "")
    schedule = f"{old}.{optimizers.schedule_attribute(optimizers.unwrapped(model.optimizer))}"
    written = {key: schedule if callable(value) else literal(value) for key, value in settings.items()}
    if not legacy and adapter_for(model).major == 2:
        written["jit_compile"] = "False"
    maker = f"optimizer = keras.optimizers.{'legacy.' * legacy}{name}"
    lines = [proposal.import_keras(model), proposal.call(maker, **written)]
    if undecayed:
        lines.append(proposal.call("optimizer.exclude_from_weight_decay", var_names=literal(undecayed)))
    lines += _compile_snippet(model, optimizer="optimizer").split("\n")
    return "\n".join(sorted(lines, key=lambda line: not line.startswith(("import", "from"))))


def sparse_update_difference(optimizer: Optimizer) -> str:
    """How the optimizer's update of a table differs from that with a dense gradient. Empty if it does not."""
    name, config = _algorithm(optimizer), optimizer.get_config()
    if any(config.get(key) for key in _CLIPPING):
        return "gradients are clipped before those of a repeated id are added up, and now after"
    if adapter_for(optimizer).major == 3:
        return "" if name == "SGD" else f"{name} squares the gradients of a repeated id one by one, and now their sum"
    moves_every_row = name in ("Adam", "Nadam") or (name == "SGD" and not optimizers.is_legacy(optimizer))
    has_no_inertia = name in ("SGD", "Adagrad", "RMSprop") and not (config.get("momentum") or config.get("centered"))
    return "" if moves_every_row or has_no_inertia else f"{name} updates only the rows in the batch, and now every row"


def _counterpart_difference(case: Situation) -> str:
    """How the other class of the same algorithm trains otherwise. Empty if it does not."""
    name, config = _algorithm(case.optimizer), case.optimizer.get_config()
    if name in ("RMSprop", "Nadam"):
        return f"the two classes of {name} differ in their details, such as where epsilon is added"
    is_sparse = any(op.phase == "optimizer" and re.search("Scatter|Sparse", op.op) for op in case.report.op_records)
    treats_rows_alike = name in ("Adam", "Adagrad") or (name == "SGD" and not config.get("momentum"))
    return "" if treats_rows_alike or not is_sparse else "the two classes treat the rows outside a batch differently"


def _blamed(case: Situation) -> list[Finding]:
    """The findings whose culprits belong to the weight update."""
    if case.step != "train" or getattr(case.model, "optimizer", None) is None:
        return []
    return [
        finding
        for finding in case.findings(*proposal.MISPLACED)
        if kind_of(finding.cause) != "loss-scaling"  # which checks the gradients of any optimizer
        and any(op.phase == "optimizer" and op.dtype != "float64" for op in case.culprits(finding))
    ]


def _counterpart(old: Any, legacy: bool) -> tuple[str, dict[str, Any], list[str]] | None:
    """Its class's name, its settings and the weights that do not decay. None if it lacks a setting that is in use."""
    keras, name = adapter_for(old).api, type(old).__name__
    undecayed: list[str] = []
    config = {key: value for key, value in old.get_config().items() if key not in _NOT_SETTINGS}
    if not is_stock(type(old)):
        decay = optimizers.decay_by_name(old)
        if decay is None or _algorithm(old) != "Adam":
            return None
        name, (config["weight_decay"], undecayed) = "AdamW", decay
    cls = getattr(keras.optimizers.legacy if legacy else keras.optimizers, name, None)
    if cls is None or getattr(old, "gradient_transformers", None):
        return None
    defaults = {key: parameter.default for key, parameter in inspect.signature(cls).parameters.items()}
    settings = {"learning_rate": optimizers.learning_rate(old)}
    for key, value in config.items():
        value = float(f"{value:.7g}") if isinstance(value, float) or hasattr(value, "dtype") else value
        if key not in defaults and key not in _CLIPPING and value:
            return None
        if value != defaults.get(key) and (key in defaults or value):
            settings[key] = value
    return name, settings, undecayed

"""Switch to an optimizer whose update has kernels on the target.

Before: Keras 2's legacy Adagrad, whose ResourceSparseApplyAdagradV2 runs on the CPU alone. After: the non-legacy
Adagrad with the same settings, which updates with ordinary ops.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from placement_audit.codes import kind_of
from placement_audit.compat import optimizers
from placement_audit.compat.keras import adapter_for
from placement_audit.compat.types import Model, Optimizer, is_stock
from placement_audit.report.model import Finding, Report
from placement_audit.rewrites import compiling, proposal
from placement_audit.rewrites.proposal import Proposal, Situation, culprits, literal
from placement_audit.targets.defects import defects_of
from placement_audit.targets.defects.graph_pass import RMSPROP_MOMENTUM
from placement_audit.tracing.emulation import keeps_non_legacy_optimizers, optimizer_on

_OTHERS = ("Adam", "Nadam", "RMSprop", "SGD")
_LIKE_ADAM = ("Adam", "Nadam", "Adamax")  # their learning rates mean much the same
_CLIPPING = ("clipnorm", "clipvalue", "global_clipnorm")
_LEGACY_FILES = "In Keras 2.13 and 2.14, a .keras file with it loads only with compile=False: save as .h5."
_NOT_SETTINGS = ("name", "is_legacy_optimizer", "jit_compile", "ema_momentum", "learning_rate", "weight_decay_rate")


class _Choice(NamedTuple):
    """An optimizer to make."""

    name: str
    legacy: bool
    settings: dict[str, Any]
    undecayed: Sequence[str] = ()


def propose_counterpart(report: Report, case: Situation) -> Iterator[Proposal]:
    """Propose the other class of the same algorithm: Keras 2 has most of them twice."""
    findings = _blamed(report, case) + tuple(f for f in report.findings if kind_of(f.cause) == "compiled-optimizer")
    if not findings or adapter_for(case.model).major != 2:
        return
    old = _optimizer(case)
    legacy = not optimizers.is_legacy(old)
    if (legacy or _non_legacy_runs(old, case)) and (counterpart := _counterpart(old, legacy)):
        yield Proposal(
            f"use the {'legacy' if legacy else 'non-legacy'} {counterpart.name}, with the same settings",
            _snippet(case.model, counterpart),
            findings,
            _LEGACY_FILES if legacy else "Keras warns that non-legacy optimizers run more slowly on Apple silicon.",
            is_plain=True,
            may_change_training=_counterpart_difference(report, old),
            keeps_update=False,
        )


def _non_legacy_runs(old: Any, case: Situation) -> bool:
    has_momentum = compiling.algorithm(old) == "RMSprop" and old.get_config().get("momentum")
    may_abort = has_momentum and RMSPROP_MOMENTUM in defects_of(case.target) and not case.rewritten
    return keeps_non_legacy_optimizers(case.target) and not may_abort


def propose_others(report: Report, case: Situation) -> Iterator[Proposal]:
    findings = _blamed(report, case)
    if not findings:
        return
    old = _optimizer(case)
    legacy, current = optimizers.is_legacy(old), compiling.algorithm(old)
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
            _snippet(case.model, _Choice(name, is_legacy, settings)),
            findings,
            " ".join(filter(None, details)),
            keeps_algorithm=False,
            keeps_update=False,
            last_resort=True,
        )


def _snippet(model: Model, choice: _Choice) -> str:
    old = "model.optimizer" + (".inner_optimizer" if hasattr(model.optimizer, "inner_optimizer") else "")
    schedule = f"{old}.{optimizers.schedule_attribute(optimizers.unwrapped(model.optimizer))}"
    written = {name: schedule if callable(value) else literal(value) for name, value in choice.settings.items()}
    if not choice.legacy and adapter_for(model).major == 2:
        written["jit_compile"] = "False"
    maker = f"optimizer = keras.optimizers.{'legacy.' * choice.legacy}{choice.name}"
    lines = [proposal.import_keras(model), proposal.call(maker, **written)]
    if choice.undecayed:
        lines.append(proposal.call("optimizer.exclude_from_weight_decay", var_names=literal(choice.undecayed)))
    lines += compiling.snippet(model, optimizer="optimizer").split("\n")
    return "\n".join(sorted(lines, key=lambda line: not line.startswith(("import", "from"))))


def sparse_update_difference(optimizer: Optimizer) -> str:
    """How the optimizer's update of a table differs from that with a dense gradient. Empty if it does not."""
    name, config = compiling.algorithm(optimizer), optimizer.get_config()
    if any(config.get(key) for key in _CLIPPING):
        return "gradients are clipped before those of a repeated id are added up, and now after"
    if adapter_for(optimizer).major == 3:
        return "" if name == "SGD" else f"{name} squares the gradients of a repeated id one by one, and now their sum"
    moves_every_row = name in ("Adam", "Nadam") or (name == "SGD" and not optimizers.is_legacy(optimizer))
    has_no_inertia = name in ("SGD", "Adagrad", "RMSprop") and not (config.get("momentum") or config.get("centered"))
    return "" if moves_every_row or has_no_inertia else f"{name} updates only the rows in the batch, and now every row"


def _counterpart_difference(report: Report, old: Any) -> str:
    """How the other class of the same algorithm trains otherwise. Empty if it does not."""
    name = compiling.algorithm(old)
    if name in ("RMSprop", "Nadam"):
        return f"the two classes of {name} differ in their details, such as where epsilon is added"
    is_sparse = any(op.phase == "optimizer" and ("Scatter" in op.op or "Sparse" in op.op) for op in report.op_records)
    treats_rows_alike = name in ("Adam", "Adagrad") or (name == "SGD" and not old.get_config().get("momentum"))
    return "" if treats_rows_alike or not is_sparse else "the two classes treat the rows outside a batch differently"


def _optimizer(case: Situation) -> Any:
    return optimizers.unwrapped(optimizer_on(case.model, case.target))


def _blamed(report: Report, case: Situation) -> tuple[Finding, ...]:
    """The findings whose culprits belong to the weight update."""
    if case.step != "train" or getattr(case.model, "optimizer", None) is None:
        return ()
    codes = ("colocation-conflict", "device-mismatch", "missing-kernel", "cpu-fallback")
    return tuple(
        finding
        for finding in report.findings
        if finding.code in codes
        and kind_of(finding.cause) != "loss-scaling"  # which checks the gradients of any optimizer
        and any(op.phase == "optimizer" and op.dtype != "float64" for op in culprits(report, finding))
    )


def _counterpart(old: Any, legacy: bool) -> _Choice | None:
    """None if there is no counterpart, or if it lacks a setting that is in use."""
    keras, name = adapter_for(old).api, type(old).__name__
    undecayed: list[str] = []
    config = {key: value for key, value in old.get_config().items() if key not in _NOT_SETTINGS}
    if not is_stock(type(old)):
        decay = optimizers.decay_by_name(old)
        if decay is None or compiling.algorithm(old) != "Adam":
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
    return _Choice(name, legacy, settings, undecayed)

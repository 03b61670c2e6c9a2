"""`audit` traces a step, predicts its placement and adds suggestions; `fix` applies those that pass their check."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from placement_audit.compat.keras import adapter_for, keras_of
from placement_audit.compat.types import is_a
from placement_audit.errors import AuditError
from placement_audit.predict import pipeline
from placement_audit.report.model import Report
from placement_audit.support.garbage_collection import collector_paused
from placement_audit.targets import Target, resolve
from placement_audit.tracing import Step, Trace, trace
from placement_audit.tracing.saved_model import load
from placement_audit.transforms.gate import as_rewritten, counterpart, enabled

if TYPE_CHECKING:
    from placement_audit.fixes.eager_edits import EagerCode
    from placement_audit.fixes.fixer import Fixed


def audit(
    subject: object,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    target: str | os.PathLike[str] | Target | None = None,
    step: Step | None = None,
    observe: bool = False,
    verify: bool = False,
    rewrite: bool = False,
) -> Report:
    """Predict where each op of a step will run, what will crash, and what will fall back to the CPU.

    No step is run, and the subject is left as it was, except that an unbuilt model is built from the inputs.

    Args:
        subject: A Keras model, a `tf.function`, a concrete function, a plain callable, or the path of a `.keras` or
            `.h5` file or a SavedModel.
        *inputs: For a model, `x, y, sample_weight` as `fit` takes them; for a function, its arguments. Only shapes
            and dtypes are read. Left out, they come from the model or from the function's signature.
        kwargs: A function's arguments that are passed by name.
        batch_size: How arrays are batched. 32 by default, as in `fit`.
        target: Such as "metal", "metal-1.1.0", "cuda" or "live", or a snapshot's path. By default "live" where this
            process has a GPU, else "metal".
        step: "train", "test" or "predict". By default "train" for a compiled model, else "predict".
        observe: Also run a copy of the step on this machine's GPU, and report where its ops really ran.
        verify: Check each suggestion: apply it to a copy, audit that, and compare the numbers.
        rewrite: Judge the step as `enable_rewrites()` would run it, as every audit does while rewrites are enabled.

    Raises:
        AuditError: If the subject cannot be traced, or an argument makes no sense.
    """
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise AuditError(f"kwargs must be a dict of the function's named arguments, not a {type(kwargs).__name__}.")
    if isinstance(subject, str | os.PathLike):
        subject = load(subject)
    request = AuditRequest(inputs, kwargs, batch_size, _resolved(target), step, rewrite, observe, verify)
    return request.complete(subject, *request.predict(subject))


def _resolved(target: str | os.PathLike[str] | Target | None) -> Target:
    """While rewrites are enabled, theirs is the default."""
    handle = enabled()
    return resolve(handle.target if target is None and handle else target)


@dataclass(frozen=True)
class AuditRequest:
    """The arguments of `audit`, and its stages. `check` runs them one by one, for each step of a program."""

    inputs: tuple[Any, ...]
    kwargs: Mapping[str, Any] | None
    batch_size: int | None
    target: Target
    step: Step | None
    rewrite: bool
    observe: bool
    verify: bool

    def trace(self, subject: object) -> Trace:
        """The step as the program wrote it, before any rewrite."""
        return trace(
            subject,
            self.inputs,
            kwargs=self.kwargs,
            batch_size=self.batch_size,
            step=self.step,
            target=self.target,
            copy_updates=not self.observe,
        )

    def predict(self, subject: object, *, with_other_times: bool = True) -> tuple[Trace, Report]:
        with collector_paused():
            plain = self.trace(subject)
            traced = as_rewritten(plain, self.target, self.rewrite)
            other = counterpart(plain, traced, self.target) if with_other_times else None
            return traced, pipeline.predict(traced, self.target, counterpart=other)

    def complete(self, subject: object, traced: Trace, report: Report, code: EagerCode | None = None) -> Report:
        """Add to a prediction what a real run shows, if that was asked for, and the suggestions.

        `code` is what the recorder saw of a step that ran eagerly.
        """
        if self.observe and not traced.eager:
            from placement_audit.measure.observe import observe as observed
            from placement_audit.tracing.emulation import as_this_machine

            with as_this_machine():  # `check` runs the whole program as the target
                report = observed(traced, report, (self.inputs, self.kwargs))

        from placement_audit.fixes.eager_advice import advise
        from placement_audit.fixes.plan import suggest
        from placement_audit.rewrites.proposal import Situation

        keras = keras_of(subject)
        model = subject if keras is not None and isinstance(subject, keras.Model) else None
        step = "predict" if traced.step == "call" else traced.step
        rewritten = self.rewrite or enabled() is not None

        def reaudit(copy: object) -> Report:
            return self.predict(copy, with_other_times=False)[1]

        case = Situation(model, self.inputs, self.batch_size, step, self.target, reaudit, rewritten, report)
        report = suggest(case, self.verify)
        return advise(report, traced, self.target, code) if traced.eager else report


def fix(
    model: Any,
    *inputs: Any,
    target: str | os.PathLike[str] | Target | None = None,
    allow_changes: bool = False,
    batch_size: int | None = None,
    step: Step | None = None,
    save_as: str | os.PathLike[str] | None = None,
) -> Fixed:
    """Return a copy of a Keras model, or of the one saved at a path, with every fix that passes its check.

    A rewrite is applied if the audit of the result shows the finding gone and nothing worse, and if outputs,
    gradients, four steps of training, evaluating, unfreezing, saving and loading agree on the CPU. With
    `allow_changes`, those that alter training are applied too, where no other helps.

    With `save_as`, a name that ends in ".keras" or else a SavedModel's folder, the copy is written there so that it is
    right on the target without this package. Only wrong numbers and crashes are then fixed. If one would remain,
    nothing is written, and `AuditError` says why. The other arguments are those of `audit`.
    """
    from placement_audit.fixes.fixer import fixed_copy
    from placement_audit.fixes.model_files import restore_optimizer
    from placement_audit.fixes.shipping import fixed_and_saved
    from placement_audit.rewrites.proposal import Situation

    resolved = _resolved(target)
    original = model
    if isinstance(model, str | os.PathLike):
        original = load(model)
        if loss := restore_optimizer(original, model, allow_changes):
            warnings.warn(loss, stacklevel=2)
    if not is_a(original, "Model"):
        raise AuditError(
            f"fix needs a Keras model or the path of a .keras or .h5 file, not a {type(original).__name__}: "
            "for anything else, `audit` gives advice."
        )
    step = step or ("train" if adapter_for(original).is_compiled(original) else "predict")

    def reaudit(candidate: Any) -> Report:
        return audit(candidate, *inputs, batch_size=batch_size, target=resolved, step=step)

    case = Situation(original, inputs, batch_size, step, resolved, reaudit, enabled() is not None)
    if save_as is None:
        return fixed_copy(case, allow_changes)
    return fixed_and_saved(case, allow_changes, Path(save_as), None if original is model else Path(model))

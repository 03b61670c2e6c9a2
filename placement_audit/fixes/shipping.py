"""Write a fixed model, whole or not at all; for `save_as`, so that it is right in a process without this package."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from placement_audit.compat import objects, optimizers
from placement_audit.compat.frames import as_audit_error, describe
from placement_audit.compat.keras import adapter_for
from placement_audit.compat.layers import descendants
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Model
from placement_audit.errors import AuditError
from placement_audit.fixes.cpu_run import load_back
from placement_audit.fixes.fixer import Fixed, fixed_copy
from placement_audit.fixes.model_files import check_destination, check_folder, steps_taken
from placement_audit.fixes.verifier import is_new
from placement_audit.graph.trace import Step
from placement_audit.predict import pipeline
from placement_audit.report.model import Finding, Report
from placement_audit.rewrites.proposal import Situation, is_grave
from placement_audit.support import files, phrases
from placement_audit.targets import Target
from placement_audit.tracing import trace_as_loaded
from placement_audit.tracing.emulation import as_this_machine


def fixed_and_saved(case: Situation, allow_changes: bool, destination: Path, source: Path | None) -> Fixed:
    """Mend what would be wrong or crash, and nothing that is merely slow: the file may go to any machine."""
    is_keras_file = destination.suffix == ".keras"
    (check_destination if is_keras_file else check_folder)(destination, source)

    def as_loaded(model: Model, step: Step) -> Report:
        return pipeline.predict(trace_as_loaded(model, case.inputs, case.batch_size, step, case.target), case.target)

    def mended(model: Model, step: Step) -> Fixed:
        def harms(candidate: Model) -> Report:
            return _harms(as_loaded(candidate, step), step)

        result = fixed_copy(Situation(model, case.inputs, case.batch_size, step, case.target, harms), allow_changes)
        _refuse_if_harmed(result.report, destination, dict(result.unfixed))
        return result

    result = mended(case.model, "predict")
    if is_keras_file and adapter_for(case.model).is_compiled(case.model):  # whoever loads it can train it further
        trained = mended(result.model, "train")
        result = dataclasses.replace(trained, applied=(*result.applied, *trained.applied))
    if not is_keras_file:
        _export(result.model, destination, case.target)
    elif result.needs_package:
        raise AuditError(
            f"{destination} was not written: Keras's own layers cannot hold this model's fixes, since loading runs "
            "code of yours that undoes them, or an earlier fix needs placement-audit. Give a folder's name, for a "
            "SavedModel; or save it as it is, and call enable_rewrites() wherever it is loaded."
        )
    else:
        save_fixed(result, destination)
    return dataclasses.replace(result, report=as_loaded(result.model, "predict"), needs_package=False)


def _harms(report: Report, step: Step) -> Report:
    """Training that crashes says so itself, and is no reason to withhold a model."""
    findings = tuple(filter(is_grave, report.findings)) if step == "predict" else report.wrong_numbers
    return dataclasses.replace(report, findings=findings)


def _refuse_if_harmed(harms: Report, destination: Path, reasons: dict[Finding, str]) -> None:
    for finding in harms.findings:
        where = f" ({phrases.place(finding.source)})" if finding.source else ""
        reason = reasons.get(finding, "No plain Keras model avoids that: call enable_rewrites() wherever it is loaded.")
        raise AuditError(f"{destination} was not written. {finding.message}{where}. {reason}")
    if not harms.judged:
        raise AuditError(f"{destination} was not written: the model cannot be judged. {' '.join(harms.unchecked[:1])}")


def _export(model: Any, folder: Path, target: Target) -> None:
    """Nothing reaches the folder until the export has been loaded and audited. Other files in it stay."""
    with tempfile.TemporaryDirectory() as scratch, as_audit_error(f"export the fixed model to {folder}"):
        with as_this_machine(), contextlib.redirect_stdout(io.StringIO()):  # Keras prints the scratch folder's name
            model.export(scratch)
            loaded = tf.saved_model.load(scratch)
        report = pipeline.predict(trace_as_loaded(loaded, (), None, None, target), target)
        _refuse_if_harmed(_harms(report, "predict"), folder, {})
        files.copy_into(Path(scratch), folder)


def save_fixed(
    result: Fixed, out_path: str | os.PathLike[str], input_path: str | os.PathLike[str] | None = None
) -> None:
    """Write the model whole or not at all: the file must load, with the same weights, and still be fixed."""
    check_destination(out_path, input_path)
    with files.replacing(out_path) as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with as_audit_error(f"save the fixed model as {out_path}"):
            result.model.save(str(scratch))
        try:
            loaded = load_back(result.model, scratch)
        except Exception as error:
            raise AuditError(
                f"The fixed model does not load once saved, so it was not written: {describe(_first_cause(error))} "
                "A class of your own needs get_config and from_config to load; `fix(model)` in Python needs no file."
            ) from error
        _check_loaded(result, loaded)


def _first_cause(error: BaseException) -> BaseException:
    """Keras wraps it again for each layer on the way out, and prints that layer's whole config."""
    while (earlier := error.__cause__ or error.__context__) is not None:
        error = earlier
    return error


def _stored_values(model: Model) -> list[bytes]:
    """The weights as a file holds them, which for LoRA is merged into the kernels."""
    values: list[bytes] = []
    for layer in descendants(model):
        store: dict[str, Any] = {}
        layer.save_own_variables(store)
        values += (np.asarray(value).tobytes() for value in store.values())
    return sorted(values)


def _optimizer_state(model: Model) -> tuple[int, list[bytes]]:
    if not (steps := steps_taken(model)):
        return 0, []
    optimizer = optimizers.unwrapped(model.optimizer)
    slots = (slot for weight in model.trainable_variables for slot in optimizers.slots_of(optimizer, weight).values())
    return steps, sorted(slot.numpy().tobytes() for slot in slots)


def _check_loaded(result: Fixed, loaded: Any) -> None:
    if _stored_values(result.model) != _stored_values(loaded):
        raise AuditError("The fixed model has other weights after saving and loading, so it was not written.")
    if _optimizer_state(result.model) != _optimizer_state(loaded):
        raise AuditError(
            "This Keras does not bring the optimizer's state back from a .keras file, so nothing was written. "
            "To keep it, call `fix` in Python and save the model as .h5; to drop it, compile the model again first."
        )
    if adapter_for(loaded).major == 3:  # Keras 3 saves the resolved `jit_compile`
        objects.mark_jit_as_explicit(loaded)
    keras, reaudit = adapter_for(loaded), result._reaudit  # noqa: SLF001  (it is private from users alone)
    if keras.is_compiled(loaded) == keras.is_compiled(result.model):
        for finding in reaudit(loaded).findings:
            # Keras forgets use_cudnn=False, for one.
            if (is_grave(finding) or finding.code == "cpu-fallback") and is_new(finding, result.report):
                raise AuditError(
                    f"The fix does not survive saving and loading ({finding.message}), so nothing was written."
                )

"""Write a fixed model to a file, once it is shown to load."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from placement_audit import files
from placement_audit.compat.types import Model
from placement_audit.errors import AuditError

if TYPE_CHECKING:
    from placement_audit.fixer import Fixed


def check_destination(out_path: str | os.PathLike[str], input_path: str | os.PathLike[str] | None = None) -> None:
    """Refuse a path that `save_fixed` would refuse, before the work is done."""
    out = Path(out_path)
    if out.suffix != ".keras":
        raise AuditError(f"The fixed model is saved as a .keras file, so {out} must end in .keras.")
    if input_path is not None and out.exists() and Path(input_path).exists() and out.samefile(input_path):
        raise AuditError(f"{out} is the input, which is never overwritten: give another name.")
    if out.exists() and not out.is_file():
        raise AuditError(f"Cannot write {out}: it is not a regular file.")
    if not out.resolve().parent.is_dir():
        raise AuditError(f"Cannot write {out}: its folder does not exist.")
    if out.resolve().suffix != ".keras":
        raise AuditError(f"Cannot write {out}: it links to a file that does not end in .keras.")
    files.writable_path(str(out))


def save_fixed(
    result: Fixed, out_path: str | os.PathLike[str], input_path: str | os.PathLike[str] | None = None
) -> None:
    """Write the model whole or not at all: the file must load, with the same weights, and still be fixed."""
    check_destination(out_path, input_path)
    from placement_audit.rewrites.verify.round_trip import load_back
    from placement_audit.user_errors import as_audit_error, describe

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


def loads_uncompiled(model: Model) -> bool:
    """Whether this Keras loads the model's file only with `compile=False`."""
    from placement_audit.rewrites.verify import round_trip

    return round_trip.loads_uncompiled(model)


def _stored_values(model: Model) -> list[bytes]:
    """The weights as a file holds them, which for LoRA is merged into the kernels."""
    import numpy as np

    from placement_audit.compat.layers import descendants

    values: list[bytes] = []
    for layer in descendants(model):
        store: dict[str, Any] = {}
        layer.save_own_variables(store)
        values += (np.asarray(value).tobytes() for value in store.values())
    return sorted(values)


def _check_loaded(result: Fixed, loaded: Any) -> None:
    from placement_audit.compat import model_editing
    from placement_audit.compat.keras import adapter_for
    from placement_audit.rewrites.verify.verifier import is_new

    if _stored_values(result.model) != _stored_values(loaded):
        raise AuditError("The fixed model has other weights after saving and loading, so it was not written.")
    if adapter_for(loaded).major == 3:  # Keras 3 saves the resolved `jit_compile`
        model_editing.mark_jit_as_explicit(loaded)
    keras, reaudit = adapter_for(loaded), result._reaudit  # noqa: SLF001  (it is private from users alone)
    if reaudit is not None and keras.is_compiled(loaded) == keras.is_compiled(result.model):
        for finding in reaudit(loaded).findings:
            is_wrong = finding.consequence == "wrong-numbers"  # as when Keras forgets use_cudnn=False
            is_harm = is_wrong or finding.severity == "error" or finding.code == "cpu-fallback"
            if is_harm and is_new(finding, result.report):
                raise AuditError(
                    f"The fix does not survive saving and loading ({finding.message}), so nothing was written."
                )

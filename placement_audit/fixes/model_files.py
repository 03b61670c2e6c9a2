"""Look at the files that `fix` reads and writes, before the long work starts. Importing this loads no TensorFlow."""

from __future__ import annotations

import contextlib
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from placement_audit.compat.keras import adapter_for
from placement_audit.compat.types import Model, is_a
from placement_audit.errors import AuditError
from placement_audit.support import files

_WEIGHTS = "model.weights.h5"  # in a .keras file
_OTHER_FORMATS = (".h5", ".hdf5", ".tflite", ".onnx", ".pb", ".zip")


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


def check_folder(folder: Path, source: Path | None) -> None:
    """The same for a SavedModel."""
    if source is not None and folder.exists() and folder.samefile(source):
        raise AuditError(f"{folder} is the input, which is never overwritten: give another name.")
    if folder.suffix in _OTHER_FORMATS:
        raise AuditError(f"save_as takes a name that ends in .keras, or a folder for a SavedModel, not {folder}.")
    if not folder.resolve().parent.is_dir():
        raise AuditError(f"Cannot write {folder}: its parent folder does not exist.")
    if folder.exists() and not folder.is_dir():
        raise AuditError(f"Cannot write a SavedModel to {folder}: it is a file.")
    if not os.access(folder if folder.exists() else folder.resolve().parent, os.W_OK):
        raise AuditError(f"Cannot write {folder}: permission denied.")


def steps_taken(model: Model) -> int:
    from placement_audit.compat import optimizers

    optimizer = optimizers.unwrapped(getattr(model, "optimizer", None))
    return 0 if optimizer is None or isinstance(optimizer, str) else optimizers.steps_taken(optimizer)


def restore_optimizer(model: Any, path: str | os.PathLike[str], allow_changes: bool) -> str | None:
    """Give a model that was just loaded the optimizer's state that its file holds, where Keras has dropped it.

    If that cannot be done it raises or, with `allow_changes`, returns a sentence that the user must be shown.
    """
    from placement_audit.compat import optimizers

    if not is_a(model, "Model") or steps_taken(model):
        return None
    with _stored_optimizer(Path(path)) as stored:
        if not stored or not _has_counted(stored):
            return None
        with contextlib.suppress(KeyError, ValueError, AttributeError):  # it has no list, or another shape
            values = [stored[name][()] for name in stored.attrs["weight_names"]]
            restored: Any = optimizers.fresh_copy(model.optimizer)
            optimizers.build_optimizer(restored, model.trainable_variables)
            restored.set_weights(values)
            adapter_for(model).set_optimizer(model, restored)
            return None
    loss = f"This Keras cannot load the optimizer's state in {path}, so the fixed model"
    if not allow_changes:
        raise AuditError(f"{loss} would lose it: --allow-changes, or allow_changes=True, accepts that.")
    return f"{loss} starts with a fresh optimizer."


@contextlib.contextmanager
def _stored_optimizer(path: Path) -> Iterator[Any]:
    """The optimizer's group in a Keras file of any format, or None."""
    import h5py

    with contextlib.ExitStack() as opened:
        source: Any = path / _WEIGHTS if path.is_dir() else path
        if zipfile.is_zipfile(path) and not h5py.is_hdf5(path):
            source = zipfile.Path(opened.enter_context(zipfile.ZipFile(path)), _WEIGHTS)
        file = opened.enter_context(h5py.File(opened.enter_context(source.open("rb")))) if source.exists() else {}
        yield file.get("optimizer_weights") or file.get("optimizer")


def _has_counted(stored: Any) -> bool:
    """Whether a step count in this part of a file is above 0."""
    if hasattr(stored, "values"):
        return any(map(_has_counted, stored.values()))
    return bool(stored.shape == () and stored.dtype.kind in "iu" and stored[()])

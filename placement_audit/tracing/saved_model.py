"""Open a saved model, or say in one sentence why it cannot be opened; and see the models that a program saves."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import re
import sys
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from placement_audit.compat.errors import LEGACY_OPTIMIZER_LOADING, is_legacy_loading_fault
from placement_audit.compat.frames import as_audit_error, callers, describe, owner_of
from placement_audit.compat.keras import (
    JIT_IS_EXPLICIT,
    Keras,
    adapter,
    adapter_for,
    for_each_keras,
    keras_of,
    major_of,
)
from placement_audit.compat.layers import children
from placement_audit.compat.patch import assigned, patch, patched
from placement_audit.compat.types import KERAS_PACKAGES, Config, Model, is_stock
from placement_audit.errors import AuditError

MAX_CONFIG_BYTES = 256 * 2**20  # bytes of JSON that describe the layers; ResNet50's is 0.2 MB
_HDF5 = b"\x89HDF\r\n\x1a\n"
_SHORT_LOSSES = ("mse", "mae", "mape", "msle")  # Keras 3 writes these names to .h5 files, and cannot read them back
_UNKNOWN_OBJECT = re.compile(
    r"Could not locate (?:class|function) '(\w+)'"
    r"|Unknown (?:[\w ]+): '?([\w>.]+)|Cannot deserialize object of type `(\w+)`"
)
_NEEDS_UNSAFE = (
    "holds Python code (a Lambda layer), which loading would run: if you trust it, pass --unsafe, "
    "or load it yourself and audit the model."
)
_WEIGHTS_ONLY = "holds weights alone: build the model in a function, and audit that (file.py:function)."


def require_tensorflow_backend(keras: Any) -> None:
    backend = keras.backend.backend()
    if backend != "tensorflow":
        raise AuditError(
            f"Keras is on its {backend} backend, which has no TensorFlow graph: set KERAS_BACKEND=tensorflow."
        )


def load(path: str | os.PathLike[str], unsafe: bool = False, custom_objects: dict[str, Any] | None = None) -> Any:
    """A Keras model, or the object in a SavedModel. Unless `unsafe`, no code in the file is run."""
    file = Path(path)
    try:
        kind, saved_with = _identify(file, unsafe)
    except OSError as error:
        raise AuditError(f"Cannot read {path}: {error.strerror or error}.") from error
    from placement_audit.compat.tensorflow import tf

    try:
        if kind == "saved model" and not (unsafe and (file / "keras_metadata.pb").exists() and _installed_keras(2)):
            return tf.saved_model.load(str(file if file.is_dir() else file.parent))
        keras = _keras_for(saved_with, file)
        require_tensorflow_backend(keras.api)
        importlib.import_module("placement_audit.rewrites")  # registers the layers that `fix` saves
        model = _load_keras_model(keras, str(file), custom_objects or {}, safe=not unsafe, is_hdf5=kind == "hdf5")
        vars(model)[JIT_IS_EXPLICIT] = True  # a file holds the resolved `jit_compile`, and loads so on the target too
        return model
    except AuditError:
        raise
    except Exception as error:
        raise AuditError(_why_not(file, error)) from error


def _load_keras_model(keras: Keras, path: str, custom_objects: Config, *, safe: bool, is_hdf5: bool) -> Any:
    """`keras.models.load_model`, with workarounds for the files that this Keras writes and cannot read."""
    is_keras_3_hdf5 = is_hdf5 and keras.major == 3
    known = {name: keras.api.losses.get(name) for name in _SHORT_LOSSES if is_keras_3_hdf5} | custom_objects
    with patched(keras.Model, "compile_from_config", _compile_from_config):
        model = keras.api.models.load_model(path, known or None, safe_mode=safe)
    if is_keras_3_hdf5 and getattr(model, "optimizer", None) is not None:
        # Keras can leave it built for no variables, and then refuses to train.
        model.optimizer = model.optimizer.from_config(model.optimizer.get_config())
    return model


def _compile_from_config(original: Callable[[Model, Config], None], model: Model, config: Config) -> None:
    try:
        original(model, config)
    except AttributeError as error:
        if not is_legacy_loading_fault(error):
            raise
        # The model is compiled by now, and only the optimizer's state is left to restore.
        warnings.warn(f"The optimizer was loaded without its state. {LEGACY_OPTIMIZER_LOADING}", stacklevel=1)


@contextlib.contextmanager
def unsaved_arguments_lost(subject: object) -> Iterator[None]:
    """For a block, undo `use_cudnn=False` in the layers that loading makes from a config: Keras 3 leaves it out."""
    pending: list[Any] = [subject] if keras_of(subject) else []
    with contextlib.ExitStack() as stack:
        for layer in (each for each in pending if is_stock(type(each))):
            pending += children(layer)
            if getattr(layer, "use_cudnn", None) is False and "use_cudnn" not in layer.get_config():
                stack.enter_context(assigned(layer, "use_cudnn", "auto"))
        yield


def watching_saves(listener: Callable[[Any, tuple[Any, ...], str], None]) -> contextlib.ExitStack:
    """Until the result is closed, call `listener(subject, inputs, path)` for what the program has saved or exported.

    The subject is a Keras model, or each signature of a SavedModel. The inputs are a guess, for a model that does not
    know its own. What this package or TFLite's converter saves for its own use is left out.
    """
    from placement_audit.compat import tf_functions

    stack = contextlib.ExitStack()

    def tell(subject: Any, inputs: tuple[Any, ...], path: object) -> None:
        if isinstance(path, str | os.PathLike) and not _saves_for_own_use():
            listener(subject, inputs, os.fspath(path))

    def save(original: Callable[..., Any], model: Any, filepath: object, *args: Any, **kwargs: Any) -> Any:
        result = original(model, filepath, *args, **kwargs)
        tell(model, adapter_for(model).guessed_inputs(model), filepath)
        return result

    def attach(keras: Keras) -> None:
        for module, name in keras.model_savers():
            stack.enter_context(patch(module, name, save))

    stack.enter_context(for_each_keras(attach))
    stack.enter_context(tf_functions.after_each_export(lambda signature, path: tell(signature, (), path)))
    return stack


def _saves_for_own_use() -> bool:
    """This package saves to verify a fix, and Keras 2 to pickle a model."""
    for frame in callers():
        file = frame.f_code.co_filename.replace("\\", "/")
        if owner_of(file) != "framework":
            return False
        if any(part in file for part in ("/placement_audit/fixes/", "/lite/", "/saving/pickle_utils")):
            return True
    return False


def import_custom_objects(modules: Iterable[str]) -> dict[str, Any]:
    """What these modules or files define, by name, so that their layers need not have been registered with Keras."""
    defined: dict[str, Any] = {}
    for name in modules:
        is_file = name.endswith(".py")
        sys.path.insert(0, str(Path(name).resolve().parent if is_file else Path.cwd()))
        with as_audit_error(f"import {name}"):
            module = importlib.import_module(Path(name).stem if is_file else name)
        defined.update((key, value) for key, value in vars(module).items() if callable(value))
    return defined


def _identify(file: Path, unsafe: bool) -> tuple[str, int | None]:
    """The format, and the major release of the Keras that wrote it. Needs no TensorFlow, so it refuses quickly."""
    if file.is_dir() or file.name == "saved_model.pb":
        folder = file if file.is_dir() else file.parent
        if (folder / "config.json").is_file() and (folder / "metadata.json").is_file():
            return "keras", 3
        if not any((folder / name).is_file() for name in ("saved_model.pb", "saved_model.pbtxt")):
            raise AuditError(f"{file} is not a SavedModel: it has no saved_model.pb.")
        return "saved model", 2
    if file.exists() and not file.is_file():
        raise AuditError(f"{file} is not a regular file.")
    with file.open("rb") as stream:
        start = stream.read(8)
    if not start:
        raise AuditError(f"{file} is empty.")
    if start == _HDF5:
        return "hdf5", _inspect_hdf5(file, unsafe)
    if start.startswith(b"PK"):
        return "keras", _inspect_archive(file)
    if file.suffix in (".index", ".ckpt") or ".data-0" in file.name:
        raise AuditError(f"{file} {_WEIGHTS_ONLY}")
    raise AuditError(f"{file} is not a model: expected a .keras or .h5 file, a SavedModel, or a Python script.")


def _inspect_archive(file: Path) -> int | None:
    try:
        with zipfile.ZipFile(file) as archive:
            if "config.json" not in archive.namelist():
                raise AuditError(f"{file} is a zip archive with no Keras model in it.")
            if max(archive.getinfo(name).file_size for name in ("config.json", "metadata.json")) > MAX_CONFIG_BYTES:
                raise AuditError(f"{file} describes its layers in more than {MAX_CONFIG_BYTES >> 20} MB, the limit.")
            version = json.loads(archive.read("metadata.json"))["keras_version"]
    except AuditError:
        raise
    except Exception as error:  # a damaged archive fails in zipfile, zlib or json, each in many ways
        raise AuditError(f"{file} is damaged or cut short: {error}.") from error
    if file.suffix != ".keras":
        raise AuditError(f"{file} is a Keras archive, which Keras opens only under a name that ends in .keras.")
    return _major(version)


def _inspect_hdf5(file: Path, unsafe: bool) -> int | None:
    try:
        import h5py
    except ImportError:
        importlib.import_module("placement_audit.compat.tensorflow")  # says what to install; TensorFlow brings h5py
        raise AuditError(f"Reading {file} needs h5py: pip install h5py.") from None
    try:
        with h5py.File(file, "r") as stored:
            config, version = stored.attrs.get("model_config"), stored.attrs.get("keras_version")
    except (OSError, KeyError, RuntimeError) as error:
        raise AuditError(f"{file} is damaged or cut short: {error}.") from error
    if config is None:
        raise AuditError(f"{file} {_WEIGHTS_ONLY}")
    # Most releases of Keras ignore safe mode for this format.
    if not unsafe and any(item["class_name"] in ("Lambda", "__lambda__") for item in _objects_in(config, file)):
        raise AuditError(f"{file} {_NEEDS_UNSAFE}")
    return _major(version)


def _objects_in(config: str | bytes, file: Path) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    try:
        json.loads(config, object_hook=found.append)
    except (ValueError, TypeError, RecursionError) as error:
        raise AuditError(f"{file} is damaged: its description of the model is not JSON.") from error
    return [item for item in found if "class_name" in item]


def _major(version: object) -> int | None:
    first = (version.decode() if isinstance(version, bytes) else str(version)).partition(".")[0]
    return int(first) if first.isdigit() else None


def _installed_keras(major: int) -> Keras | None:
    for package in KERAS_PACKAGES:
        with contextlib.suppress(ImportError):
            if major_of(importlib.import_module(package)) == major:
                return adapter(package)
    return None


def _keras_for(major: int | None, file: Path) -> Keras:
    """The Keras that wrote the file if it is installed, since that is the one that the model trains with."""
    keras = _installed_keras(major or 3) or (major != 3 and (_installed_keras(3) or _installed_keras(2)))
    if not keras:
        raise AuditError(f"{file} was saved with Keras 3, which needs TensorFlow 2.16 or later.")
    return keras


def _custom_classes(archive_path: Path) -> list[str]:
    with zipfile.ZipFile(archive_path) as archive:
        objects = _objects_in(archive.read("config.json"), archive_path)
    custom = [item for item in objects if not str(item.get("module") or "keras").startswith(("keras", "tf_keras"))]
    return [str(item["class_name"]) for item in custom]


def _why_not(path: Path, error: Exception) -> str:
    text = str(error)
    if "safe_mode" in text:
        return f"{path} {_NEEDS_UNSAFE}"
    unknown = ["".join(groups).rstrip(".") for groups in _UNKNOWN_OBJECT.findall(text)]
    # Keras 2 puts the name where the class should be, and early Keras 3 names only the outermost model.
    if not unknown and re.search(r"'str'|ould not (be )?deserialize", text) and zipfile.is_zipfile(path):
        unknown = _custom_classes(path)
    if unknown:
        name = unknown[-1]
        return (
            f'{path} needs the custom object "{name}": import the module that defines it (--import MODULE), '
            "or load the model with custom_objects in a function and audit that (file.py:function)."
        )
    return f"Cannot load {path}: {describe(error)}"

"""Find the adapter for the Keras that an object belongs to. Importing this loads no TensorFlow."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from types import ModuleType

from placement_audit.compat.keras_base import JIT_IS_EXPLICIT, Keras
from placement_audit.compat.patch import ImportWatcher
from placement_audit.compat.types import KERAS_PACKAGES
from placement_audit.errors import AuditError

__all__ = ["JIT_IS_EXPLICIT", "Keras"]


def keras_of(item: object) -> Keras | None:
    """The Keras of which `item` is a layer or model. None for anything else."""
    return next((keras for keras in loaded_kerases() if isinstance(item, keras.Layer)), None)


def adapter_for(item: object) -> Keras:
    """The Keras of a layer, optimizer or other Keras object. It need not be `tf.keras`."""
    for cls in type(item).__mro__:
        if (package := cls.__module__.partition(".")[0]) in KERAS_PACKAGES:
            return adapter(package)
    raise AuditError(f"Expected a Keras object, not a {type(item).__name__}.")


def loaded_kerases() -> list[Keras]:
    return [adapter(name) for name in KERAS_PACKAGES if hasattr(sys.modules.get(name), "Model")]


def for_each_keras(attach: Callable[[Keras], object]) -> contextlib.AbstractContextManager[None]:
    """Call `attach` once for each Keras: now for those that are loaded, and inside the block for the others."""
    once = functools.cache(attach)

    def attach_to_loaded() -> None:
        for keras in loaded_kerases():
            once(keras)

    attach_to_loaded()
    return ImportWatcher(KERAS_PACKAGES, attach_to_loaded)


def major_of(package: ModuleType) -> int:
    """Whether `keras`, `tf_keras` or `tf.keras` is Keras 2 or Keras 3."""
    return 3 if hasattr(package, "ops") else 2


@functools.cache
def adapter(package: str) -> Keras:
    """The adapter for "keras" or "tf_keras", which must have been imported."""
    from placement_audit.compat.keras2 import Keras2
    from placement_audit.compat.keras3 import Keras3

    return Keras3(package) if major_of(sys.modules[package]) == 3 else Keras2(package)

"""Save a model and load it back."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from placement_audit.compat import quirks
from placement_audit.compat.classes import is_stock
from placement_audit.compat.keras import adapter_for
from placement_audit.compat.layers import descendants
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Model
from placement_audit.rewrites import saved
from placement_audit.rewrites.model.copy import copy_model
from placement_audit.rewrites.verify.run import Array, as_tensors, on_cpu
from placement_audit.rewrites.verify.shared_state import sparing_globals
from placement_audit.tracing.isolation.context import restoring_state
from placement_audit.tracing.isolation.object_state import Snapshot
from placement_audit.tracing.isolation.optimizer_slots import optimizer_name


def loads_uncompiled(model: Model) -> bool:
    """Keras 2.13 and 2.14 cannot load a legacy optimizer from a .keras file, whoever saved it."""
    is_legacy = (optimizer_name(getattr(model, "optimizer", None)) or "").startswith("legacy.")
    return is_legacy and quirks.legacy_optimizers_fail_to_load()


def load_back(model: Model, path: Path) -> Any:
    """The classes and code in the file are those of a model that is already in this process."""
    keras, reachable = adapter_for(model).api, Snapshot()
    reachable.add(model)
    layers = [saved.real_class(layer) for layer in descendants(model)]
    code = [*reachable.users_code(), *(cls for cls in layers if not is_stock(cls))]
    own = {keras.utils.get_registered_name(each): each for each in code}
    return keras.models.load_model(str(path), custom_objects=own, safe_mode=False, compile=not loads_uncompiled(model))


def outputs_before_and_after_loading(model: Model, x: Any) -> tuple[list[Array], list[Array]]:
    """Both from eager calls on the CPU. Loading draws initial weights, so the seeds are put back."""
    copy = copy_model(model, on_cpu=True)
    with tempfile.TemporaryDirectory() as folder, restoring_state(), on_cpu(copy), sparing_globals(model):
        path = Path(folder, "model.keras")
        copy.save(str(path))
        loaded = load_back(copy, path)
        with on_cpu(loaded):
            return _outputs(copy, x), _outputs(loaded, x)


def _outputs(model: Model, x: Any) -> list[Array]:
    parts = tf.nest.flatten(model(as_tensors(x), training=False), expand_composites=True)
    return [part.numpy() for part in parts if tf.is_tensor(part)]

"""Compute in float32 where the target has no float64 kernels.

Before: `Dense(8, dtype="float64")`. After: the same model with every float64 weight, input and policy in float32.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from placement_audit.compat.devices import is_eager_tensor
from placement_audit.compat.keras import adapter_for
from placement_audit.compat.layers import children, descendants, own_weights
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Model, is_stock
from placement_audit.rewrites import proposal, saved
from placement_audit.rewrites.editor import ModelEditor
from placement_audit.rewrites.proposal import Proposal, Situation


def to_float32(model: Model) -> Any:
    """A copy of the model with float32 wherever it has float64."""
    editor = ModelEditor(model, convert=_narrow)
    for layer in descendants(editor.model):
        # A layer of the user's may ask for float64 in its code, which runs again on loading.
        has_state = children(layer) or own_weights(layer)
        if has_state and not is_stock(saved.real_class(layer)) and not saved.is_rebuilt_by_code(editor.model, layer):
            saved.remember(editor.model, layer, "float32")
    return editor.finished()


def propose(case: Situation) -> Iterator[Proposal]:
    findings = list(filter(case.involves_float64, case.findings(*proposal.MISPLACED)))
    if not findings:
        return
    detail = "Weights are rounded to about 7 digits."
    if adapter_for(case.model).api.backend.floatx() == "float64":
        detail += ' Remove `set_floatx("float64")` too, or new layers and losses will use float64 again.'
    snippet = proposal.rewrite_call("to_float32", case.model)
    yield Proposal("compute in float32 in place of float64", snippet, findings, detail)


def _narrow(value: object) -> Any:
    if isinstance(value, str):
        return "float32" if value == "float64" else value
    if value is tf.float64:
        return tf.float32
    if isinstance(value, tf.TensorSpec) and value.dtype == tf.float64:
        return tf.TensorSpec(value.shape, tf.float32, value.name)
    if is_eager_tensor(value) and value.dtype == tf.float64:
        return tf.constant(value.numpy().astype(np.float32))
    return value

"""Make up the results of a step that is not run."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Nest, Spec
from placement_audit.program.steps.auditor import Audited
from placement_audit.program.steps.state import running

_HIGHER_IS_BETTER = re.compile(
    r"acc|auc|precision|recall|score|iou|f1|fbeta|fmeasure|dice|sensitivity|specificity|psnr"
)
_LACKS_A_DEVICE = re.compile(
    r"No OpKernel|No registered|Could not find device|Cannot assign a device|registered platform"
)


def tensors(specs: Nest, rows: int = 1) -> Nest:
    """Tensors that fit the specs. Floats are positive, and sum to 1 along the last axis, as probabilities must."""

    def make(spec: Spec) -> Any:
        if not isinstance(spec, tf.TensorSpec | tf.RaggedTensorSpec | tf.SparseTensorSpec):
            return None
        known = spec.shape.as_list() if spec.shape.rank is not None else []
        shape = [size if size is not None else 1 if axis else rows for axis, size in enumerate(known)]
        if spec.dtype in (tf.resource, tf.variant):
            return None
        is_real = spec.dtype.is_floating
        value = tf.fill(shape, 1 / max(shape[-1], 2) if shape else 0.5) if is_real else None
        dense = (
            tf.cast(value, spec.dtype)
            if is_real
            else (tf.ones if spec.dtype.is_integer else tf.zeros)(shape, spec.dtype)
        )
        if isinstance(spec, tf.RaggedTensorSpec):
            return tf.RaggedTensor.from_tensor(dense, ragged_rank=spec.ragged_rank)
        return tf.sparse.from_dense(dense) if isinstance(spec, tf.SparseTensorSpec) else dense

    with running():
        return tf.nest.map_structure(make, specs)


def run_if_possible(audited: Audited, run: Callable[[], Any], made_up: Callable[[], Any]) -> Any:
    """Really run a step that does not train, unless it was traced for a GPU that is not here, or would crash on it."""
    if audited.can_run and not audited.trains:
        try:
            with running():
                return run()
        except tf.errors.OpError as error:
            if audited.outputs is None or not _LACKS_A_DEVICE.search(error.message):
                raise
            audited.can_run = False
    return made_up()


def logs(specs: Nest, progress: float) -> dict[str, Any]:
    """What Keras would log when `progress`, from 0 to 1, of the training is done."""
    named = specs if isinstance(specs, dict) else {"loss": tf.TensorSpec([])}
    shapes = {name: getattr(getattr(spec, "shape", None), "dims", None) for name, spec in named.items()}
    values = {name: float(metric(name, progress)) for name in sorted(named, key=lambda name: name != "loss")}
    return {
        name: np.full([size.value or 1 for size in shape], value, "float32") if (shape := shapes[name]) else value
        for name, value in values.items()
    }


def metric(name: str, progress: Any) -> Any:
    """A value that improves all along, so that the best checkpoint is the last and nothing stops early."""
    improves_upwards = _HIGHER_IS_BETTER.search(name.lower()) and "loss" not in name
    return 0.5 + 0.4 * progress if improves_upwards else 1.0 - 0.8 * progress

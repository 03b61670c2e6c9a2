"""Run a model's outputs and gradients on both sides, and find where they part."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from placement_audit.compat.layers import named_layers
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Model
from placement_audit.errors import AuditError
from placement_audit.numerics import has_signal
from placement_audit.progress import Progress
from placement_audit.runtime.compare.differences import Probe, ToleranceCheck, Values
from placement_audit.runtime.compare.layer_probes import Probed, probe
from placement_audit.runtime.compare.records import Difference, Divergence
from placement_audit.runtime.compare.sides import Side
from placement_audit.runtime.worker.graph_edits import keeping_outputs
from placement_audit.runtime.worker.protocol import Failure
from placement_audit.targets import Target
from placement_audit.tracing import trace
from placement_audit.tracing.samples import Sample

COMPARED_ROWS = 8


class Numbers(NamedTuple):
    differences: tuple[Difference, ...] = ()
    divergence: Divergence | None = None
    failure: str | None = None
    unchecked: tuple[str, ...] = ()
    bytes_per_row: float = 0

    @property
    def agrees(self) -> bool:
        return self.divergence is None and self.failure is None


class NumberCheck:
    """Runs the model on the CPU once, and compares any number of runs on the GPU with that."""

    def __init__(self, model: Model, sample: Sample, cpu: Side, machine: Target, show: Progress) -> None:
        self.model, self.batch, self._show = model, sample.batch(COMPARED_ROWS), show
        show("outputs and gradients on the CPU")
        if not model.built:
            trace(model, self.batch[:1], step="predict", target=machine)  # builds it, as its first call would
        probed = probe(model, self.batch, cpu)
        reference = _values(cpu, probed)
        if isinstance(reference, Failure):
            raise AuditError(f'"{model.name}" does not run on the CPU in a process of its own ({reference.headline}).')
        if not any(has_signal(reference[result]) for result in probed.results):
            raise AuditError(
                f'On these inputs, "{model.name}" gives only zeros or NaN, which show nothing: pass others.'
            )
        rounds_inputs = machine.is_cuda_build and tf.config.experimental.tensor_float_32_execution_enabled()
        self._check = ToleranceCheck(reference, tensor_float_32=rounds_inputs)

    def against(self, gpu: Side, *, locate: bool = True) -> Numbers:
        """Without `locate`, a divergence that shows only where layers are fused is not traced to its layer."""
        check, probed = self._check, probe(self.model, self.batch, gpu)
        found = _values(gpu, probed)
        if isinstance(found, Failure):
            return Numbers(failure=found.headline)
        errors = check.errors(found)
        first = check.first_to_diverge(errors)
        if first is None or first.kind == "gradient":
            errors |= self._errors_when_fused(gpu, probed, locate)
            first = check.first_to_diverge(errors)
        classes = {label: type(layer).__name__ for label, layer in named_layers(self.model).items()}
        return Numbers(
            differences=check.by_layer(errors, classes),
            divergence=first and Divergence(first.layer, first.kind, errors[first]),
            unchecked=probed.unchecked,
            bytes_per_row=_activation_bytes(check.reference) / COMPARED_ROWS,
        )

    def _errors_when_fused(self, gpu: Side, probed: Probed, locate: bool) -> dict[Probe, float]:
        """The errors of the model as it is; if it diverges, also those of the first layer that does so alone.

        Returning every layer's output keeps a plugin from fusing layers, and so hides the faults of its fusions.
        """
        check = self._check

        def errors_alone(probes: Sequence[Probe]) -> dict[Probe, float]:
            found = _values(gpu, probed, probes)
            return dict.fromkeys(probes, np.inf) if isinstance(found, Failure) else check.errors(found)

        whole = errors_alone(probed.results)
        if check.first_to_diverge(whole) is None:
            return {}
        if locate:
            self._show("looking for the first layer that diverges")
            for each in (each for each in check.reference if each.kind == "output" and each in probed.slots):
                if check.first_to_diverge(alone := errors_alone([each])):
                    return whole | alone
        return whole


def _values(side: Side, probed: Probed, only: Sequence[Probe] | None = None) -> dict[Probe, Any] | Failure:
    indices = sorted({probed.slots[each] for each in only or probed.slots})
    arrays = side.worker.call(keeping_outputs(probed.program, indices))
    if isinstance(arrays, Failure):
        return arrays
    by_index = dict(zip(indices, arrays, strict=True))
    return {each: by_index[probed.slots[each]] for each in only or probed.slots}


def _activation_bytes(values: Values) -> int:
    distinct = {id(value): value for each, value in values.items() if not each.is_weight}
    return sum(np.asarray(value).nbytes for value in distinct.values())

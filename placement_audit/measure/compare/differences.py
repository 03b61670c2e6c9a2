"""How far the GPU's numbers are from the CPU's, and which layer is the first to diverge."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from placement_audit.measure.compare.result import Difference
from placement_audit.support import numerics

# (outputs, gradients). Rounding can tip a ReLU or a maximum the other way, which changes a gradient outright.
_FULL_PRECISION = (1e-3, 2e-2)
_HALF_PRECISION = (5e-2, 2e-1)
_NOISE = 1e-3  # of the largest gradient: one that is zero in theory is all rounding, so it is measured against this

LOSS = "(loss)"  # stands where a layer's label would


class LayerProbe(NamedTuple):
    layer: str
    kind: Literal["output", "gradient"]
    tensor: str  # which of the layer's tensors; the same in the trace for each device
    is_weight: bool = False


Values = Mapping[LayerProbe, Any]


class ToleranceCheck:
    """Measures the GPU's values against the CPU's, which it holds."""

    def __init__(self, reference: Values, *, tensor_float_32: bool = False) -> None:
        self.reference = reference
        halves = any(value.dtype.name in ("float16", "bfloat16") for value in map(np.asarray, reference.values()))
        self.is_rough = halves or tensor_float_32
        outputs, gradients = _HALF_PRECISION if self.is_rough else _FULL_PRECISION
        self.tolerance = {"output": outputs, "gradient": gradients}
        sizes = [numerics.root_mean_square(value) for probe, value in reference.items() if probe.kind == "gradient"]
        self._noise = _NOISE * max(sizes, default=0.0)

    def error(self, probe: LayerProbe, value: Any) -> float:
        """An output's largest error over its largest value; for a gradient, the same with root mean squares."""
        expected = self.reference[probe]
        error = numerics.relative_error(value, expected)
        if probe.kind == "output" or math.isinf(error):
            return error
        gap = numerics.finite_values(value) - numerics.finite_values(expected)
        scale = max(numerics.root_mean_square(expected), self._noise, numerics.MIN_SCALE)
        return numerics.root_mean_square(gap) / scale

    def errors(self, found: Values) -> dict[LayerProbe, float]:
        """The gradient of an input only locates a fault: devices may break a maximum's ties differently, to no harm."""
        errors = {probe: self.error(probe, found[probe]) for probe in self.reference if probe in found}
        beyond = {probe for probe, error in errors.items() if not self._allows(probe, error)}
        if any(probe.kind == "output" or probe.is_weight for probe in beyond):
            return errors
        return {probe: error for probe, error in errors.items() if probe not in beyond}

    def first_to_diverge(self, errors: Mapping[LayerProbe, float]) -> LayerProbe | None:
        return next((probe for probe in self.reference if not self._allows(probe, errors.get(probe, 0.0))), None)

    def by_layer(self, errors: Mapping[LayerProbe, float], classes: Mapping[str, str]) -> tuple[Difference, ...]:
        """In the order in which the layers finish their forward pass."""
        members: dict[str, list[LayerProbe]] = {}
        for probe in errors:
            is_forward = probe.kind == "output"
            members[probe.layer] = [*(members.pop if is_forward else members.get)(probe.layer, []), probe]

        def worst(probes: list[LayerProbe], kind: str) -> float | None:
            return max((errors[probe] for probe in probes if probe.kind == kind), default=None)

        return tuple(
            Difference(
                layer,
                "Loss" if layer == LOSS else classes[layer],
                worst(probes, "output"),
                worst(probes, "gradient"),
                all(self._allows(probe, errors[probe]) for probe in probes),
            )
            for layer, probes in members.items()
        )

    def _allows(self, probe: LayerProbe, error: float) -> bool:
        return error <= self.tolerance[probe.kind]


def update_errors(found: Sequence[Any], expected: Sequence[Any]) -> list[float]:
    """For each weight, the median error of its change over the median change, or over a typical weight's if more.

    Under Adam, rounding turns a few small gradients' signs, and so their whole updates. A fault moves most elements.
    """

    def typical(values: Any) -> float:
        sizes = np.abs(numerics.finite_values(values))
        return float(np.median(sizes)) if sizes.size else 0.0

    sizes = [typical(change[change != 0]) for change in expected]
    floor = max(typical([size for size in sizes if size]), numerics.MIN_SCALE)
    return [
        typical((mine - right)[(mine != 0) | (right != 0)]) / max(size, floor)
        if numerics.finite_in_same_places(mine, right)
        else math.inf
        for mine, right, size in zip(found, expected, sizes, strict=True)
    ]

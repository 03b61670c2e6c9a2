"""Decide whether a rewritten model computes and trains as the original does, to within rounding."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from placement_audit.compat.frames import describe
from placement_audit.compat.layers import named_layers
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Model
from placement_audit.fixes.cpu_run import EXTREMES, STEPS, Array, CpuRun, Response
from placement_audit.rewrites.editor import ModelEditor
from placement_audit.rewrites.equivalents import EQUIVALENTS, equivalent_ops
from placement_audit.support.numerics import as_real, magnitude, max_difference, norm

_VALUE_TOLERANCE = 200  # roundings, relative to a tensor's largest value
_LOOSEST = 0.02  # for 16-bit floats
_UPDATE_TOLERANCE = 1e-3  # relative to how far training moved a weight
_NOISE_FACTOR = 10  # times what a rounding error in the weights does
# Where training amplifies rounding, two runs' errors can be this far apart: each hangs on a few values near a kink.
_NOISE_SPREAD = 100
_POINTS = (*EXTREMES, 1e-3, -1e-3, 0.5, -0.5, 3.0, -3.0, 20.0, -20.0)


class Differences:
    """Between the runs of a model and of an editor's copy. Each method words one, or is empty if it finds none."""

    def __init__(self, original: CpuRun, rewritten: CpuRun, editor: ModelEditor) -> None:
        self._original, self._rewritten = original, rewritten
        self._old, self._new = original.exact, rewritten.exact
        self._origins = editor.origins()
        self._inherited = {position: origin for position, origin in enumerate(self._origins) if origin}
        self._tolerance = min(_VALUE_TOLERANCE * original.epsilon, _LOOSEST)

    def in_function(self, equivalents: Sequence[str]) -> str:
        """In outputs or gradients. `equivalents` are the names of those that the rewrite brings in."""
        pointwise = _pointwise(self._original.model, self._rewritten.model, equivalents)
        return pointwise or next(filter(None, map(self._at_probe, self._old.responses)), "") or self._in_evaluation()

    def in_freezing(self) -> str:
        old, new, pairs = self._old, self._new, self._inherited.items()
        if any(new.trainable[position] != old.trainable[source] for position, (source, _) in pairs):
            return "other weights are frozen"
        if any(new.unfrozen[position] != old.unfrozen[source] for position, (source, _) in pairs):
            return "`trainable = True` unfreezes other weights"
        return ""

    def in_saving(self) -> str:
        """What goes wrong when the model is saved and loaded, unless it does for the original too."""
        problem = self._round_trip(self._rewritten)
        return "" if problem and self._round_trip(self._original) else problem

    def in_training(self) -> tuple[str, str]:
        """How the weights differ after training; and if they do not, why training could not have shown it, if so."""
        old, new = self._old, self._new
        if not all(np.isfinite(as_real(weight)).all() for weight in old.end):
            return "", "the original's own weights do not stay finite"
        total = norm(old.move(position) for position, trains in enumerate(old.trainable) if trains)
        worst, noises, is_doubtful = 0.0, [], False
        for position, origin in enumerate(self._origins):
            move = new.move(position)
            expected = origin.transform(old.move(origin.position)) if origin else np.zeros_like(move)
            error = np.nan_to_num(norm([move - expected]), nan=np.inf)
            rounding = STEPS * 2.0**-23 * norm([as_real(new.end[position])[move != expected]])
            allowed = max(_UPDATE_TOLERANCE, 10 * self._original.epsilon) * norm([expected]) + np.nan_to_num(rounding)
            if error > allowed and origin:
                noise = origin.transform(self._original.jittered.move(origin.position)) - expected
                noise_size = np.nan_to_num(norm([noise]), posinf=0)
                is_doubtful |= error > allowed + _NOISE_FACTOR * noise_size
                allowed += _NOISE_SPREAD * noise_size
                noises.append(noise)
            if error > allowed:
                worst = max(worst, max_difference(move, expected))
        if worst:
            return f"after {STEPS} steps the weights {_by(worst)}", ""
        if any(old.trainable) and not total:
            return "", f"{STEPS} steps do not move the weights"
        is_doubtful |= _NOISE_FACTOR * norm(noises) > total
        return "", "rounding alone changes the training run" if is_doubtful else ""

    def _at_probe(self, probe: float | None) -> str:
        where = "" if probe is None else f" at inputs of {probe:g}"
        old, new = self._old.responses[probe], self._new.responses.get(probe)
        if new is None or len(new.outputs) != len(old.outputs):
            return f"it gives other outputs{where}"
        gradients = [new.weight_gradients[position] for position in self._inherited] + new.input_gradients
        wanted, usual = self._expected(old), self._expected(self._old.responses[None])
        for kind, got in (("outputs", new.outputs), ("gradients", gradients)):
            # Where every unit saturates, all that is left is rounding: so the batch's own values set the scale too.
            largest = max(map(magnitude, (*wanted[kind], *usual[kind])), default=0.0)
            # A gradient that cancels to nothing keeps the rounding errors of its terms, which at ±100 are large.
            floor = largest * self._tolerance * (0.1 if probe is None else 4)
            for position, (value, expected) in enumerate(zip(got, wanted[kind], strict=True)):
                error = max_difference(value, expected)
                allowed = floor + self._tolerance * magnitude(expected)
                if error > allowed and probe in self._original.jittered.responses:
                    noisy = self._expected(self._original.jittered.responses[probe])[kind][position]
                    allowed += _NOISE_FACTOR * np.nan_to_num(max_difference(noisy, expected), posinf=0)
                if error > allowed:
                    return f"{kind} {_by(error)}{where}"
        return ""

    def _expected(self, old: Response) -> dict[str, list[Array]]:
        """A response of the original's, in terms of the copy's weights."""
        gradients = [transform(old.weight_gradients[source]) for source, transform in self._inherited.values()]
        return {"outputs": old.outputs, "gradients": gradients + old.input_gradients}

    def _in_evaluation(self) -> str:
        old, new = self._old.evaluation, self._new.evaluation
        if old is None:
            return ""
        if new is None or new.keys() != old.keys():
            return "`evaluate` fails, or reports other metrics"
        # A metric such as accuracy can jump on a rounding error.
        error = max_difference(new["loss"], old["loss"]) if "loss" in old else 0.0
        allowed = 10 * self._tolerance * max(magnitude(old.get("loss", 0.0)), 1.0)
        return f"the losses of `evaluate` {_by(error)}" if error > allowed else ""

    def _round_trip(self, run: CpuRun) -> str:
        try:
            before, after = run.outputs_before_and_after_loading()
        except Exception as error:  # the user's classes may raise anything
            return f"it cannot be saved and loaded ({describe(error).rstrip('.')})"
        for expected, got in zip(before, after, strict=True):
            if (error_size := max_difference(got, expected)) > self._tolerance * magnitude(expected):
                return f"after saving and loading, outputs {_by(error_size)}"
        return ""


def _pointwise(original: Model, rewritten: Any, equivalents: Sequence[str]) -> str:
    """Probe activations directly: behind a bias, no input of the model is sure to bring one to exactly 0."""
    for old, new in _changed_activations(original, rewritten, equivalents):
        for kind, wanted, got in zip(("outputs", "gradients"), _at_points(old), _at_points(new), strict=True):
            for point, expected, value in zip(_POINTS, wanted.numpy().flat, got.numpy().flat, strict=True):
                if max_difference(value, expected) > 1e-6 + 1e-5 * abs(expected):
                    return f"the activation's {kind} {_by(max_difference(value, expected))} at {point:g}"
    return ""


def _changed_activations(original: Model, rewritten: Any, equivalents: Sequence[str]) -> Iterator[tuple[Any, Any]]:
    for name in equivalents:
        if function := EQUIVALENTS[name].elementwise:
            rewritten_op = tf.function(equivalent_ops(name)(lambda x, f=function: f(x)), autograph=False)
            yield function, rewritten_op.get_concrete_function(tf.TensorSpec([None, 1]))
    layers = named_layers(rewritten)
    for label, layer in named_layers(original).items():
        old, new = vars(layer).get("activation"), vars(layers.get(label, layer)).get("activation")
        if callable(old) and callable(new) and new is not old and not hasattr(old, "weights"):
            yield old, new


def _at_points(function: Callable[[Any], Any]) -> tuple[Any, Any]:
    """Its values and its slopes."""
    with tf.device("CPU"):
        points = tf.constant(_POINTS)[:, None]
        with tf.GradientTape() as tape:
            tape.watch(points)
            values = function(points)
        return values, tape.gradient(values, points, unconnected_gradients="zero")


def _by(error: float) -> str:
    return f"differ by up to {error:.2g}" if np.isfinite(error) else "are not finite, or of another shape"

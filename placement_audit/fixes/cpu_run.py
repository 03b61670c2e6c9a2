"""Run a copy of a model on the CPU, and record the numbers by which two models are compared."""

from __future__ import annotations

import contextlib
import functools
import inspect
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from placement_audit import errors
from placement_audit.compat import objects, references, tensorflow
from placement_audit.compat.frames import owner_of
from placement_audit.compat.graph_building import without_needless_work
from placement_audit.compat.keras import adapter_for
from placement_audit.compat.layers import descendants
from placement_audit.compat.objects import Trackable
from placement_audit.compat.optimizers import optimizer_name
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.tf_functions import Function, without_grappler
from placement_audit.compat.types import Model, is_a, is_stock
from placement_audit.compat.variables import storage, variables_of
from placement_audit.errors import AuditError
from placement_audit.rewrites import saved
from placement_audit.rewrites.copy import copy_model, resources
from placement_audit.rewrites.editor import as_tensors, on_cpu, scattered
from placement_audit.rewrites.proposal import Situation
from placement_audit.support.numerics import as_real
from placement_audit.tracing.emulation import optimizer_on
from placement_audit.tracing.inputs import sample_batch
from placement_audit.tracing.isolation import Snapshot, restoring_state
from placement_audit.tracing.repeated_updates import updates_copied
from placement_audit.tracing.specs import pack

STEPS = 4  # under momentum, dense and sparse updates agree after one step and part later
EXTREMES = (0.0, 100.0, -100.0)
MAX_ROWS = 8
_DESCENT_RATE = 0.01

Array = NDArray[Any]


@dataclass(frozen=True)
class Response:
    """What a model makes of one input."""

    outputs: list[Array]
    weight_gradients: list[Array]  # one for each weight; zeros for one that does not train
    input_gradients: list[Array]


@dataclass(frozen=True)
class Measurement:
    responses: dict[float | None, Response]  # by the value that fills the float inputs; None for the sample itself
    start: list[Array]
    end: list[Array]  # the weights after STEPS steps
    trainable: list[bool]
    unfrozen: list[bool]  # which weights train after `model.trainable = True`
    evaluation: dict[str, Array] | None  # what `evaluate` gives; None if it raises, or is random

    def move(self, position: int) -> Array:
        """How training changed a weight."""
        return as_real(self.end[position]) - as_real(self.start[position])


class CpuRun:
    """The numbers of a case's model or of a copy, on `batch` or else on the first rows of the audited one."""

    def __init__(self, model: Any, case: Situation, batch: tuple[Any, ...] | None = None) -> None:
        self.model, self._target, self._trains = model, case.target, case.step == "train"
        self.batch = batch or _first_rows(case)
        dtypes = {getattr(layer, "compute_dtype", None) for layer in descendants(model)}
        self.epsilon = 2.0**-7 if "bfloat16" in dtypes else 2.0**-10 if "float16" in dtypes else 2.0**-23
        # Tracing takes most of the time, so a copy is used again if all that training changes in it can be put back.
        self._reusable: tuple[Any, Any, list[tuple[Any, Array]]] | None = None
        self.exact = self._measure(jitter=False)

    @functools.cached_property
    def jittered(self) -> Measurement:
        """With the weights moved by a rounding error, to show what rounding alone can do. Adam, for one, turns a
        gradient that is pure rounding noise into a step of full size."""
        return self._measure(jitter=True)

    def outputs_before_and_after_loading(self) -> tuple[list[Array], list[Array]]:
        """Both from eager calls. Loading draws initial weights, so the seeds are put back."""
        copy, x = copy_model(self.model, on_cpu=True), as_tensors(self.batch[0])
        with tempfile.TemporaryDirectory() as folder, restoring_state(), on_cpu(copy), _sparing_globals(self.model):
            path = Path(folder, "model.keras")
            copy.save(str(path))
            loaded = load_back(copy, path)
            with on_cpu(loaded):
                return [y.numpy() for y in _outputs(copy, x)], [y.numpy() for y in _outputs(loaded, x)]

    def _measure(self, *, jitter: bool) -> Measurement:
        copy, respond, state = self._reusable or (copy_model(self.model, on_cpu=True), None, [])
        with on_cpu(copy), _sparing_globals(self.model), without_needless_work(), updates_copied(), without_grappler():
            for variable, value in state:
                variable.assign(value)
            if not state:
                variables = self._build_optimizer(copy) if self._trains else []
                if adapter_for(copy).has_call(copy) or not self._trains:  # a VAE or a GAN may have `train_step` alone
                    respond = self._responder(copy)
                state = [(variable, variable.numpy()) for variable in variables]
                self._reusable = (copy, respond, state) if state else None
            if jitter:
                _jitter(copy.trainable_variables, self.epsilon)
            return self._run(copy, respond, evaluates=not jitter)

    def _build_optimizer(self, copy: Any) -> list[Any]:
        """Give the copy the target's optimizer. Returns every variable that training changes, where known."""
        optimizer: Any = optimizer_on(copy, self._target)
        if optimizer is not copy.optimizer:
            objects.amend_compilation(copy, optimizer=optimizer)
        keras = adapter_for(copy)
        if keras.major == 2 or inspect.unwrap(type(copy).train_step) is not inspect.unwrap(keras.api.Model.train_step):
            return []
        if not optimizer.built:
            optimizer.build(copy.trainable_variables)  # or the step would be traced twice
        return [*copy.variables, *optimizer.variables]

    def _run(self, copy: Model, respond: Any, *, evaluates: bool) -> Measurement:
        weights = variables_of(copy)
        responses = {None: respond(self.batch[0]), **self._at_extremes(respond)} if respond else {}
        evaluation = self._evaluation(copy) if self._trains and responses and evaluates else None
        start = [weight.numpy() for weight in weights]
        for x in _varied(self.batch[0]):
            if self._trains:
                _train_step(copy, x, *self.batch[1:])
            else:
                _descend(weights, respond(x).weight_gradients)
        end, trainable = [weight.numpy() for weight in weights], _which_train(copy, weights)
        return Measurement(responses, start, end, trainable, _unfrozen(copy, weights), evaluation)

    def _evaluation(self, model: Model) -> dict[str, Array] | None:
        """The loss and the metrics. An eager call spares a trace, and `responses` covers the traced ops."""
        runs = []
        try:
            for _ in range(2):
                model.reset_metrics()
                runs.append({name: np.array(v) for name, v in model.test_step(as_tensors(pack(*self.batch))).items()})
        except Exception:  # a model with a `train_step` of its own may have no way to be evaluated
            errors.logger.info("Evaluating a copy failed", exc_info=True)
            return None
        return runs[0] if np.array_equal(runs[0].get("loss"), runs[1].get("loss")) else None  # type: ignore[arg-type]

    def _responder(self, model: Model) -> Any:
        variables = [storage(weight) for weight in variables_of(model)]

        def respond(x: Any) -> Any:
            inputs = [part for part in tf.nest.flatten(x) if _is_float_tensor(part)]
            with tf.GradientTape() as tape:
                tape.watch(inputs)
                outputs = _outputs(model, x)
                # Unequal weights: the plain sum of a softmax or of a normalised vector has no gradient.
                floats = filter(_is_float_tensor, outputs)
                terms = [tf.reduce_sum(tf.cast(y, tf.float32) * scattered(tf.shape(y))) for y in floats]
                total = sum(terms, tf.constant(0.0))
            sources = [variable for variable in variables if variable.dtype.is_floating]
            found = dict(zip(map(id, sources + inputs), tape.gradient(total, sources + inputs), strict=True))
            return outputs, *([_dense(found.get(id(s)), s) for s in group] for group in (variables, inputs))

        traced = tf.function(respond)
        shared = set(map(id, resources(self.model)))
        captured = traced.get_concrete_function(as_tensors(self.batch[0])).captured_inputs
        if any(id(handle) in shared for handle in captured):
            raise AuditError("a copy of the model still uses the original's state, through a global or a saved graph")
        return lambda x: Response(*([part.numpy() for part in group] for group in traced(as_tensors(x))))

    def _at_extremes(self, respond: Any) -> dict[float | None, Response]:
        responses: dict[float | None, Response] = {}
        x = self.batch[0]
        if any(isinstance(part, np.ndarray) and part.dtype.kind == "f" for part in tf.nest.flatten(x)):
            for value in EXTREMES:
                with contextlib.suppress(tf.errors.InvalidArgumentError):  # such floats are ids, and out of range
                    responses[value] = respond(_map_arrays(lambda part, value=value: _filled(part, value), x))
        return responses


def loads_uncompiled(model: Model) -> bool:
    """Keras 2.13 and 2.14 cannot load a legacy optimizer from a .keras file, whoever saved it."""
    is_legacy = (optimizer_name(getattr(model, "optimizer", None)) or "").startswith("legacy.")
    return is_legacy and tensorflow.legacy_optimizers_fail_to_load()


def load_back(model: Model, path: Path) -> Any:
    """The classes and code in the file are those of a model that is already in this process."""
    keras, reachable = adapter_for(model).api, Snapshot()
    reachable.add(model)
    layers = [saved.real_class(layer) for layer in descendants(model)]
    code = [*reachable.users_code(), *(cls for cls in layers if not is_stock(cls))]
    own = {keras.utils.get_registered_name(each): each for each in code}
    return keras.models.load_model(str(path), custom_objects=own, safe_mode=False, compile=not loads_uncompiled(model))


def _outputs(model: Model, x: Any) -> list[Any]:
    return [y for y in tf.nest.flatten(model(x, training=False), expand_composites=True) if tf.is_tensor(y)]


def _which_train(model: Model, weights: list[Any]) -> list[bool]:
    training = set(map(id, model.trainable_variables))
    return [id(weight) in training for weight in weights]


def _unfrozen(model: Model, weights: list[Any]) -> list[bool]:
    """Which weights train after `model.trainable = True`. The model is left as it was."""
    layers = [(layer, layer.trainable) for layer in descendants(model)]
    flags = [(weight, weight.trainable) for weight in weights] if adapter_for(model).major == 3 else []
    model.trainable = True
    found = _which_train(model, weights)
    for part, trainable in (*layers, *flags):  # outer layers first, since each sets those within it
        part.trainable = trainable
    return found


def _train_step(model: Model, *batch: Any) -> None:
    if adapter_for(model).major == 2:
        model.train_on_batch(*batch)
        return
    # Keras 3's `train_on_batch` pads the batch with None, which a `train_step` that was written for `fit` cannot take.
    model.make_train_function()
    assert model.train_function is not None
    model.train_function(element for element in [pack(*batch)])


def _varied(x: Any) -> list[Any]:
    """The input of each step. The middle steps use other ids, so that some rows of a table are left out."""
    ids = [part for part in tf.nest.flatten(x) if isinstance(part, np.ndarray) and _holds_ids(part)]
    all_alike = all(len(np.unique(part)) == 1 for part in ids)

    def narrowed(part: Array, pick: int) -> Array:
        if not _holds_ids(part):
            return part
        if part.dtype.kind in "OSU":
            return np.broadcast_to(part[pick], part.shape).copy()
        values = np.unique(part[part != 0])  # 0 is padding
        if all_alike:
            return np.full_like(part, 0 if values.size else 1)
        return np.full_like(part, values[pick]) if values.size else part

    return [x, _map_arrays(lambda part: narrowed(part, -1), x), _map_arrays(lambda part: narrowed(part, 0), x), x]


def _holds_ids(part: Array) -> bool:
    kind = part.dtype.kind
    return part.size > 0 and (kind in "iOSU" or (kind in "uf" and part.ndim <= 2 and bool(np.all(part % 1 == 0))))


def _filled(part: Array, value: float) -> Array:
    return np.full_like(part, value) if part.dtype.kind == "f" else part


def _first_rows(case: Situation) -> Any:
    """The whole batch, if the model may need one of that size."""
    batch = sample_batch(case.model, case.inputs, case.batch_size)
    inputs = getattr(case.model, "inputs", None) or ()
    is_stateful = any(getattr(layer, "stateful", False) for layer in descendants(case.model))
    takes_any_size = inputs and not is_stateful and all(part.shape[0] is None for part in inputs)
    return _map_arrays(lambda part: part[:MAX_ROWS], batch) if takes_any_size else batch


def _map_arrays(function: Any, structure: Any) -> Any:
    """A batch with a ragged or sparse part is left whole, so that its parts keep matching."""
    if any(part is not None and not isinstance(part, np.ndarray) for part in tf.nest.flatten(structure)):
        return structure
    return tf.nest.map_structure(lambda part: function(part) if np.ndim(part) else part, structure)


def _is_float_tensor(value: object) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype.is_floating


def _dense(gradient: Any, source: Any) -> Any:
    return tf.zeros(tf.shape(source)) if gradient is None else tf.convert_to_tensor(gradient)


def _jitter(weights: list[Any], epsilon: float) -> None:
    random = np.random.default_rng(0)
    for weight in weights:
        value = weight.numpy()
        weight.assign((value * (1 + epsilon * random.uniform(-2, 2, value.shape))).astype(value.dtype))


def _descend(weights: list[Any], gradients: list[Array]) -> None:
    """A step of plain gradient descent, for a model that is not audited for training."""
    largest = max((float(np.abs(gradient).max(initial=0)) for gradient in gradients), default=0)
    for weight, gradient in zip(weights, gradients, strict=True):
        if gradient.any():
            weight.assign((weight.numpy() - _DESCENT_RATE / largest * gradient).astype(weight.numpy().dtype))


@contextlib.contextmanager
def _sparing_globals(model: Model) -> Iterator[None]:
    """A copy's `train_step` is the original's code, so it updates the same global objects. Metrics can be put back."""
    metrics = []
    for name, item in _used_in_training(type(model)):
        if is_a(item, "Metric"):
            metrics.append(item)
        elif isinstance(item, Trackable):
            raise AuditError(f"its train_step uses the global `{name}`, which training a copy could change")
    values = [(variable, variable.numpy()) for metric in metrics for variable in metric.variables]
    try:
        yield
    finally:
        for variable, value in values:
            variable.assign(value)


def _used_in_training(cls: Any) -> Iterator[tuple[str, Any]]:
    """The globals and closure variables of `train_step`, and of the user's methods and functions that it names."""
    pending, seen = [cls.train_step], set()
    while pending:
        candidate = pending.pop()
        candidate = candidate.python_function if isinstance(candidate, Function) else candidate
        function = inspect.unwrap(candidate) if inspect.isroutine(candidate) else None
        if not isinstance(function, FunctionType) or function in seen:
            continue
        seen.add(function)
        if owner_of(function.__code__.co_filename) == "framework":
            continue
        for name, item in references.outside_values(function).items():
            pending.append(item)
            if not isinstance(item, Function):
                yield name, item
        attributes = references.names_in(function)
        pending += [vars(base)[name] for base in cls.__mro__ for name in attributes & vars(base).keys()]

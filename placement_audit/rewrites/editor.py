"""Edit a copy of a model, and carry its training state over to the layers that are made anew."""

from __future__ import annotations

import contextlib
import contextvars
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from placement_audit.compat import objects, optimizers
from placement_audit.compat.interception import intercepted
from placement_audit.compat.keras import adapter_for
from placement_audit.compat.layers import descendants, named_layers
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Layer, Model, Optimizer, Weight, is_a
from placement_audit.compat.variables import variables_of
from placement_audit.errors import AuditError
from placement_audit.rewrites.copy import copy_model
from placement_audit.tracing.emulation import as_this_machine

Transform = Callable[[Any], Any]

_finished: contextvars.ContextVar[list[ModelEditor] | None] = contextvars.ContextVar("finished", default=None)


def unchanged(value: object) -> Any:
    return value


class WeightMapping(NamedTuple):
    """A weight of a replacement layer, and how its value, gradient or slot follows from that of an old weight."""

    new: Any
    old: Any
    transform: Transform = unchanged


class WeightOrigin(NamedTuple):
    position: int  # among the original's weights
    transform: Transform


def replace_layer(layer: Layer, new: Layer, mappings: list[WeightMapping]) -> list[WeightMapping]:
    """Turn `layer` into `new`, whose weights get their values by the mappings."""
    for mapping in mappings:
        mapping.new.assign(mapping.transform(mapping.old.numpy()))
    objects.replace_in_place(layer, new)
    return mappings


class ModelEditor:
    """A copy of a model that is being edited. It knows which weight of the original each of its own came from."""

    def __init__(self, original: Model, convert: Transform = unchanged) -> None:
        if not is_a(original, "Model"):
            raise AuditError(f"Only a Keras model can be rewritten, and this is a {type(original).__name__}.")
        self.model = copy_model(original, convert=convert)
        self._originals = variables_of(self.model)
        self._mappings: dict[int, WeightMapping] = {}

    def inherit(self, mappings: Iterable[WeightMapping]) -> None:
        """Note replacement weights. One whose source was frozen is frozen too."""
        for mapping in mappings:
            self._mappings[id(mapping.new)] = mapping
            if adapter_for(self.model).major == 3 and hasattr(mapping.new, "trainable"):
                mapping.new.trainable = mapping.old.trainable

    def origins(self) -> list[WeightOrigin | None]:
        """For each weight, which of the original's it follows from. None for a new one."""
        positions = {id(weight): position for position, weight in enumerate(self._originals)}
        mappings = map(self._mapping, variables_of(self.model))
        return [WeightOrigin(positions[id(old)], how) if id(old) in positions else None for _, old, how in mappings]

    def use_optimizer(self, optimizer: Optimizer, *, keep_slots: bool) -> None:
        """Compile with `optimizer`. It keeps the loss scale and, if asked, the old one's slots and step count."""
        old = self.model.optimizer
        objects.amend_compilation(self.model, optimizer=optimizer)
        if old is None or not optimizers.has_state(old):
            return
        new = self.model.optimizer  # Keras 2 may have wrapped it for loss scaling
        optimizers.build_optimizer(new, self.model.trainable_variables)
        for ours, theirs in zip(optimizers.loss_scale_state(new), optimizers.loss_scale_state(old), strict=False):
            ours.assign(theirs)
        if keep_slots:
            self._copy_slots(optimizers.unwrapped(old), optimizers.unwrapped(new))

    def finished(self) -> Any:
        """The edited model."""
        if self._mappings and getattr(self.model, "optimizer", None) is not None:
            self._renew_optimizer(self.model.optimizer)
        if (finished := _finished.get()) is not None:
            finished.append(self)
        return self.model

    def _renew_optimizer(self, optimizer: Optimizer) -> None:
        """One that was built for the old weights would refuse the new ones."""
        for mapping in self._mappings.values():
            optimizers.decay_alike(optimizers.unwrapped(optimizer), mapping.old, mapping.new)
        if optimizers.has_state(optimizer):
            given = objects.compile_arguments(self.model).get("optimizer")
            self.use_optimizer(optimizers.fresh_copy(optimizer), keep_slots=True)
            if isinstance(given, str):  # the name may stand for another class on the target
                objects.compile_arguments(self.model)["optimizer"] = given

    def _mapping(self, weight: Weight) -> WeightMapping:
        return self._mappings.get(id(weight)) or WeightMapping(weight, weight)

    def _copy_slots(self, old: Any, new: Any) -> None:
        optimizers.set_steps_taken(new, old)
        for mapping in map(self._mapping, self.model.trainable_variables):
            state = optimizers.slots_of(old, mapping.old)
            for name, slot in optimizers.slots_of(new, mapping.new).items():
                if name in state:
                    slot.assign(mapping.transform(state[name].numpy()))


@contextlib.contextmanager
def finished_editors() -> Iterator[list[ModelEditor]]:
    """Collect the editors that finish in the block, to learn where their models' weights came from."""
    found: list[ModelEditor] = []
    token = _finished.set(found)
    try:
        yield found
    finally:
        _finished.reset(token)


def find_layers(model: Model, labels: Iterable[str]) -> list[Any]:
    """The layers that a report calls by these labels, at any depth. The model's own name stands for the model."""
    known = {model.name: model, **named_layers(model)}
    wanted = [labels] if isinstance(labels, str) else list(labels)
    for label in wanted:
        if label not in known:
            raise AuditError(
                f'The model "{model.name}" has no layer "{label}": build the model first, or audit it again '
                "if Keras has numbered its layers anew."
            )
    return [known[label] for label in wanted]


@contextlib.contextmanager
def on_cpu(copy: Model) -> Iterator[None]:
    """Run a throwaway model on the CPU, quietly.

    Random draws become a fixed pattern, so that two models drop the same units and no seed need be set.
    """
    for layer in descendants(copy):
        if hasattr(layer, "use_cudnn"):  # Keras 3 would emit the fused op wherever it sees a GPU
            layer.use_cudnn = False

    def uniform(shape: Any, *args: Any, **kwargs: Any) -> Any:
        dtype = kwargs.get("dtype") or next((arg for arg in args if isinstance(arg, tf.DType)), tf.float32)
        return tf.cast(scattered(shape) * 0.99 + 0.001, dtype)

    def normal(shape: Any, *args: Any, **kwargs: Any) -> Any:
        draw = uniform(shape, *args, **kwargs)
        return tf.cast(tf.math.ndtri(tf.cast(draw, tf.float32)), draw.dtype)

    draws = {"RandomUniform": uniform, "StatelessRandomUniformV2": uniform}
    draws |= {"RandomStandardNormal": normal, "StatelessRandomNormalV2": normal}
    with as_this_machine(), tf.device("CPU"), intercepted(draws), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tf.get_logger().addFilter(_is_not_about_retracing)
        try:
            yield
        finally:
            tf.get_logger().removeFilter(_is_not_about_retracing)


def as_tensors(x: Any) -> Any:
    return tf.nest.map_structure(lambda part: tf.constant(part) if isinstance(part, np.ndarray) else part, x)


def _is_not_about_retracing(record: logging.LogRecord) -> bool:
    """Each copy is traced once, which TensorFlow takes for one function being traced again and again."""
    return "triggered tf.function retracing" not in record.getMessage()


def scattered(shape: Any) -> Any:
    """Numbers scattered evenly over [0, 1)."""
    shape = tf.cast(tf.convert_to_tensor(shape, dtype_hint=tf.int32), tf.int32)
    positions = tf.range(1, tf.reduce_prod(shape) + 1) % 32749
    return tf.reshape(tf.cast(positions * 20241 % 32749, tf.float32) / 32749, shape)

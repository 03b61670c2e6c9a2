"""The questions that Keras 2 and Keras 3 answer differently. `keras2` and `keras3` answer them."""

from __future__ import annotations

import abc
import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, Protocol

from placement_audit.compat.errors import name_has_moved
from placement_audit.compat.types import Config, KerasNode, Layer, Model, Nest, Optimizer, Variable, Weight
from placement_audit.graph.trace import Step

Scope = Callable[[], contextlib.AbstractContextManager[None]]

# On a model whose `jit_compile` is known to be meant as it stands, not what a default resolved to on this machine.
JIT_IS_EXPLICIT = "_placement_audit_jit_is_explicit"


class BatchSpecs(Protocol):
    @property
    def spec(self) -> Nest: ...
    @property
    def first(self) -> Nest: ...


class Keras(abc.ABC):
    """One Keras package. Two can be loaded at once: `keras` 3 and `tf_keras`."""

    major: int
    casts_float_tensors: bool  # `fit` casts float arrays to floatx; does it cast float tensors too?

    def __init__(self, package: str) -> None:
        self.package = package
        self.api = sys.modules[package]
        self.Layer: Any = self.api.layers.Layer
        self.Model: Any = self.api.Model

    def internal(self, module: str) -> ModuleType:
        name = f"{self.package}.src.{module}"
        if name not in sys.modules:
            raise name_has_moved(name)
        return sys.modules[name]

    def sublayers(self, layer: Layer) -> list[Layer]:
        found = layer._flatten_layers(include_self=False, recursive=False)
        return [each for each in found if not isinstance(each, self.api.metrics.Metric)]

    def has_call(self, model: Model) -> bool:
        """False for a model, such as a GAN, that has only a `train_step`."""
        return bool(getattr(type(model), "call", None) is not self.Model.call)

    # Layers and models

    @abc.abstractmethod
    def own_weights(self, layer: Layer) -> list[Weight]:
        """The weights of this layer, without those of its sublayers."""

    @abc.abstractmethod
    def own_variables(self, layer: Layer) -> list[Variable]:
        """The `tf.Variable`s behind this layer's own weights and seeds."""

    @abc.abstractmethod
    def set_policy(self, layer: Layer, name: str) -> None: ...

    @abc.abstractmethod
    def is_compiled(self, model: Model) -> bool: ...

    @abc.abstractmethod
    def inputs_and_outputs(self, model: Model) -> tuple[Nest, Nest]:
        """A Functional or Sequential model's symbolic tensors, nested as it was given them. Else None and None."""

    @abc.abstractmethod
    def recorded_input_specs(self, model: Model) -> Nest:
        """The specs that a subclassed model was first called with, where Keras keeps them. Else None."""

    @abc.abstractmethod
    def node_layer(self, node: KerasNode) -> Layer: ...

    @abc.abstractmethod
    def node_inputs(self, node: KerasNode) -> list[Any]: ...

    @abc.abstractmethod
    def load_model(self, path: str, custom_objects: Config, *, safe: bool, is_hdf5: bool) -> Model:
        """`keras.models.load_model`, with workarounds for the files that this Keras writes and cannot read."""

    @abc.abstractmethod
    def model_savers(self) -> Iterator[tuple[ModuleType, str]]:
        """The functions that write every `.keras` and `.h5` file. Each takes the model and then the path."""

    def guessed_inputs(self, model: Model) -> tuple[Nest, ...]:
        """What to trace a model with that has been called, but keeps no specs of its inputs. Else nothing."""
        return ()

    # Optimizers

    @abc.abstractmethod
    def set_optimizer(self, model: Model, optimizer: Optimizer) -> None: ...

    @abc.abstractmethod
    def slot_positions(self, optimizer: Optimizer) -> Mapping[str, int]:
        """By a variable's unique id, where its slots stand in the lists of a non-legacy optimizer."""

    @abc.abstractmethod
    def optimizer_entry_points(self) -> Iterator[tuple[type, str]]:
        """The methods through which every optimizer is asked for an update."""

    @abc.abstractmethod
    def optimizer_on_target(self, model: Model) -> Optimizer | None:
        """The optimizer that `compile` would have chosen. Call under `as_target`."""

    # Tracing

    @abc.abstractmethod
    def global_state(self) -> list[object]:
        """Module-level containers that tracing writes to: automatic names and seeds."""

    @abc.abstractmethod
    def retarget(self, objects: Sequence[object], model: Model | None, as_this_machine: Scope) -> list[str]:
        """Choose the optimizer's class and `jit_compile` again, for the target. Returns what was assumed.

        Call under `as_target` and `restoring_state`. `objects` are the Keras objects that the subject leads to.
        """

    @abc.abstractmethod
    def step_call(self, model: Model, step: Step, batch: BatchSpecs) -> Callable[[], object]:
        """A call that does what `fit`, `evaluate` or `predict` does for each step, on specs in place of data."""

    def traced_arguments(self, arguments: Sequence[object]) -> tuple[object, ...]:
        """What to trace the step function with, given what `step_call` passed to it."""
        return tuple(arguments)

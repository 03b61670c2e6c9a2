"""Find the Keras that an object belongs to, and ask it what Keras 2 and 3 answer differently. Loads no TensorFlow."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from placement_audit.compat.errors import name_has_moved
from placement_audit.compat.lazy import tf
from placement_audit.compat.patch import ImportWatcher
from placement_audit.compat.types import KERAS_PACKAGES, KerasNode, Layer, Model, Nest, Optimizer
from placement_audit.errors import AuditError

# On a model whose `jit_compile` is known to be meant as it stands, not what a default resolved to on this machine.
JIT_IS_EXPLICIT = "_placement_audit_jit_is_explicit"


class Keras:
    """One Keras package. Two can be loaded at once: `keras` 3 and `tf_keras`."""

    def __init__(self, package: str) -> None:
        self.package = package
        self.api = sys.modules[package]
        self.major = major_of(self.api)
        self.Layer: Any = self.api.layers.Layer
        self.Model: Any = self.api.Model

    def internal(self, module: str) -> ModuleType:
        name = f"{self.package}.src.{module}"
        if name not in sys.modules:
            raise name_has_moved(name)
        return sys.modules[name]

    def has_call(self, model: Model) -> bool:
        """False for a model, such as a GAN, that has only a `train_step`."""
        return getattr(type(model), "call", None) is not self.Model.call

    def is_compiled(self, model: Model) -> bool:
        return model._is_compiled if self.major == 2 else model.compiled

    def set_optimizer(self, model: Model, optimizer: Optimizer) -> None:
        model.optimizer = model._get_optimizer(optimizer) if self.major == 2 else optimizer

    def set_policy(self, layer: Layer, name: str) -> None:
        if self.major == 2:
            layer._set_dtype_policy(name)
        else:
            layer.dtype_policy = name

    def inputs_and_outputs(self, model: Model) -> tuple[Nest, Nest]:
        """A Functional or Sequential model's symbolic tensors, nested as it was given them. Else None and None."""
        if self.major == 2:
            return getattr(model, "_nested_inputs", None), getattr(model, "_nested_outputs", None)
        functional = getattr(model, "_functional", None) or model  # a Sequential keeps its graph apart
        return getattr(functional, "_inputs_struct", None), getattr(functional, "_outputs_struct", None)

    def recorded_input_specs(self, model: Model) -> Nest:
        """The specs that a subclassed model was first called with, which Keras 2 keeps. Else None."""
        return model._get_save_spec(dynamic_batch=True) if self.major == 2 else None

    def guessed_inputs(self, model: Model) -> tuple[Nest, ...]:
        """For a subclassed model of Keras 3, which keeps the shape of its first input and not the dtype. Else none."""
        shapes = list((getattr(model, "_build_shapes_dict", None) or {}).values())
        is_one_tensor = len(shapes) == 1 and all(isinstance(size, int | None) for size in shapes[0] or [""])
        if self.inputs_and_outputs(model)[0] is not None or not is_one_tensor:
            return ()
        return (tf.TensorSpec([None, *shapes[0][1:]], self.api.backend.floatx()),)

    def node_layer(self, node: KerasNode) -> Layer:
        return node.layer if self.major == 2 else node.operation

    def node_inputs(self, node: KerasNode) -> list[Any]:
        return list(node.keras_inputs if self.major == 2 else node.input_tensors)

    def model_savers(self) -> list[tuple[ModuleType, str]]:
        """The functions that write every `.keras` and `.h5` file. Each takes the model and then the path."""
        if self.major == 2:
            hdf5 = self.internal("saving.legacy.hdf5_format")
        else:
            hdf5 = self.internal("legacy.saving.legacy_h5_format")
        return [(self.internal("saving.saving_lib"), "save_model"), (hdf5, "save_model_to_hdf5")]

    def optimizer_entry_points(self) -> list[tuple[type, str]]:
        """The methods through which every optimizer is asked for an update."""
        if self.major == 2:
            bases = self.internal("optimizers.optimizer")._BaseOptimizer, self.api.optimizers.legacy.Optimizer
        else:
            bases = self.internal("optimizers.base_optimizer").BaseOptimizer, self.api.optimizers.LossScaleOptimizer
        return [(base, "apply_gradients" if self.major == 2 else "apply") for base in bases]

    def global_state(self) -> list[object]:
        """Module-level containers that tracing writes to: automatic names and seeds."""
        if self.major == 3:
            return [self.internal("backend.common.global_state").GLOBAL_STATE_TRACKER]
        backend = self.internal("backend")
        return [backend.PER_GRAPH_OBJECT_NAME_UIDS, backend.OBSERVED_NAMES, backend._SEED_GENERATOR]


adapter = functools.cache(Keras)  # for "keras" or "tf_keras", which must have been imported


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

"""The adapter for Keras 2: `keras` up to 2.15, and `tf_keras`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

from placement_audit.compat.errors import LEGACY_OPTIMIZER_LOADING, NO_LEGACY_COUNTERPART
from placement_audit.compat.keras_base import JIT_IS_EXPLICIT, BatchSpecs, Keras, Scope
from placement_audit.compat.patch import patched
from placement_audit.compat.tensorflow import legacy_optimizers_fail_to_load, tf
from placement_audit.compat.types import Config, KerasNode, Layer, Model, Nest, Optimizer, Variable, Weight
from placement_audit.errors import AuditError
from placement_audit.graph.trace import Step


class Keras2(Keras):
    major = 2
    casts_float_tensors = False

    def own_weights(self, layer: Layer) -> list[Weight]:
        return [*layer._trainable_weights, *layer._non_trainable_weights]

    def own_variables(self, layer: Layer) -> list[Variable]:
        return [weight for weight in self.own_weights(layer) if isinstance(weight, tf.Variable)]

    def set_policy(self, layer: Layer, name: str) -> None:
        layer._set_dtype_policy(name)

    def is_compiled(self, model: Model) -> bool:
        return model._is_compiled

    def inputs_and_outputs(self, model: Model) -> tuple[Nest, Nest]:
        return getattr(model, "_nested_inputs", None), getattr(model, "_nested_outputs", None)

    def recorded_input_specs(self, model: Model) -> Nest:
        return model._get_save_spec(dynamic_batch=True)

    def node_layer(self, node: KerasNode) -> Layer:
        return node.layer

    def node_inputs(self, node: KerasNode) -> list[Any]:
        return list(node.keras_inputs)

    def load_model(self, path: str, custom_objects: Config, *, safe: bool, is_hdf5: bool) -> Model:
        with patched(self.Model, "compile_from_config", self._compile_from_config):
            model: Model = self.api.models.load_model(path, custom_objects or None, safe_mode=safe)
        return model

    def model_savers(self) -> Iterator[tuple[ModuleType, str]]:
        yield self.internal("saving.saving_lib"), "save_model"
        yield self.internal("saving.legacy.hdf5_format"), "save_model_to_hdf5"

    def _compile_from_config(self, original: Callable[[Model, Config], None], model: Model, config: Config) -> None:
        try:
            original(model, config)
        except AttributeError as error:
            is_legacy = isinstance(error.obj, self.api.optimizers.legacy.Optimizer)
            if not (legacy_optimizers_fail_to_load() and is_legacy and error.name == "build"):
                raise
            # The model is compiled by now, and only the optimizer's state is left to restore.
            warnings.warn(f"The optimizer was loaded without its state. {LEGACY_OPTIMIZER_LOADING}", stacklevel=1)

    def set_optimizer(self, model: Model, optimizer: Optimizer) -> None:
        model.optimizer = model._get_optimizer(optimizer)

    def slot_positions(self, optimizer: Optimizer) -> Mapping[str, int]:
        return getattr(optimizer, "_index_dict", {})

    def global_state(self) -> list[object]:
        backend = self.internal("backend")
        return [backend.PER_GRAPH_OBJECT_NAME_UIDS, backend.OBSERVED_NAMES, backend._SEED_GENERATOR]

    def optimizer_entry_points(self) -> Iterator[tuple[type, str]]:
        yield self.internal("optimizers.optimizer")._BaseOptimizer, "apply_gradients"
        yield self.api.optimizers.legacy.Optimizer, "apply_gradients"

    def optimizer_on_target(self, model: Model) -> Optimizer | None:
        """On Apple silicon a name such as "adam" means the legacy class, and Keras 2.13 turns an object into it."""
        current: Optimizer | None = getattr(model, "optimizer", None)
        given = getattr(getattr(model, "_compile_config", None), "config", {}).get("optimizer")
        inner = getattr(current, "inner_optimizer", current)
        by_name = isinstance(given, str) and type(inner).__name__.lower() == given.lower()
        if current is None or not (by_name or given is current or given is inner):
            return current
        try:
            resolved = model._get_optimizer(given)
        except ValueError:
            resolved = None
        if not hasattr(resolved, "apply_gradients"):
            reason = NO_LEGACY_COUNTERPART.format(type(inner).__name__)
            raise AuditError(f"On Apple silicon `compile` itself fails. {reason}")
        return current if type(getattr(resolved, "inner_optimizer", resolved)) is type(inner) else resolved

    def retarget(self, objects: Sequence[Any], model: Model | None, as_this_machine: Scope) -> list[str]:
        notes = []
        can_jit = self.internal("utils.tf_utils").can_jit_compile
        with as_this_machine():
            compiles_here = bool(can_jit() and tf.config.list_physical_devices("GPU"))
        compiles_there = bool(can_jit() and tf.config.list_physical_devices("GPU"))
        is_explicit = model is not None and vars(model).get(JIT_IS_EXPLICIT)
        if compiles_there != compiles_here and not (compiles_there and is_explicit):
            for optimizer in objects:
                if isinstance(optimizer, self.internal("optimizers.optimizer")._BaseOptimizer):
                    optimizer.jit_compile = compiles_there
                    if compiles_there:
                        notes = ["The optimizer is taken to have its default, jit_compile=True."]
        if model is None:
            return notes
        chosen = self.optimizer_on_target(model)
        if chosen is not None and chosen is not model.optimizer:
            model.optimizer = chosen
        if model._jit_compile and not can_jit():
            model._jit_compile = False
            notes.append("jit_compile=True has no effect: on the target, Keras turns it off with a warning.")
        if getattr(model, "_compiled_trainable_state", None) and self.is_compiled(model):
            model._set_trainable_state(model._compiled_trainable_state)
        return notes

    def step_call(self, model: Model, step: Step, batch: BatchSpecs) -> Callable[[], object]:
        function = getattr(model, f"make_{step}_function")(force=True)
        return lambda: function(tf.data.IteratorSpec(batch.spec))

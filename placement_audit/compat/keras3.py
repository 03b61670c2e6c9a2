"""The adapter for Keras 3."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

from placement_audit.compat.keras_base import JIT_IS_EXPLICIT, BatchSpecs, Keras, Scope
from placement_audit.compat.rnn import obstacles_to_fusing
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Config, KerasNode, Layer, Model, Nest, Optimizer, Variable, Weight
from placement_audit.graph.trace import Step

_SHORT_LOSSES = ("mse", "mae", "mape", "msle")  # Keras 3 writes these names to .h5 files, and cannot read them back


class SpecIterator(tf.data.Iterator):  # type: ignore[misc]
    """Yields specs, for the releases that fetch each batch eagerly and then call the step."""

    def __init__(self, batch: BatchSpecs) -> None:
        self.batch = batch

    @property
    def element_spec(self) -> Nest:
        return self.batch.spec

    @property
    def _type_spec(self) -> object:
        return tf.data.IteratorSpec(self.batch.spec)

    def get_next(self) -> Nest:
        return self.batch.first

    __next__ = get_next

    def get_next_as_optional(self) -> object:
        return SimpleNamespace(has_value=lambda: True, get_value=self.get_next)


class Keras3(Keras):
    major = 3
    casts_float_tensors = True

    def own_weights(self, layer: Layer) -> list[Weight]:
        return [*layer._trainable_variables, *layer._non_trainable_variables]

    def own_variables(self, layer: Layer) -> list[Variable]:
        weights = [*self.own_weights(layer), *(generator.state for generator in layer._seed_generators)]
        return [value for weight in weights if (value := getattr(weight, "_value", None)) is not None]

    def set_policy(self, layer: Layer, name: str) -> None:
        layer.dtype_policy = name

    def is_compiled(self, model: Model) -> bool:
        return model.compiled

    def inputs_and_outputs(self, model: Model) -> tuple[Nest, Nest]:
        functional = getattr(model, "_functional", None) or model  # a Sequential keeps its graph apart
        return getattr(functional, "_inputs_struct", None), getattr(functional, "_outputs_struct", None)

    def recorded_input_specs(self, model: Model) -> Nest:
        return None

    def node_layer(self, node: KerasNode) -> Layer:
        return node.operation

    def node_inputs(self, node: KerasNode) -> list[Any]:
        return list(node.input_tensors)

    def load_model(self, path: str, custom_objects: Config, *, safe: bool, is_hdf5: bool) -> Model:
        known = {name: self.api.losses.get(name) for name in _SHORT_LOSSES if is_hdf5} | custom_objects
        model: Model = self.api.models.load_model(path, known or None, safe_mode=safe)
        if is_hdf5 and getattr(model, "optimizer", None) is not None:
            # Keras can leave it built for no variables, and then refuses to train.
            model.optimizer = model.optimizer.from_config(model.optimizer.get_config())
        return model

    def model_savers(self) -> Iterator[tuple[ModuleType, str]]:
        yield self.internal("saving.saving_lib"), "save_model"
        yield self.internal("legacy.saving.legacy_h5_format"), "save_model_to_hdf5"

    def guessed_inputs(self, model: Model) -> tuple[Nest, ...]:
        """Keras 3 keeps the shape of the first call's input, and not its dtype."""
        shapes = list((getattr(model, "_build_shapes_dict", None) or {}).values())
        is_one_tensor = len(shapes) == 1 and all(isinstance(size, int | None) for size in shapes[0] or [""])
        if self.inputs_and_outputs(model)[0] is not None or not is_one_tensor:
            return ()
        return (tf.TensorSpec([None, *shapes[0][1:]], self.api.backend.floatx()),)

    def set_optimizer(self, model: Model, optimizer: Optimizer) -> None:
        model.optimizer = optimizer

    def slot_positions(self, optimizer: Optimizer) -> Mapping[str, int]:
        return getattr(optimizer, "_trainable_variables_indices", {})

    def global_state(self) -> list[object]:
        state = self.internal("backend.common.global_state")
        return [state.GLOBAL_STATE_TRACKER]

    def optimizer_entry_points(self) -> Iterator[tuple[type, str]]:
        yield self.internal("optimizers.base_optimizer").BaseOptimizer, "apply"
        yield self.api.optimizers.LossScaleOptimizer, "apply"

    def optimizer_on_target(self, model: Model) -> Optimizer | None:
        return getattr(model, "optimizer", None)

    def retarget(self, objects: Sequence[object], model: Model | None, as_this_machine: Scope) -> list[str]:
        if model is None:
            return []
        chosen = getattr(model, "_jit_compile", None)
        with as_this_machine():
            automatic_here = model._resolve_auto_jit_compile()
        if tf.config.list_logical_devices("GPU"):
            for layer in model._flatten_layers():
                if obstacles_to_fusing(self, layer, constructor_only=True) == ():
                    layer.supports_jit = False
        if chosen is None or (chosen == automatic_here and not vars(model).get(JIT_IS_EXPLICIT)):
            model._jit_compile = model._resolve_auto_jit_compile()
            if chosen is not None and model._jit_compile != chosen:
                return [
                    f'jit_compile is taken to be "auto", which is {chosen} here and {model._jit_compile} on the '
                    "target: Keras 3 does not keep the argument itself."
                ]
        elif chosen and not self.internal("trainers.trainer").model_supports_jit(model):
            model._jit_compile = False
            return ["jit_compile=True has no effect: on the target, Keras turns it off with a warning."]
        return []

    def step_call(self, model: Model, step: Step, batch: BatchSpecs) -> Callable[[], object]:
        getattr(model, f"make_{step}_function")(force=True)
        function = getattr(model, f"{step}_function")
        data = [batch.first] * model.steps_per_execution if step == "predict" else SpecIterator(batch)
        return lambda: function(data)

    def traced_arguments(self, arguments: Sequence[object]) -> tuple[object, ...]:
        return tuple(each._type_spec if isinstance(each, SpecIterator) else each for each in arguments)

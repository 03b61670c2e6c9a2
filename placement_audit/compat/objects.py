"""The private state of models, metrics and datasets, for code that walks, copies or edits it."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any

from placement_audit.compat.errors import private_imports
from placement_audit.compat.keras import JIT_IS_EXPLICIT, adapter_for
from placement_audit.compat.patch import unconverted
from placement_audit.compat.tensorflow import resource_variable_ops, tf
from placement_audit.compat.types import KERAS_PACKAGES, Config, KerasNode, Layer, Model, Nest, Optimizer, Tensor, is_a

with private_imports():
    from tensorflow.python.data.util import structure
    from tensorflow.python.eager.polymorphic_function.tf_method_target import TfMethodTarget
    from tensorflow.python.trackable.base import Trackable
    from tensorflow.python.trackable.data_structures import _DictWrapper as DictWrapper
    from tensorflow.python.trackable.data_structures import _TupleWrapper as TupleWrapper
    from tensorflow.python.trackable.resource import CapturableResource

__all__ = ["CapturableResource", "DictWrapper", "ResourceVariable", "TfMethodTarget", "Trackable", "TupleWrapper"]

ResourceVariable = resource_variable_ops.BaseResourceVariable

_BOOKKEEPING_MODULES = ("tensorflow.python.trackable", "tensorflow.python.util.object_identity")
_STATE_MODULES = (*(f"{package}." for package in KERAS_PACKAGES), *_BOOKKEEPING_MODULES)


def holds_framework_state(cls: type) -> bool:
    return issubclass(cls, Trackable) or any(base.__module__.startswith(_STATE_MODULES) for base in cls.__mro__)


def is_bookkeeping(cls: type) -> bool:
    """Whether the class is one of the containers with which TensorFlow and Keras 2 track objects."""
    return cls.__module__.startswith(_BOOKKEEPING_MODULES) or cls.__module__.endswith("keras.src.utils.object_identity")


def stored_by(container: object) -> object | None:
    """The plain container behind one for which `is_bookkeeping` holds, if it has one."""
    return getattr(container, "_storage", None)


def dicts_behind(wrapper: object) -> list[dict[Any, Any]]:
    """A `DictWrapper`'s own attributes and the dict that it wraps. Its `__dict__` is only that of the latter."""
    return [held for held in gc.get_referents(wrapper) if isinstance(held, dict)]


def mark_unchanged(wrapper: Any) -> None:
    """Have a `DictWrapper` accept its dict as it now is: it refuses to be saved after a change that it did not see."""
    wrapper._self_last_wrapped_dict_snapshot = dict(wrapper.__wrapped__)


def replace_in_place(layer: Layer, replacement: Layer) -> None:
    """Turn `layer` into `replacement`, keeping its connections to the layers around it. The two share a `__dict__`."""
    state = vars(replacement)
    for name in ("_inbound_nodes", "_outbound_nodes", "_inbound_nodes_value", "_outbound_nodes_value"):
        if name in vars(layer):
            state[name] = vars(layer)[name]
    object.__setattr__(layer, "__class__", type(replacement))
    object.__setattr__(layer, "__dict__", state)


def function_called_by(operation: object) -> str | None:
    """For what a Functional model made of a call such as `tf.nn.relu(x)` or `keras.ops.relu(x)`, the function's name.

    None for a layer, and for a call with further arguments.
    """
    nodes = getattr(operation, "_inbound_nodes", ())
    if type(operation).__name__ == "TFOpLambda":
        is_plain = all(len(node.call_args) == 1 and not any(node.call_kwargs.values()) for node in nodes)
        return str(vars(operation)["symbol"]).rpartition(".")[2] if is_plain else None
    is_plain = not any(vars(operation).get(name) for name in ("negative_slope", "max_value", "threshold"))
    return type(operation).__name__.lower() if is_plain and not is_a(operation, "Layer") else None


def drop_keywords(layer: Layer) -> None:
    """Have Keras 2's Functional models call the layer with its tensor alone, and not `name=None` too."""
    nodes: list[Any] = list(layer._inbound_nodes)
    for node in nodes:
        if hasattr(node, "call_kwargs"):
            node.call_kwargs, node._flat_arguments = {}, list(node.call_args)
            node._single_positional_tensor_passed = True


def set_untracked(layer: Layer, name: str, value: object) -> None:
    """Set an attribute without Keras taking it for new state, which a built layer refuses."""
    object.__setattr__(layer, name, value)


def after_build(layer: Layer, action: Callable[[Layer], None]) -> None:
    """Call `action(layer)` as soon as the layer has its weights."""
    if layer.built:
        action(layer)
        return
    build = layer.build

    @unconverted
    def build_then_act(*args: Any, **kwargs: Any) -> None:
        build(*args, **kwargs)
        action(layer)

    vars(build_then_act).update(getattr(build, "__dict__", {}), __wrapped__=build)
    set_untracked(layer, "build", build_then_act)


def compile_arguments(model: Model) -> Config:
    """Keras's own record of what `compile` was called with, which is also what it saves."""
    return getattr(getattr(model, "_compile_config", None), "config", {})


def amend_compilation(model: Model, *, optimizer: Optimizer | None = None, jit_compile: bool | None = None) -> None:
    """Change what a model was compiled with and keep the rest, whatever the signature of its own `compile`."""
    if optimizer is not None:
        adapter_for(model).set_optimizer(model, optimizer)
        compile_arguments(model)["optimizer"] = optimizer
    if jit_compile is not None:
        model._jit_compile = compile_arguments(model)["jit_compile"] = jit_compile
    model.train_function = model.test_function = model.predict_function = None


def mark_jit_as_explicit(model: Model) -> None:
    """Have audits take `jit_compile` as it stands. Keras does not record whether it was asked for or is "auto"."""
    set_untracked(model, JIT_IS_EXPLICIT, True)


def reread_arguments(node: KerasNode) -> None:
    """Update the flattened copy that a Keras 3 node keeps of its arguments, after a change to them."""
    node.arguments = type(node.arguments)(*node.arguments.args, **node.arguments.kwargs)


def uses_flash_attention(layer: Layer) -> bool:
    return bool(getattr(layer, "_flash_attention", False))


def watch_mask(rnn: Any, listener: Callable[[Tensor | None], None]) -> None:
    """Tell `listener` of each mask that a Keras 3 RNN is given."""
    loop = rnn.inner_loop

    def watched(*args: Any, mask: object, **kwargs: Any) -> object:
        listener(tf.nest.flatten(mask)[0])
        return loop(*args, mask=mask, **kwargs)

    set_untracked(rnn, "inner_loop", watched)


def trainability_changed_since_compile(model: Model) -> bool:
    """Keras 2 trains the layers that were trainable at `compile`, which is how a GAN's discriminator is set up."""
    recorded = getattr(model, "_compiled_trainable_state", {})
    return any(layer.trainable != trainable for layer, trainable in recorded.items())


def will_make_metrics(item: Any) -> bool:
    """Whether this is Keras 3's holder of a model's metrics, and has yet to turn a name or a function into a metric."""
    if type(item).__name__ != "CompileMetrics" or item.built:
        return False
    given = tf.nest.flatten([item._user_metrics, item._user_weighted_metrics])
    return any(metric is not None and not hasattr(metric, "update_state") for metric in given)


def element_spec(iterator: Any) -> Nest:
    """The spec of the elements of a `tf.data` iterator, or of an iterator's spec."""
    return iterator._element_spec


def iterator_handle(iterator: Any) -> Any:
    return iterator._iterator_resource


def flat_specs(element_spec: Any) -> list[Any]:
    """The tensors that `IteratorGetNext` yields for an element."""
    return list(structure.get_flat_tensor_specs(element_spec))


def spec_of_one_replica(spec: object) -> object:
    """The first replica's spec, for a distributed dataset. Any other spec is returned as it is."""
    return getattr(spec, "_value_specs", [spec])[0]


def declared_batch_size(dataset: object) -> int | None:
    while dataset is not None:
        if (size := getattr(dataset, "_batch_size", None)) is not None:
            return None if (known := tf.get_static_value(size)) is None else int(known)
        dataset = getattr(dataset, "_input_dataset", None)
    return None

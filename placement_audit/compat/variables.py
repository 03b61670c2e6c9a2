"""Read, pin and remake TensorFlow's variables, and the Keras weights around them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from placement_audit.compat.devices import is_eager_tensor, kernels_for_op, machine_has_gpu
from placement_audit.compat.hooks import SCOPE
from placement_audit.compat.layers import own_weights
from placement_audit.compat.patch import Replacement, patched
from placement_audit.compat.tensorflow import context, distribute_lib, ops, resource_variable_ops, tf
from placement_audit.compat.types import DType, Layer, Spec, Tensor, Variable, Weight, is_a
from placement_audit.graph.trace import device_name


def handle_of(variable: object) -> Tensor | None:
    """A `tf.Variable`'s own handle. Unlike `variable.handle`, this captures nothing in a graph."""
    while (inner := getattr(variable, "_variable", None)) is not None:  # Keras 2's mixed precision wraps it
        variable = inner
    return getattr(variable, "_handle", None)


def is_variable(value: object) -> bool:
    return bool(resource_variable_ops.is_resource_variable(value))


def spec_behind(handle: Tensor) -> Spec | None:
    """The dtype, shape and name of the variable that has this handle. None for another resource, such as a table."""
    data = resource_variable_ops.get_eager_safe_handle_data(handle)
    if not (data and data.is_set and len(data.shape_and_type) == 1 and hasattr(handle, "_unique_id")):
        return None
    (held,) = data.shape_and_type
    spec: Spec = tf.TensorSpec(tf.TensorShape(held.shape), held.dtype, getattr(handle, "_name", None))
    return spec


def unique_id(variable: Variable) -> str:
    """The key under which optimizers keep a variable's slots."""
    return variable._unique_id


def mark_as_used(variables: Iterable[Variable]) -> None:
    """List these among the variables of the graph that is being built, as reading them would."""
    for variable in variables:
        resource_variable_ops.variable_accessed(variable)


def storage(weight: Any) -> Variable:
    """The `tf.Variable` behind a weight."""
    is_keras3 = is_a(weight, "Variable", "KerasVariable")
    variable: Variable = weight._value if is_keras3 else getattr(weight, "_variable", weight)
    return variable


def variables_of(layer: Layer) -> list[Weight]:
    """The weights that are variables: Keras 2 lists lookup tables among them too."""
    return [weight for weight in layer.weights if isinstance(storage(weight), tf.Variable)]


def own_variables(layer: Layer) -> list[Variable]:
    """The `tf.Variable`s behind this layer's own weights and seeds."""
    seeds = [generator.state for generator in getattr(layer, "_seed_generators", ())]
    return [each for each in map(storage, (*own_weights(layer), *seeds)) if isinstance(each, tf.Variable)]


def weight_name(weight: Weight) -> str:
    return str(getattr(weight, "path", weight.name)).removesuffix(":0")


# Devices


def remember_scope(variable: Variable, device_type: str | None) -> None:
    setattr(variable._handle, SCOPE, device_type)


def scope_is_known(handle: Tensor | None) -> bool:
    return hasattr(handle, SCOPE)


def pinned_to_cpu(handle: Tensor, dtype: DType) -> bool:
    """Whether the user put this variable on the CPU. With no GPU here, only a recorded scope can tell."""
    if scope_is_known(handle):
        return bool(getattr(handle, SCOPE) == "CPU")
    return ":CPU:" in handle.device and machine_has_gpu() and _gpu_holds_variables_of(dtype)


def is_pinned(variable: Variable) -> bool:
    return pinned_to_cpu(variable.handle, variable.dtype)


@functools.cache
def _gpu_holds_variables_of(dtype: DType) -> bool:
    on_gpu = [kernel for kernel in kernels_for_op("VarHandleOp") if kernel.device_type in ("GPU", "DEFAULT")]
    allowed = (
        [each.allowed_values.list.type for each in kernel.constraint if each.name == "dtype"] for kernel in on_gpu
    )
    return any(all(dtype.as_datatype_enum in types for types in constraints) for constraints in allowed)


def device_patches(
    variable_device: Callable[[Tensor, DType], str], tensor_device: Callable[[Tensor, DType], str]
) -> list[Replacement]:
    """Patches that have `colocate_with` write into graphs the device types that these functions give."""

    def device(original: Callable[[Variable], str], variable: Variable) -> str:
        if context.executing_eagerly() or not is_eager_tensor(variable._handle):
            return original(variable)
        return device_name(variable_device(variable._handle, variable._dtype))

    def colocate(original: Callable[..., object], leader: Tensor, /, *args: Any, **kwargs: Any) -> object:
        if is_eager_tensor(leader) and leader.dtype != tf.resource and not context.executing_eagerly():
            return ops.get_default_graph().device(device_name(tensor_device(leader, leader.dtype)))
        return original(leader, *args, **kwargs)

    return [
        (resource_variable_ops.BaseResourceVariable, "device", device),
        (ops, "_colocate_with_for_gradient", colocate),
    ]


# Making variables


def eager_variable(**arguments: Any) -> Variable:
    """The variable that `tf.Variable` makes when no creator is in force."""
    variable: Variable = resource_variable_ops.default_variable_creator_v2(None, **arguments)
    return variable


def unallocated_variable(**arguments: Any) -> Variable:
    """A variable with a handle and no value, of the class that `tf.function` makes."""

    def without_debug_name(original: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        kwargs.pop("debug_name", None)  # with it, the runtime builds and keeps a kernel for each variable
        return original(*args, **kwargs)

    with patched(resource_variable_ops.gen_resource_variable_ops, "var_handle_op", without_debug_name):
        variable: Variable = resource_variable_ops.UninitializedVariable(**arguments)
    return variable


def new_variable(like: Variable, dtype: DType, on_cpu: bool) -> Variable:
    """A variable with the value, name and settings of `like`."""
    with tf.init_scope(), tf.name_scope(""), tf.device("CPU" if on_cpu else None):
        variable: Variable = tf.Variable(
            tf.cast(like.read_value(), dtype),
            name=like.name.removesuffix(":0"),
            trainable=like.trainable,
            constraint=like.constraint,
            synchronization=like.synchronization,
            aggregation=like.aggregation,
            shape=like.shape,
        )
    for name, value in vars(like).items():
        if isinstance(value, bool):
            vars(variable).setdefault(name, value)
    if on_cpu:
        remember_scope(variable, "CPU")
    return variable


def recreate(weight: Any, *, dtype: DType | None = None, on_cpu: bool = False) -> None:
    """Give a weight another dtype or device in place, so that whatever refers to it follows."""
    old = storage(weight)
    if old is None:  # Keras 3 puts off making the variable while it infers shapes
        initialize = weight._deferred_initialize

        def initialize_then_recreate() -> None:
            initialize()
            recreate(weight, dtype=dtype, on_cpu=on_cpu)

        weight._deferred_initialize = initialize_then_recreate
        return
    on_cpu = on_cpu or is_pinned(old)
    new = new_variable(old, dtype or old.dtype, on_cpu)
    new._unique_id = old._unique_id  # optimizers find their slots by it
    old.__dict__, new.__dict__ = new.__dict__, old.__dict__
    if is_a(weight, "Variable", "KerasVariable"):
        weight._dtype = old.dtype.name


@contextlib.contextmanager
def one_replica(holders: Iterable[Any]) -> Iterator[set[str]]:
    """Leave any strategy's scope for a block, and yield the names of the strategies that were found.

    In these dicts and lists each distributed variable is swapped for its first copy. The caller puts them back.
    """
    default = distribute_lib._get_default_strategy()
    names = {type(tf.distribute.get_strategy()).__name__} if tf.distribute.has_strategy() else set()
    with contextlib.ExitStack() as stack:
        for holder in holders:
            put: Any = dict.__setitem__ if isinstance(holder, dict) else list.__setitem__
            for key, value in list(dict.items(holder) if isinstance(holder, dict) else enumerate(list.copy(holder))):
                if issubclass(type(value), tf.distribute.Strategy) and value is not default:
                    names.add(type(value).__name__)
                    # Outside any strategy a model holds None, and an optimizer the default one.
                    is_model = "_steps_per_execution" in holder or key == "_distribute_strategy"
                    put(holder, key, None if is_model else default)
                elif issubclass(type(value), tf.Variable) and hasattr(type(value), "_primary"):
                    variable = value._primary
                    put(holder, key, variable)
                    stack.callback(setattr, variable, "_distribute_strategy", variable._distribute_strategy)
                    variable._distribute_strategy = None
        distribute_lib._push_per_thread_mode(distribute_lib._get_default_replica_mode())
        stack.callback(distribute_lib._pop_per_thread_mode)
        yield names

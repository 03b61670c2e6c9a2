"""Make the variables that a trace asks for, in a way that spares a second trace and the memory of slots."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from placement_audit.compat.devices import is_eager_tensor
from placement_audit.compat.graph_building import is_in_metric_code
from placement_audit.compat.hooks import SCRATCH_GRAPH
from placement_audit.compat.keras import loaded_kerases
from placement_audit.compat.objects import will_make_metrics
from placement_audit.compat.optimizers import BUILD_METHODS, unwrapped
from placement_audit.compat.patch import Replacement, all_patched, unconverted
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.tf_functions import release_name_scope, scratch_graph
from placement_audit.compat.types import DType, Optimizer, TensorShape, Variable, is_framework_class
from placement_audit.compat.variables import eager_variable, unallocated_variable
from placement_audit.tracing.isolation import Snapshot

_PASSED_ON = ("trainable", "name", "constraint", "synchronization", "aggregation")


class VariableMaker:
    """A variable creator. `tf.function` does not see what it makes, and so does not trace again."""

    def __init__(self, *, to_keep: bool = False) -> None:
        self._to_keep = to_keep  # they are a model's weights, and outlive the trace
        self.made: list[Variable] = []
        self.unallocated: set[int] = set()  # ids of those that have a handle and no value
        self.needs_retrace = False  # the code may go another way, now that its variables exist
        self._slots = 0

    @contextlib.contextmanager
    def making_slots(self) -> Iterator[None]:
        self._slots += 1
        try:
            yield
        finally:
            self._slots -= 1

    def __call__(self, next_creator: Callable[..., Any], **kwargs: Any) -> Variable:
        initial = kwargs["initial_value"]
        symbolic = isinstance(initial, tf.Tensor) and not is_eager_tensor(initial)
        left_ops_behind = symbolic and not getattr(initial.graph, "name", "").startswith(SCRATCH_GRAPH)
        self.needs_retrace |= left_ops_behind or not (self._slots or is_in_metric_code())
        if symbolic or self._slots:
            shape, dtype = _type_of(initial, kwargs.get("shape"), kwargs.get("dtype"))
            if symbolic or shape.rank != 0:
                return self._unallocated(shape, dtype, kwargs)
        with tf.init_scope():
            if self._to_keep:
                return eager_variable(**kwargs)
            value = initial() if callable(initial) else initial
            value = tf.convert_to_tensor(getattr(value, "wrapped_value", value), kwargs.get("dtype"))
            declared = kwargs.get("shape")
            variable = self._unallocated(value.shape if declared is None else declared, value.dtype, kwargs)
            variable.assign(value)
        self.unallocated.remove(id(variable))
        return variable

    def _unallocated(self, shape: TensorShape, dtype: DType, kwargs: dict[str, Any]) -> Variable:
        """Make a variable with no value. Some ops treat a plain `ResourceVariable` unlike one from `tf.function`."""
        options = {name: kwargs.get(name) for name in _PASSED_ON}
        variable = unallocated_variable(shape=shape, dtype=dtype, **options)
        self.made.append(variable)
        self.unallocated.add(id(variable))
        return variable


def _type_of(initial: object, shape: object, dtype: object) -> tuple[TensorShape, DType]:
    if shape is None or dtype is None:
        with scratch_graph():
            value = tf.convert_to_tensor(initial() if callable(initial) else initial, dtype)
        shape, dtype = value.shape if shape is None else shape, value.dtype
    return tf.TensorShape(shape), tf.as_dtype(dtype)


def unallocated_slots(snapshot: Snapshot, maker: VariableMaker) -> contextlib.AbstractContextManager[None]:
    """Have each optimizer that is used in the block make its slots through `maker`."""
    prepared: set[int] = set()
    metrics_unbuilt = any(map(will_make_metrics, snapshot.objects))

    def prepare(optimizer: Optimizer) -> None:
        if id(optimizer) in prepared:
            return
        prepared.add(id(optimizer))
        snapshot.add(optimizer)  # in case only the step's own code knew of it
        for method in BUILD_METHODS:
            if hasattr(type(optimizer), method):
                vars(optimizer)[method] = _building(optimizer, method, maker, metrics_unbuilt)
        if (inner := getattr(optimizer, "inner_optimizer", None)) is not None:
            prepare(inner)

    def update(original: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        prepare(optimizer)
        # Keras 3's loss scaling uses a constant until it is built, and an optimizer of the user's may do the like.
        if getattr(optimizer, "built", None) is False:
            maker.needs_retrace |= hasattr(optimizer, "inner_optimizer") or not is_framework_class(type(optimizer))
        return original(optimizer, *args, **kwargs)

    replacements: list[Replacement] = []
    for keras in loaded_kerases():
        replacements += [(*entry_point, update) for entry_point in keras.optimizer_entry_points()]
        if keras.major == 3:  # early releases compute a metric's zeros in the step's graph
            replacements.append((keras.api.metrics.Metric, "add_variable", _add_metric_variable))
    return all_patched(replacements)


def _add_metric_variable(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with contextlib.nullcontext() if tf.executing_eagerly() else scratch_graph():
        return original(*args, **kwargs)


def _building(
    optimizer: Optimizer, method: str, maker: VariableMaker, more_variables_to_come: bool
) -> Callable[..., Any]:
    """Wrap `build` so that it leaves the graph as in the second trace, which is the one that `fit` keeps."""
    build = getattr(optimizer, method)
    inner = unwrapped(optimizer)

    @unconverted
    def build_without_allocating(*args: Any, **kwargs: Any) -> Any:
        graph = tf.compat.v1.get_default_graph()
        eager = tf.executing_eagerly()
        # Most releases fill a tensor with zeros before they ask for the variable. The user's own `build` may keep one.
        describes = method == "build" and is_framework_class(type(inner))
        ops_before = graph.version
        with maker.making_slots(), scratch_graph() if describes else contextlib.nullcontext():
            result = build(*args, **kwargs)
        retraced = maker.made or more_variables_to_come
        if retraced and not eager and graph.version != ops_before:  # it left ops that a second trace would lack
            maker.needs_retrace = True
        elif retraced and not eager:
            release_name_scope(graph)
        return result

    return build_without_allocating

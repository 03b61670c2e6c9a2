"""Trace a Keras 3 optimizer's update twice for each kind of variable, and copy its ops for the other variables.

Keras 3 writes each update out in some forty ops, which are half of a training step. Keras 2 uses far fewer.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

from placement_audit.compat import graph_building, optimizers
from placement_audit.compat.keras import loaded_kerases
from placement_audit.compat.patch import all_patched
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Optimizer, Tensor, Variable, Weight, is_stock_module
from placement_audit.compat.variables import handle_of, mark_as_used, storage
from placement_audit.tracing.op_provenance import OriginRecorder

# These update element by element, so their ops depend on neither the name nor the number of elements of a variable.
ELEMENTWISE = ("Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "Ftrl", "Lion", "Nadam", "RMSprop", "SGD")


def updates_copied(origins: OriginRecorder | None = None) -> contextlib.AbstractContextManager[None]:
    """Copy updates in this thread. The graph is the same as without, node for node."""
    apis = [keras.api.optimizers for keras in loaded_kerases() if keras.major == 3]
    classes = [getattr(api, name) for api in apis for name in ELEMENTWISE if hasattr(api, name)]
    copier = _UpdateCopier(classes, origins)
    stock = [cls for cls in classes if "update_step" in vars(cls) and is_stock_module(cls.update_step.__module__)]
    return all_patched((cls, "update_step", copier.update_step) for cls in stock)


class _UpdateCopier:
    def __init__(self, classes: list[type], origins: OriginRecorder | None) -> None:
        self._origins = origins
        self._classes = classes
        self._slots: dict[int, Callable[[Weight], dict[str, Weight]]] = {}  # by id of the optimizer
        self._recordings: dict[tuple[object, ...], graph_building.Recording | None] = {}

    def update_step(
        self, original: Callable[..., object], optimizer: Optimizer, gradient: Tensor, variable: Variable, rate: object
    ) -> object:
        update = functools.partial(original, optimizer, gradient, variable, rate)
        graph = tf.compat.v1.get_default_graph()
        is_dense = isinstance(gradient, tf.Tensor) and gradient.shape.rank is not None
        if type(optimizer) not in self._classes or not is_dense or not graph_building.can_replay_in(graph, gradient):
            return update()
        if id(optimizer) not in self._slots:
            self._slots[id(optimizer)] = optimizers.slot_lookup(optimizer)
        slots = self._slots[id(optimizer)](variable)
        variables = [storage(weight) for weight in (variable, *slots.values())]
        handles = [handle for handle in map(handle_of, variables) if handle is not None]
        if len(handles) < len(variables):
            return update()
        states = [
            (each.dtype, graph_building.is_captured(graph, h)) for each, h in zip(variables, handles, strict=True)
        ]
        # Keras's `add` makes a BiasAdd where all dimensions but one are 1.
        shapes = [tuple(size and min(size, 2) for size in each.shape) for each in (gradient, variable)]
        rate_key = rate if isinstance(rate, float) else id(rate)
        kind = (graph, graph.get_name_scope(), id(optimizer), rate_key, gradient.dtype, *shapes, *slots, *states)
        if kind not in self._recordings:
            self._recordings[kind] = None  # the first update also captures what all share, such as the step count
            return update()
        recording = self._recordings[kind]
        if recording is None:
            self._recordings[kind] = graph_building.Recording(graph, update, [gradient, *handles])
        elif recording.can_replay:
            copies = recording.replay([gradient, *handles])
            if self._origins is not None:
                self._origins.add(graph, copies)
            mark_as_used(variables)
        else:
            update()
        return None

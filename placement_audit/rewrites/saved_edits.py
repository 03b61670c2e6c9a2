"""Changes to one layer that its owner's config cannot express, so that they are made again after loading."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from placement_audit.compat import model_editing
from placement_audit.compat.classes import is_a
from placement_audit.compat.keras import adapter_for
from placement_audit.compat.layers import children, own_weights
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.variables import recreate
from placement_audit.rewrites.editor import WeightMapping

Step = str | int  # an attribute's name, a dict's key or a list's index


def pin(layer: Any, position: int, shape: Sequence[int]) -> None:
    """Move one of the layer's own weights to the CPU, now or when it is built."""

    def move(layer: Any) -> None:
        for weight in own_weights(layer)[position : position + 1]:
            if list(weight.shape) == list(shape):
                recreate(weight, on_cpu=True)

    _now_and_after_build(layer, move)


def float32(layer: Any) -> None:
    """Make the layer and those in it compute in float32, now and as they are built."""

    def narrow(layer: Any) -> None:
        if layer.dtype_policy.name == "float64":
            adapter_for(layer).set_policy(layer, "float32")
        for weight in own_weights(layer):
            if getattr(weight, "dtype", None) == "float64":
                recreate(weight, dtype=tf.float32)
        for child in children(layer):
            float32(child)

    _now_and_after_build(layer, narrow)


def recurrent(layer: Any, arguments: dict[str, Any]) -> list[WeightMapping]:
    """Make an RNN anew with other arguments. `RNN(LSTMCell(...))` becomes an LSTM, and likewise for GRU."""
    keras, config, cls = adapter_for(layer).api, layer.get_config(), type(layer)
    if not is_a(layer, "LSTM", "GRU"):
        cls = keras.layers.LSTM if is_a(layer.cell, "LSTMCell") else keras.layers.GRU
        config = {**layer.cell.get_config(), **config}
        del config["cell"]
    new = cls.from_config({**config, **arguments})
    mappings = []
    if layer.built:
        batch = tf.nest.flatten(layer.states)[0].shape[0] if layer.stateful else None
        with tf.init_scope(), tf.name_scope(layer.name):
            new.build((batch, None, layer.cell.kernel.shape[0]))
        mappings = [WeightMapping(getattr(new.cell, name), getattr(layer.cell, name)) for name in _KERNELS]
        if layer.cell.bias is None:
            new.cell.bias.assign(np.zeros(new.cell.bias.shape, new.cell.bias.numpy().dtype))
        elif len(new.cell.bias.shape) > len(layer.cell.bias.shape):  # reset_after adds a recurrent bias
            mappings.append(WeightMapping(new.cell.bias, layer.cell.bias, lambda bias: np.stack([bias, bias * 0])))
        else:
            mappings.append(WeightMapping(new.cell.bias, layer.cell.bias))
        if layer.stateful:
            mappings += map(WeightMapping, tf.nest.flatten(new.states), tf.nest.flatten(layer.states))
        for mapping in mappings:
            mapping.new.assign(mapping.transform(mapping.old.numpy()))
    model_editing.replace_in_place(layer, new)
    return mappings


_KERNELS = ("kernel", "recurrent_kernel")
EDITS: dict[str, Callable[..., Any]] = {"pin": pin, "float32": float32, "recurrent": recurrent}


def path_along(route: Sequence[Any]) -> list[Step]:
    """The attributes that lead along a chain of layers. Names would not do: Keras numbers them anew on loading."""
    path: list[Step] = []
    for parent, child in itertools.pairwise(route):
        public_first = sorted(vars(parent).items(), key=lambda item: (item[0].startswith("_"), item[0] == "_layers"))
        path += _search(dict(public_first), child, depth=4) or []
    return path


def when_present(holder: Any, path: Sequence[Step], action: Callable[[Any], Any]) -> None:
    """Call `action` on the layer at the end of `path`, as soon as it exists: `build` may be what makes it."""
    item: Any = holder
    for position, step in enumerate(path):
        item = _content(item).get(step)
        if item is None:
            if not holder.built:
                model_editing.after_build(holder, lambda built: when_present(built, path, action))
            return
        if is_a(item, "Layer"):
            when_present(item, path[position + 1 :], action)
            return
    action(item)


def _now_and_after_build(layer: Any, action: Callable[[Any], None]) -> None:
    action(layer)
    if not layer.built:
        model_editing.after_build(layer, action)


def _content(item: object) -> dict[Any, Any]:
    if is_a(item, "Layer"):
        return dict(vars(item))
    if isinstance(item, dict):
        return dict(item)
    return dict(enumerate(item)) if isinstance(item, list | tuple) else {}


def _search(container: Any, wanted: Any, depth: int) -> list[Step] | None:
    for step, item in _content(container).items():
        if not isinstance(step, str | int):
            continue
        if item is wanted:
            return [step]
        if depth and not is_a(item, "Layer") and (rest := _search(item, wanted, depth - 1)):
            return [step, *rest]
    return None

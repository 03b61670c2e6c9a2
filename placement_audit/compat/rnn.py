"""Keras's LSTM and GRU: the arguments that their fused GPU kernel needs."""

from __future__ import annotations

from typing import Any

from packaging.version import Version

from placement_audit.compat.keras import Keras
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Layer

_NEEDED: dict[str, object] = {
    "activation": "tanh",
    "recurrent_activation": "sigmoid",
    "recurrent_dropout": 0.0,
    "dropout": 0.0,  # in some releases
    "unroll": False,
    "use_bias": True,
    "reset_after": True,
    "use_cudnn": "auto",
}
_READ_AT_EACH_CALL = ("dropout", "recurrent_dropout")


def obstacles_to_fusing(keras: Keras, layer: Layer, *, constructor_only: bool = False) -> tuple[str, ...] | None:
    """The arguments that prevent fusing, as they would be written. None for a layer that is not recurrent.

    With `constructor_only`, those that Keras 3's constructor looks at when it decides whether XLA may be used.
    """
    layers = keras.api.layers
    if not isinstance(layer, layers.RNN):
        return None
    if not isinstance(layer, layers.LSTM | layers.GRU):
        name = type(layer).__name__
        return (f"RNN({type(layer.cell).__name__})" if name == "RNN" else name,)
    return tuple(
        f'{name}="{value}"' if isinstance(value, str) else f"{name}={value}"
        for name, value in _unfit_arguments(keras, layer).items()
        if not (constructor_only and name in _READ_AT_EACH_CALL)
    )


def has_fused_kernel(keras: Keras, layer: Any) -> bool:
    """Whether a recurrent layer computes what the fused kernel does, given the right arguments."""
    layers = keras.api.layers
    is_bare = type(layer) is layers.RNN and type(layer.cell) in (layers.LSTMCell, layers.GRUCell)
    return is_bare or isinstance(layer, layers.LSTM | layers.GRU)


def declared_time_steps(keras: Keras, layer: Layer) -> int | None:
    """The length of the sequences that a Functional or Sequential model gives the layer, if it is always the same."""
    shapes = [inputs[0].shape for call in layer._inbound_nodes if (inputs := keras.node_inputs(call))]
    axis = 0 if getattr(layer, "time_major", False) else 1
    lengths = {shape[axis] if len(shape) > 2 else None for shape in map(tuple, shapes)}
    return lengths.pop() if len(lengths) == 1 else None


def changes_for_fusing(keras: Keras, layer: Any) -> dict[str, object]:
    """New arguments for an RNN with an LSTM or GRU cell. Recurrent dropout becomes input dropout where that fuses."""
    changes: dict[str, object] = {}
    for name in _unfit_arguments(keras, layer):
        changes[name] = _NEEDED[name]
        if name == "recurrent_dropout":
            rate = float(layer.cell.dropout or layer.cell.recurrent_dropout)
            changes["dropout"] = 0.0 if _input_dropout_prevents_fusing(keras) else rate
    return changes


def _unfit_arguments(keras: Keras, layer: Any) -> dict[str, object]:
    unfit: dict[str, object] = {}
    for name, needed in _NEEDED.items():
        value = getattr(layer if name in ("unroll", "use_cudnn") else layer.cell, name, needed)
        if name.endswith("activation"):
            if not _is_function(keras, value, str(needed)):
                unfit[name] = getattr(value, "__name__", type(value).__name__)
        elif bool(value) != bool(needed) and (name != "dropout" or _input_dropout_prevents_fusing(keras)):
            unfit[name] = value
    return unfit


def _is_function(keras: Keras, function: object, name: str) -> bool:
    modules = (keras.api.activations, tf, getattr(keras.api, "ops", None))
    return any(function is getattr(module, name, None) for module in modules)


def _input_dropout_prevents_fusing(keras: Keras) -> bool:
    """Keras 3.0 to 3.3 give up the fused kernel for `dropout`, as all do for `recurrent_dropout`."""
    return keras.major == 3 and Version(keras.api.__version__).release[:2] <= (3, 3)

"""Keep a rewrite through saving and loading where Keras's own layers cannot express it.

The layer gets a subclass, made at run time, whose config is the layer's own with one more entry:

    "placement_audit": {"version": 1, "keras": 3, "base": [module, name, registered name],
                        "ops": [names of equivalent ops], "edits": [[path, edit, arguments], ...]}

Saved files name this module and `REGISTERED_NAME`, so neither may change.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import itertools
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from placement_audit.compat import objects
from placement_audit.compat.interception import call_as_converted
from placement_audit.compat.keras import adapter_for, major_of
from placement_audit.compat.layers import children, descendants, own_weights, routes
from placement_audit.compat.patch import unconverted
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Layer, Model, is_a, is_stock, is_stock_module
from placement_audit.compat.variables import recreate
from placement_audit.errors import AuditError
from placement_audit.rewrites.editor import WeightMapping, replace_layer
from placement_audit.rewrites.equivalents import check_names, equivalent_ops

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
    if not layer.built:
        return replace_layer(layer, new, [])
    mappings = _build_like(new, layer)
    mappings += (WeightMapping(getattr(new.cell, name), getattr(layer.cell, name)) for name in _KERNELS)
    if layer.cell.bias is None:
        new.cell.bias.assign(np.zeros(new.cell.bias.shape, new.cell.bias.numpy().dtype))
    elif len(new.cell.bias.shape) > len(layer.cell.bias.shape):  # reset_after adds a recurrent bias
        mappings.append(WeightMapping(new.cell.bias, layer.cell.bias, lambda bias: np.stack([bias, bias * 0])))
    else:
        mappings.append(WeightMapping(new.cell.bias, layer.cell.bias))
    return replace_layer(layer, new, mappings)


def from_cell(layer: Any) -> list[WeightMapping]:
    """Turn an LSTM or GRU into `RNN(cell)`, which has no fused kernel. Keras 3 does not save `use_cudnn=False`."""
    rnn = adapter_for(layer).api.layers.RNN
    new = rnn(**{**rnn.get_config(layer), "cell": layer.cell})
    new.activity_regularizer = layer.activity_regularizer
    return replace_layer(layer, new, _build_like(new, layer) if layer.built else [])


def _build_like(new: Any, old: Any) -> list[WeightMapping]:
    """Build an RNN for the inputs of another. Returns the mappings of the states that it keeps between calls."""
    states = tf.nest.flatten(old.states) if old.stateful else []
    batch = states[0].shape[0] if states else None
    leading = (None, batch) if getattr(old, "time_major", False) else (batch, None)
    with tf.init_scope(), tf.name_scope(old.name):
        new.build((*leading, old.cell.kernel.shape[0]))
    return list(map(WeightMapping, tf.nest.flatten(new.states), states))


_KERNELS = ("kernel", "recurrent_kernel")
EDITS: dict[str, Callable[..., Any]] = {"pin": pin, "float32": float32, "recurrent": recurrent, "from-cell": from_cell}


def _path_along(route: Sequence[Any]) -> list[Step]:
    """The attributes that lead along a chain of layers. Names would not do: Keras numbers them anew on loading."""
    path: list[Step] = []
    for parent, child in itertools.pairwise(route):
        public_first = sorted(vars(parent).items(), key=lambda item: (item[0].startswith("_"), item[0] == "_layers"))
        path += _search(dict(public_first), child, depth=4) or []
    return path


def _when_present(holder: Any, path: Sequence[Step], action: Callable[[Any], Any]) -> None:
    """Call `action` on the layer at the end of `path`, as soon as it exists: `build` may be what makes it."""
    item: Any = holder
    for position, step in enumerate(path):
        item = _content(item).get(step)
        if item is None:
            if not holder.built:
                objects.after_build(holder, lambda built: _when_present(built, path, action))
            return
        if is_a(item, "Layer"):
            _when_present(item, path[position + 1 :], action)
            return
    action(item)


def _now_and_after_build(layer: Any, action: Callable[[Any], None]) -> None:
    action(layer)
    if not layer.built:
        objects.after_build(layer, action)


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


VERSION = 1
REGISTERED_NAME = "placement_audit>Rewritten"
_KEY = "placement_audit"
_STATE = "_placement_audit_rewrites"  # JSON text, which Keras neither tracks nor wraps
_STEPS = ("train_step", "test_step")  # they compute the loss, which `__call__` does not


class Rewritten:
    """Stands in a saved file for a layer that placement-audit has rewritten."""

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        config = dict(config)
        record = config.pop(_KEY, None)
        version = record.get("version") if isinstance(record, dict) else None
        if version != VERSION:
            raise AuditError(
                f"This model's rewrites are in format {version!r}, and this placement-audit reads format {VERSION}: "
                "upgrade placement-audit."
            )
        try:
            module, name, registered_name = record["base"]
            planned = [(list(path), EDITS[edit], dict(arguments)) for path, edit, arguments in record["edits"]]
            for _, edit, arguments in planned:
                inspect.signature(edit).bind(None, **arguments)
            check_names(record["ops"])
            uses_tf_keras = record["keras"] == 2 and "tf_keras" in sys.modules
        except (KeyError, TypeError, ValueError) as error:
            raise AuditError(f"The record of this model's rewrites is damaged ({error!r}).") from error
        keras = importlib.import_module("tf_keras" if uses_tf_keras else "keras")
        _register(keras)  # for the layers inside, if this Keras was imported after this module
        layer = _deserialize(keras, module, name, registered_name, config, custom_objects)
        for path, edit, arguments in planned:
            _when_present(layer, path, functools.partial(edit, **arguments))
        _extend(layer, record["ops"], record["edits"])
        return layer


def _deserialize(
    keras: ModuleType, module: str, name: str, registered: str | None, config: Any, custom_objects: Any
) -> Any:
    """Keras decides what the names stand for, under the same rules of safety as for any other layer."""
    if major_of(keras) == 2:  # in .h5 files and SavedModels, Keras 2 goes by `class_name` alone
        if registered and keras.utils.get_registered_object(registered, custom_objects):
            name = registered
        elif is_stock_module(module):
            return keras.layers.deserialize({"class_name": name, "config": config}, custom_objects)
    described = {"module": module, "class_name": name, "registered_name": registered, "config": config}
    return keras.utils.deserialize_keras_object(described, custom_objects=custom_objects)


def use_equivalents(model: Model, layer: Layer, names: Iterable[str]) -> None:
    """From now on, and after loading, `layer` builds these ops out of others."""
    for route in _from_owners(model, layer):
        _extend(route[0], names, [])
    _announce(model)


def remember(model: Model, layer: Layer, edit: str, **arguments: Any) -> None:
    """Have the edit, which the caller has made, made again when the model is loaded."""
    for route in _from_owners(model, layer):
        _extend(route[0], [], [[_path_along(route), edit, arguments]])
    _announce(model)


def is_rebuilt_by_code(model: Model, layer: Layer) -> bool:
    """Whether loading runs code of the user's to make this layer, in place of reading its own config."""
    return any(not is_stock(real_class(part)) for route in _from_owners(model, layer) for part in route[:-1])


def real_class(layer: Layer) -> type:
    return type(layer).__bases__[0] if type(layer).__module__ == __name__ else type(layer)


def is_used_by(model: Model) -> bool:
    return any(_STATE in vars(layer) for layer in descendants(model))


def _from_owners(model: Model, layer: Layer) -> Iterator[list[Any]]:
    """The routes to `layer` from its owners: the innermost layers that are sure to be saved as they are now."""
    for route in routes(model, layer):
        graphs = [is_a(part, "Functional", "Sequential") and is_stock(real_class(part)) for part in route]
        yield route[graphs.index(False) if False in graphs else -1 :]


def _announce(model: Model) -> None:
    """Keras 2 imports the module of the outermost model's class by itself, but not that of a layer's."""
    if adapter_for(model).major == 2:
        _extend(model, [], [])


def _state(layer: Layer) -> dict[str, list[Any]]:
    return dict(json.loads(vars(layer).get(_STATE, '{"ops": [], "edits": []}')))


def _extend(layer: Layer, names: Iterable[str], new_edits: list[Any]) -> None:
    state = _state(layer)
    state["ops"] = sorted({*state["ops"], *names})
    state["edits"] += [edit for edit in new_edits if edit not in state["edits"]]
    objects.set_untracked(layer, _STATE, json.dumps(state))
    base, keras = real_class(layer), adapter_for(layer).api
    objects.set_untracked(layer, "__class__", _subclass(base, keras))


@functools.cache
def _subclass(base: Any, keras: ModuleType) -> type:
    is_exported = getattr(keras.layers, base.__name__, None) is base
    identity = [
        "keras.layers" if is_exported else base.__module__,
        base.__name__,
        None if is_exported else keras.utils.get_registered_name(base),
    ]
    header = {"version": VERSION, "keras": major_of(keras), "base": identity}

    @functools.wraps(base.get_config)  # Keras writes a config by itself if the method is marked as its own
    def get_config(self: Any) -> dict[str, Any]:
        return {**base.get_config(self), _KEY: {**header, **_state(self)}}

    def from_config(config: dict[str, Any], custom_objects: Any = None) -> Any:
        return Rewritten.from_config(config, custom_objects) if _KEY in config else base.from_config(config)

    members = {name: _with_equivalents(base, name) for name in ("__call__", *_STEPS) if hasattr(base, name)}
    members |= {"get_config": get_config, "from_config": staticmethod(from_config), "__module__": __name__}
    # Keras 2 would take a class with a built-in name for the built-in.
    name = f"Rewritten{base.__name__}" if is_stock(base) else base.__name__
    cls: type = type(base)(name, (base,), members)
    _register(keras, cls)
    return cls


def _with_equivalents(base: Any, name: str) -> Any:
    method: Callable[..., Any] = getattr(base, name)

    @unconverted
    @functools.wraps(method)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        with equivalent_ops(*_state(self)["ops"]):
            return call_as_converted(method, self, *args, **kwargs)

    return run


def _register(keras: ModuleType, cls: type | None = None) -> None:
    """Have `cls` saved under the registered name, and that name loaded by `Rewritten`."""
    registry = keras.utils.get_custom_objects()
    if cls is not None:
        registry.pop(REGISTERED_NAME, None)
        keras.utils.register_keras_serializable(*REGISTERED_NAME.split(">"))(cls)
    # An .h5 file gives the outermost model's class by its bare name.
    registry.update(dict.fromkeys((REGISTERED_NAME, "RewrittenFunctional", "RewrittenSequential"), Rewritten))


# Once Keras 2 has imported this module, it looks for the registered name here.
globals()[REGISTERED_NAME] = Rewritten
for _keras in (tf.keras, sys.modules.get("keras"), sys.modules.get("tf_keras")):
    if _keras is not None:
        _register(_keras)

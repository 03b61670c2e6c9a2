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
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

from placement_audit.compat import model_editing
from placement_audit.compat.classes import is_a, is_stock, is_stock_module
from placement_audit.compat.keras import adapter_for, major_of
from placement_audit.compat.layers import descendants, routes
from placement_audit.compat.patch import unconverted
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Layer, Model
from placement_audit.errors import AuditError
from placement_audit.rewrites import saved_edits
from placement_audit.rewrites.ops.equivalents import check_names, equivalent_ops
from placement_audit.rewrites.ops.interception import call_as_converted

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
            planned = [
                (list(path), saved_edits.EDITS[edit], dict(arguments)) for path, edit, arguments in record["edits"]
            ]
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
            saved_edits.when_present(layer, path, functools.partial(edit, **arguments))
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
        _extend(route[0], [], [[saved_edits.path_along(route), edit, arguments]])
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
    model_editing.set_untracked(layer, _STATE, json.dumps(state))
    base, keras = real_class(layer), adapter_for(layer).api
    model_editing.set_untracked(layer, "__class__", _subclass(base, keras))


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

"""Record two things that TensorFlow and Keras do not: each variable's device scope, and the line that made each layer.

The hooks only observe. Starting them imports neither package: each goes in when its module has been imported.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

from placement_audit import errors
from placement_audit.compat.frames import callers, is_ours, is_users_file, location
from placement_audit.compat.patch import ImportWatcher, Patch, assigned, patch
from placement_audit.compat.types import is_a

SWITCH = "PLACEMENT_AUDIT_HOOKS"  # 0: never but during a trace. 1: also in a pytest run that shows no use of them
_PLUGIN = "placement_audit.testing.plugin"

# On a variable's handle: the device type that it was made under, or None if it was made under no scope.
SCOPE = "_placement_audit_scope"
SCRATCH_GRAPH = "placement_audit_scratch"  # a graph that stands in for eager execution, where that would allocate

Guard = Callable[[], contextlib.AbstractContextManager[None]]  # keeps a hook's faults from the user's code


class _Colocation(threading.local):
    """In eager mode `colocate_with(v)` opens a scope with v's device, which is no choice of the user's."""

    leader: object = None
    scope: str = ""


_colocation = _Colocation()


def watch_variable_scopes(resource_variable_ops: ModuleType, guard: Guard) -> Iterator[Patch]:
    """With no GPU every variable is on the CPU, and only this record tells which were put there on purpose."""
    ops, context = resource_variable_ops.ops, resource_variable_ops.context
    owns_its_handle = resource_variable_ops.ResourceVariable, resource_variable_ops.UninitializedVariable

    def record(variable: object) -> None:
        handle = getattr(variable, "_handle", None)
        if isinstance(variable, owns_its_handle) and isinstance(handle, ops.EagerTensor):
            leader = getattr(_colocation.leader, "_handle", None)
            if leader is None or _colocation.scope != context.context().device_name:
                setattr(handle, SCOPE, context.context().device_spec.device_type)
            elif hasattr(leader, SCOPE):
                setattr(handle, SCOPE, getattr(leader, SCOPE))

    def initialize(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if args and "graph_element" in kwargs:  # else it wraps an existing handle, which was not made here
            with guard():
                record(args[0])

    def colocate(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        scope = original(*args, **kwargs)
        if args and hasattr(args[0], "_handle"):
            with guard():
                if context.executing_eagerly() or getattr(ops.get_default_graph(), "name", None) == SCRATCH_GRAPH:
                    return _following(args[0], scope, context.context())
        return scope

    yield patch(resource_variable_ops.BaseResourceVariable, "__init__", initialize)
    yield patch(ops, "_colocate_with_for_gradient", colocate)


@contextlib.contextmanager
def _following(leader: object, scope: contextlib.AbstractContextManager[object], runtime: Any) -> Iterator[None]:
    wrapped = getattr(leader, "_variable", leader)  # Keras 2's mixed precision wraps the variable that has the handle
    with scope, assigned(_colocation, "leader", wrapped), assigned(_colocation, "scope", runtime.device_name):
        yield


lines: dict[int, str] = {}  # by id of the layer, operation or record of `compile`, while it lives


def watch_lines(class_name: str, module: ModuleType, guard: Guard) -> Iterator[Patch]:
    """Patch `__new__`. A wrapper around `__init__` would become the origin of Keras's warnings there."""

    def new(original: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        made = original(*args, **kwargs)
        if class_name == "Layer" or not is_a(made, "Layer"):  # a layer is an operation too, and is recorded once
            _record(made, guard)
        return made

    yield patch(getattr(module, class_name), "__new__", new)


def watch_compile(module: ModuleType, guard: Guard) -> Iterator[Patch]:
    """Patch the record that `compile` makes, and not `compile`, which has warnings of its own."""

    def init(original: Callable[..., None], record: object, /, *args: Any, **kwargs: Any) -> None:
        original(record, *args, **kwargs)
        _record(record, guard, past_our_frames=True)  # `check` wraps `compile`

    yield patch(getattr(module, "SerializableDict", None) or module.Config, "__init__", init)  # Keras 3's, or 2's


def compile_line(model: object) -> str | None:
    return lines.get(id(getattr(model, "_compile_config", None)))


def _record(made: object, guard: Guard, *, past_our_frames: bool = False) -> None:
    with guard():
        if line := _constructing_line(past_our_frames):
            lines[id(made)] = line
            weakref.finalize(made, lines.pop, id(made), None).atexit = False


def _constructing_line(past_our_frames: bool) -> str | None:
    """The innermost line of the user's. None for a layer that this package makes."""
    # This reads no frame's `f_locals`, which would keep the user's deleted locals alive.
    for frame in itertools.dropwhile(lambda f: f.f_globals.get("__name__") in (__name__, Patch.__module__), callers()):
        file = frame.f_code.co_filename
        if is_ours(file) and not past_our_frames:
            break
        if frame.f_code.co_name != "__new__" and is_users_file(file):
            return location(file, frame.f_lineno)
    return None


class _Hook(NamedTuple):
    task: str
    last_name: str  # the module defines this after all that the hook needs
    install: Callable[[ModuleType, Guard], Iterator[Patch]]


_SCOPES = _Hook("Recording the device scopes of variables", "UninitializedVariable", watch_variable_scopes)
_LAYERS = _Hook("Recording the lines that make layers", "Layer", functools.partial(watch_lines, "Layer"))
_OPERATIONS = _Hook("Recording the lines that call keras.ops", "Operation", functools.partial(watch_lines, "Operation"))
_COMPILING = _Hook("Recording the lines of compile", "SafeModeScope", watch_compile)
_HOOKS = {
    "tensorflow.python.ops.resource_variable_ops": _SCOPES,
    "keras.src.layers.layer": _LAYERS,
    "keras.src.engine.base_layer": _LAYERS,
    "tf_keras.src.engine.base_layer": _LAYERS,
    "keras.src.ops.operation": _OPERATIONS,
    "keras.src.saving.serialization_lib": _COMPILING,
    "tf_keras.src.saving.serialization_lib": _COMPILING,
}

faults: list[str] = []  # each report lists these as unchecked
_installed: set[str] = set()  # the modules that have their hook
_undo = contextlib.ExitStack()
_is_on = False


def start() -> None:
    """Start the hooks for good, unless the user has switched them off. A second call does nothing."""
    if os.environ.get(SWITCH) != "0":
        _start()


def start_on_import() -> None:
    """Start the hooks, unless pytest is importing this package only because it is installed."""
    importing = (frame for frame in callers() if frame.f_code.co_filename.startswith("<frozen importlib"))
    if os.environ.get(SWITCH) == "1" or all(frame.f_locals.get("name") != _PLUGIN for frame in importing):
        start()


@contextlib.contextmanager
def running() -> Iterator[None]:
    """Run the hooks for a block even if they are off: a trace needs the scopes of the variables that it makes."""
    was_on = _is_on
    _start()
    try:
        yield
    finally:
        if not was_on and os.environ.get(SWITCH) == "0":
            _stop()


def _start() -> None:
    global _is_on
    if not _is_on:
        _is_on = True
        _undo.enter_context(ImportWatcher(_HOOKS, _install_where_loaded))
        _install_where_loaded()


def _stop() -> None:
    global _is_on
    _is_on = False
    _installed.clear()
    _undo.close()


def _install_where_loaded() -> None:
    for name, hook in _HOOKS.items():
        if name not in _installed and hasattr(sys.modules.get(name), hook.last_name):
            _installed.add(name)
            guard = functools.partial(errors.reported, hook.task, faults)
            with guard():
                for made in hook.install(sys.modules[name], guard):
                    _undo.push(made)

"""Keep a trace from changing objects, seeds, or the caches of `tf.function`s."""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
import random
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from placement_audit.compat import devices, objects, references, tf_functions
from placement_audit.compat.devices import is_eager_tensor
from placement_audit.compat.frames import is_users, owner_of
from placement_audit.compat.keras import loaded_kerases
from placement_audit.compat.patch import LOCK, patched
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.tf_functions import Function
from placement_audit.compat.types import TfFunction, is_framework_class

_ATOMS = frozenset({str, bytes, int, float, bool, complex, type(None)})
MAX_CONTAINER_LENGTH = 100_000  # anything longer is data, which tracing does not change
_OPAQUE = (tf.Tensor, tf.Variable, tf.Graph, tf.Operation, tf.data.Dataset, tf.distribute.Strategy, tf.TypeSpec, type)


class Snapshot:
    """The contents of every container that some objects lead to.

    What belongs to a Keras or TensorFlow object is always put back. The user's own lists and objects are put back
    only if a trace left a tensor, variable or layer in them, so that a counter or a log keeps what their code wrote.
    """

    def __init__(self, *roots: object) -> None:
        self.objects: list[Any] = []  # the Keras and TensorFlow objects found
        self._seen: dict[int, Any] = {}
        self._saved: list[tuple[Any, list[Any], bool]] = []
        self.add(*roots)

    def add(self, *roots: object, owned: bool = False) -> None:
        """With `owned`, the roots count as Keras's own, and are always put back."""
        pending = [(root, owned) for root in roots]
        while pending:
            item, owned = pending.pop()
            cls: Any = type(item)
            if cls in _ATOMS or id(item) in self._seen:
                continue
            self._seen[id(item)] = item
            if _holds_framework_state(cls):
                self.objects.append(item)
                owned = True
            elif cls in (types.FunctionType, type, Function):
                owned = False
            for holder in _holders(item, owned):
                self._seen[id(holder)] = holder
                contents = _contents(holder)
                self._saved.append((holder, contents, owned))
                pending.extend([(child, owned) for child in contents if type(child) not in _ATOMS])
            pending.extend([(child, owned) for child in _references(item)])

    def holders(self) -> Iterator[Any]:
        """The dicts and lists that will be put back, and so may be changed freely."""
        return (holder for holder, _, owned in self._saved if owned and isinstance(holder, dict | list))

    def users_code(self) -> Iterator[Any]:
        """The user's classes and functions that were met."""
        for item in self._seen.values():
            if type(item) is types.FunctionType:
                if owner_of(item.__code__.co_filename) != "framework":
                    yield item
            elif issubclass(type(item), type) and not is_framework_class(item):
                yield item

    def fingerprint(self) -> int:
        """A hash that changes with anything that was found, except for values inside tensors and arrays."""
        return hash(tuple(hash(tuple(_identity(item) for item in contents)) for _, contents, _ in self._saved))

    def restore(self) -> None:
        for holder, before, owned in self._saved:
            now = _contents(holder)
            if len(now) == len(before) and all(map(operator.is_, now, before)):
                continue
            if owned or _gained_graph_state(before, now):
                _refill(holder, before)


def _identity(item: object) -> object:
    return item if type(item) in _ATOMS else id(item)


@functools.lru_cache(maxsize=1024)
def _holds_framework_state(cls: type) -> bool:
    if issubclass(cls, (*_OPAQUE, Function, tf.types.experimental.ConcreteFunction)):
        return False
    return objects.holds_framework_state(cls)


def _is_users(cls: type) -> bool:
    return is_users(cls) or cls.__module__ not in sys.modules  # the second is from a script that has ended


def _holders(item: Any, owned: bool) -> list[Any]:
    """The mutable containers in which `item` keeps its state."""
    cls: Any = type(item)
    if cls is objects.DictWrapper:
        return objects.dicts_behind(item)
    holders = []
    if issubclass(cls, dict | list | set | collections.deque) or cls is types.CellType:
        if cls is not types.CellType and len(item) > MAX_CONTAINER_LENGTH:
            return []
        holders.append(item)
    keeps_attributes = (
        _holds_framework_state(cls)
        or issubclass(cls, threading.local | weakref.WeakKeyDictionary | types.SimpleNamespace)
        or (_is_users(cls) and not issubclass(cls, _OPAQUE))
    )
    if keeps_attributes and isinstance(attributes := getattr(item, "__dict__", None), dict):
        holders.append(attributes)
    if owned and cls is random.Random:
        holders.append(item)
    return holders


def _references(item: Any) -> list[Any]:
    """What `item` refers to in ways that cannot change."""
    cls = type(item)
    if issubclass(cls, tuple | frozenset):
        return list(item) if len(item) <= MAX_CONTAINER_LENGTH else []
    if (wrapped := references.wrapped_by(item)) is not None:
        return wrapped
    if cls is types.FunctionType:
        return _used_by(item)
    if cls is objects.TfMethodTarget:
        return [item.target]
    if issubclass(cls, type):
        attributes = [value for name, value in vars(item).items() if name != "__annotations__"]
        return [attributes, *item.__bases__] if _is_users(item) else []
    if objects.is_bookkeeping(cls):
        return [objects.stored_by(item)]
    return [] if is_framework_class(cls) or cls.__module__ == "builtins" else [cls]


def _used_by(function: types.FunctionType) -> list[Any]:
    used = [*(function.__closure__ or ()), getattr(function, "__wrapped__", None), getattr(function, "__self__", None)]
    if owner_of(function.__code__.co_filename) == "framework":
        return used
    # A list of its own, so that a rebound global shows in the fingerprint without ever being put back.
    found = list(references.globals_named(function).values())
    for module in [value for value in found if isinstance(value, types.ModuleType)]:
        if owner_of(getattr(module, "__file__", None) or "<frozen>") == "user":
            found.extend(vars(module)[name] for name in sorted(references.names_in(function) & vars(module).keys()))
    return [*used, function.__defaults__, found]


def _contents(holder: Any) -> list[Any]:
    """Read a container through its built-in type, since Keras's tracked containers have side effects."""
    if isinstance(holder, dict):
        base = collections.OrderedDict if isinstance(holder, collections.OrderedDict) else dict
        return [*base.keys(holder), *base.values(holder)]
    if isinstance(holder, list):
        return list.copy(holder)
    if isinstance(holder, types.CellType):
        return references.cell_contents(holder)
    return [holder.getstate()] if isinstance(holder, random.Random) else list(holder)


def _refill(holder: Any, contents: list[Any]) -> None:
    if isinstance(holder, dict):
        base: Any = collections.OrderedDict if isinstance(holder, collections.OrderedDict) else dict
        base.clear(holder)
        half = len(contents) // 2
        for key, value in zip(contents[:half], contents[half:], strict=True):
            base.__setitem__(holder, key, value)
    elif isinstance(holder, list):
        list.__setitem__(holder, slice(None), contents)
    elif isinstance(holder, set):
        set.clear(holder)
        set.update(holder, contents)
    elif isinstance(holder, collections.deque):
        holder.clear()
        holder.extend(contents)
    elif isinstance(holder, random.Random):
        holder.setstate(contents[0])
    elif contents:
        holder.cell_contents = contents[0]


def _gained_graph_state(before: list[Any], now: list[Any]) -> bool:
    known = set(map(id, before))
    return any(
        isinstance(leaf, objects.Trackable | tf.Tensor) and not is_eager_tensor(leaf)
        for item in now
        if id(item) not in known
        for leaf in (item if type(item) in (list, tuple) else item.values() if type(item) is dict else [item])
    )


@contextlib.contextmanager
def restoring_state(*roots: object, taken: Snapshot | None = None) -> Iterator[Snapshot]:
    """Put back the objects that `roots` lead to, the random seeds and Keras's global state when the block ends.

    `taken` is their snapshot, if the caller has just made one.
    """
    with LOCK, contextlib.ExitStack() as afterwards, fresh_function_caches():
        afterwards.callback(np.random.set_state, np.random.get_state())
        afterwards.callback(random.setstate, random.getstate())
        if generator := devices.seed_generator():
            afterwards.callback(generator.setstate, generator.getstate())
        snapshot, global_state = taken or Snapshot(*roots), Snapshot()
        global_state.add(*(keras.global_state() for keras in loaded_kerases()), owned=True)
        afterwards.callback(global_state.restore)
        afterwards.callback(snapshot.restore)
        yield snapshot


@contextlib.contextmanager
def fresh_function_caches() -> Iterator[None]:
    """Trace a clone of each `tf.function`: its cached traces are for this machine, and must not gain the target's."""
    clones: dict[int, tuple[TfFunction, TfFunction]] = {}

    def on_clone(original: Callable[..., Any], function: TfFunction, /, *args: Any, **kwargs: Any) -> Any:
        # A function restored from a SavedModel holds finished graphs, and cannot be traced afresh.
        if type(function) is Function and (not tf.executing_eagerly() or original.__name__ != "__call__"):
            if id(function) not in clones:
                clone = tf_functions.clone(function, function.python_function)
                clones[id(function)] = clones[id(clone)] = (function, clone)
            function = clones[id(function)][1]
        return original(function, *args, **kwargs)

    with patched(Function, "__call__", on_clone), patched(Function, "get_concrete_function", on_clone):
        yield

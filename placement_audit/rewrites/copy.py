"""Copy a model without going through its config, so that any model can be copied.

`clone_model` refuses subclassed models, and `copy.deepcopy` saves and loads, which needs every custom class to
be serializable. This walks the Python objects instead. Whatever leads to a layer, a variable or another object
of Keras's is copied; all else (classes, tensors, vocabularies, tokenizers) is shared.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import re
import threading
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from placement_audit.compat import objects, references, tf_functions
from placement_audit.compat.objects import CapturableResource, DictWrapper, ResourceVariable, TupleWrapper
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.tf_functions import Function
from placement_audit.compat.types import Model, is_a, is_stock
from placement_audit.compat.variables import is_pinned, new_variable, unique_id
from placement_audit.errors import AuditError
from placement_audit.support.iterables import reachable

_SHARED = (
    str, bytes, int, float, type, enum.Enum, types.ModuleType, tf.Tensor, tf.TensorShape, tf.TypeSpec, tf.DType,
    tf.Graph, tf.Operation, tf.data.Dataset, tf.data.Iterator, tf.distribute.Strategy, CapturableResource,
    tf.types.experimental.ConcreteFunction, type(tf.distribute.get_strategy()),
)  # fmt: skip
_WEAK_MAPPINGS = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
_MAPPINGS = (dict, *_WEAK_MAPPINGS)
_COLLECTIONS = (list, set, collections.deque, weakref.WeakSet)
# These cannot be filled in after they are made.
_IMMUTABLE = (tuple, frozenset, types.MethodType, functools.partial, weakref.ref, Function)
_TRACED_STEPS = ("train_function", "test_function", "predict_function", "train_tf_function")
_ADDRESS = re.compile(r"\d{9,}")


def copy_model(model: Model, *, on_cpu: bool = False, convert: Callable[[Any], Any] = lambda value: value) -> Any:
    """An independent model with equal weights, optimizer state and compilation.

    `convert` is applied to every plain value on the way, the dtypes of variables among them.
    """
    try:
        return _Copier(model, on_cpu, convert).run()
    except (TypeError, AttributeError, ValueError, RecursionError) as error:
        raise AuditError(f'Cannot copy the model "{model.name}": {error}') from error


def resources(model: Model) -> list[Any]:
    """The handles of all variables and mutable tables that the model leads to."""
    found = _discover(model)[0].values()
    tables = (tf.lookup.experimental.MutableHashTable, tf.lookup.experimental.DenseHashTable)
    return [item.handle for item in found if _is(item, ResourceVariable)] + [
        item.resource_handle for item in found if _is(item, tables)
    ]


def _is(item: object, kinds: Any) -> bool:
    """`isinstance`, but not fooled by the proxies in which TensorFlow wraps dicts and tuples."""
    return issubclass(type(item), kinds)


def _attributes(item: object) -> dict[str, Any]:
    state = dict(getattr(item, "__dict__", {}))
    if is_a(item, "Model"):
        state.update({name: None for name in _TRACED_STEPS if name in state})
    return state


def _slots(item: object) -> dict[Any, Any]:
    found = {}
    for cls in type(item).__mro__:
        for member in vars(cls).values() if "__slots__" in vars(cls) else ():
            if isinstance(member, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    found[member] = member.__get__(item)
    return found


def _parts(item: Any) -> Iterable[Any]:
    if _is(item, (*_SHARED, ResourceVariable, threading.local)):
        return ()
    if _is(item, (DictWrapper, TupleWrapper)):
        return [item.__wrapped__]
    if (wrapped := references.wrapped_by(item)) is not None:
        return wrapped
    if _is(item, types.FunctionType):
        return [*(item.__closure__ or ()), item.__defaults__, *vars(item).values()]
    if _is(item, types.CellType):
        return references.cell_contents(item)
    if _is(item, weakref.ref):
        return [item()]
    content: list[Any] = []
    if _is(item, _MAPPINGS):
        content = [*item.keys(), *item.values()]
    elif _is(item, (*_COLLECTIONS, tuple, frozenset)):
        content = list(item)
    if _is(item, (*_WEAK_MAPPINGS, weakref.WeakSet)):
        return [*content, getattr(item, "default_factory", None)]
    return [*content, *_attributes(item).values(), *_slots(item).values()]


def _discover(model: Model) -> tuple[dict[int, Any], dict[int, list[int]]]:
    """Every object that the model leads to, and the parts of each, by address."""
    found, parts, queue = {id(model): model}, {}, [model]
    while queue:
        item = queue.pop()
        own = [part for part in _parts(item) if part is not None and type(part) not in (str, int, float, bool)]
        parts[id(item)] = [id(part) for part in own]
        for part in own:
            if id(part) not in found:
                found[id(part)] = part
                queue.append(part)
    return found, parts


def _is_state(item: object) -> bool:
    return not _is(item, _SHARED) and (_is(item, objects.Trackable) or is_stock(type(item)))


class _Copier:
    """Makes an empty shell for each object and then fills the shells, since the objects refer to each other in
    cycles, and in chains too long for recursion."""

    def __init__(self, model: Model, on_cpu: bool, convert: Callable[[Any], Any]) -> None:
        self.model, self.on_cpu, self.convert = model, on_cpu, convert
        self.found, parts = _discover(model)
        holders = collections.defaultdict(list)
        for holder, own in parts.items():
            for part in own:
                holders[part].append(holder)
        stateful = reachable((key for key, item in self.found.items() if _is_state(item)), holders.__getitem__)
        private = (*_MAPPINGS, *_COLLECTIONS, tuple, threading.local)
        containers = {key for key, item in self.found.items() if _is(item, private)}
        self.wanted = set(reachable(stateful, lambda key: containers.intersection(parts[key])))
        self.copies: dict[int, Any] = {}
        self.variable_keys: dict[str, str] = {}
        self.states: dict[int, dict[str, Any]] = {}  # layers replaced in place share one `__dict__`

    def run(self) -> Any:
        mutable = [self.found[key] for key in self.wanted if not _is(self.found[key], _IMMUTABLE)]
        for item in mutable:
            self.translate(item)
        # A key may hash by its content, and a wrapper takes a snapshot of its dict.
        hashed = (*_MAPPINGS, set, weakref.WeakSet)
        for item in sorted(mutable, key=lambda item: (_is(item, (DictWrapper, TupleWrapper)), _is(item, hashed))):
            self.fill(item, self.copies[id(item)])
        return self.copies[id(self.model)]

    def translate(self, item: object) -> Any:
        if id(item) in self.wanted:
            if id(item) not in self.copies:
                self.copies[id(item)] = self.rebuild(item) if _is(item, _IMMUTABLE) else self.shell(item)
            return self.copies[id(item)]
        # Keras keys its bookkeeping by the addresses of objects, as numbers and inside strings.
        if type(item) is int and item in self.wanted:
            return id(self.translate(self.found[item]))
        if type(item) is str:
            item = self.variable_keys.get(item) or _ADDRESS.sub(self.translate_address, item)
        return self.convert(item)

    def translate_address(self, digits: re.Match[str]) -> str:
        known = len(digits[0]) <= 20 and int(digits[0]) in self.wanted
        return str(self.translate(int(digits[0]))) if known else digits[0]

    def rebuild(self, item: Any) -> Any:
        new = self.translate
        if _is(item, Function):
            return tf_functions.clone(item, new(item.python_function))
        if _is(item, types.MethodType):
            return types.MethodType(new(item.__func__), new(item.__self__))
        if _is(item, functools.partial):
            return type(item)(new(item.func), *new(item.args), **{k: new(v) for k, v in item.keywords.items()})
        if _is(item, weakref.ref):
            return weakref.ref(new(item()))
        return (tuple if _is(item, tuple) else frozenset).__new__(type(item), map(new, item))

    def shell(self, item: Any) -> Any:
        cls = type(item)
        if _is(item, ResourceVariable):
            variable = new_variable(item, self.convert(item.dtype), self.on_cpu or is_pinned(item))
            self.variable_keys[unique_id(item)] = unique_id(variable)
            return variable
        if cls is types.FunctionType:
            closure = tuple(map(self.translate, item.__closure__ or ()))
            return functools.update_wrapper(cls(item.__code__, item.__globals__, closure=closure), item, updated=())
        if cls is DictWrapper:
            return cls(self.translate(item.__wrapped__))
        if cls is collections.defaultdict:
            return cls(item.default_factory)
        if hasattr(item, "default_factory") and _is(item, _WEAK_MAPPINGS):  # Keras 2's cache of dropout masks
            return cls(self.translate(item.default_factory))
        if _is(item, (*_WEAK_MAPPINGS, weakref.WeakSet, threading.local, types.CellType)):
            return cls()
        # Not the class's own `__new__`: Keras does work there that needs the constructor's arguments.
        native: Any = next(base for base in cls.__mro__ if isinstance(vars(base).get("__new__"), type(len)))
        return native.__new__(cls)

    def fill(self, item: Any, shell: Any) -> None:
        new = self.translate
        if _is(item, (ResourceVariable, threading.local)):
            return
        if _is(item, DictWrapper):
            objects.mark_unchanged(shell)
        elif _is(item, TupleWrapper):
            TupleWrapper.__init__(shell, new(item.__wrapped__))
        elif _is(item, types.CellType):
            shell.cell_contents = new(item.cell_contents)
        elif _is(item, _WEAK_MAPPINGS):
            shell.update({new(key): new(value) for key, value in item.items()})
        elif _is(item, weakref.WeakSet):
            shell.update(map(new, item))
        else:
            self.fill_content(item, shell)
            self.fill_attributes(item, shell)

    def fill_attributes(self, item: Any, shell: Any) -> None:
        new = self.translate
        if _is(item, types.FunctionType):
            shell.__defaults__, shell.__kwdefaults__ = new(item.__defaults__), item.__kwdefaults__
            del shell.__wrapped__
        if hasattr(shell, "__dict__"):
            state = self.states.setdefault(id(vars(item)), vars(shell))
            if state is not vars(shell):
                object.__setattr__(shell, "__dict__", state)
            vars(shell).update({name: new(value) for name, value in _attributes(item).items()})
        for member, value in _slots(item).items():
            member.__set__(shell, new(value))

    def fill_content(self, item: Any, shell: Any) -> None:
        """Through the built-in type's methods: those of Keras's subclasses would track each element again."""
        new = self.translate
        if _is(item, dict):
            mapping: Any = collections.OrderedDict if _is(item, collections.OrderedDict) else dict
            for key, value in mapping.items(item):
                mapping.__setitem__(shell, new(key), new(value))
        elif _is(item, list):
            list.extend(shell, map(new, list.__iter__(item)))
        elif _is(item, set):
            set.update(shell, map(new, item))
        elif _is(item, collections.deque):
            collections.deque.__init__(shell, map(new, item), item.maxlen)

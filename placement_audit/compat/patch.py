"""Patch another package, now or when it is imported. Importing this loads no TensorFlow.

A replacement is called as `replacement(original, *args, **kwargs)`. Where several patch one name, the newest is called
first, and its `original` leads to the next. Patches can be undone in any order, from any thread.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

from placement_audit.compat.errors import name_has_moved

_Function = TypeVar("_Function", bound=Callable[..., Any])

Replacement = tuple[object, str, Callable[..., Any]]  # the arguments of `patch` and `patched`

LOCK = threading.RLock()  # held for the length of a trace

_editing = threading.RLock()
_in_force: list[Patch] = []


def patched(owner: object, name: str, replacement: Callable[..., Any]) -> Patch:
    """Patch `owner.name` for this thread alone. Use it in a `with` statement."""
    return Patch(owner, name, replacement, threading.get_ident())


@contextlib.contextmanager
def all_patched(replacements: Iterable[Replacement]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(patched(*replacement))
        yield


def patch(owner: object, name: str, replacement: Callable[..., Any]) -> Patch:
    """Patch `owner.name` for all threads, from now until `undo()` or the end of a `with` block, or else for good."""
    return Patch(owner, name, replacement, None).__enter__()


@contextlib.contextmanager
def assigned(owner: object, name: str, value: object) -> Iterator[None]:
    """Give an attribute another value for a block."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def unconverted(function: _Function) -> _Function:
    """Have AutoGraph call the function as it is. Unlike `do_not_convert`, this leaves AutoGraph on inside it."""
    vars(function)["autograph_info__"] = None
    return function


class Patch:
    """One replacement of one name. Entering it raises `AuditError` if the name does not exist."""

    def __init__(self, owner: object, name: str, replacement: Callable[..., Any], thread: int | None) -> None:
        self.owner, self.name = owner, name
        self._replacement: Callable[..., Any] | None = replacement
        self._thread = thread
        self.installed: Any = None  # what this put in the owner
        self.replaced: Any = None  # what was there, with its `property` or `staticmethod` around it
        self.original: Any = None  # the function inside `replaced`
        self.inherited = False

    def __enter__(self) -> Patch:
        with _editing:
            if self.installed is None:
                self._install()
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def undo(self) -> None:
        """Take this patch out, and leave the others. A second call does nothing."""
        with _editing:
            if self not in _in_force:
                return
            _in_force.remove(self)
            self._replacement = None  # whoever kept or wrapped our function now gets the original through it
            for above in _in_force:
                if above.replaced is self.installed:
                    above.replaced, above.original = self.replaced, self.original
                    above.inherited |= self.inherited
            if vars(self.owner).get(self.name) is not self.installed:
                return
            if self.inherited:
                delattr(self.owner, self.name)
            else:
                setattr(self.owner, self.name, self.replaced)

    def _install(self) -> None:
        owner, name = self.owner, self.name
        try:
            found = inspect.getattr_static(owner, name) if isinstance(owner, type) else getattr(owner, name)
        except AttributeError:
            raise name_has_moved(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}") from None
        self.replaced, self.inherited = found, name not in vars(owner)
        if isinstance(found, property):
            self.original = found.fget
            self.installed = found.getter(self._dispatcher())
        elif isinstance(found, staticmethod | classmethod):
            self.original = found.__func__
            self.installed = type(found)(self._dispatcher())
        else:
            self.original = found
            self.installed = self._dispatcher()
        setattr(owner, name, self.installed)
        _in_force.append(self)

    def _dispatcher(self) -> Callable[..., Any]:
        thread = self._thread

        @unconverted
        @functools.wraps(self.original)
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            replacement = self._replacement
            if replacement is not None and (thread is None or thread == threading.get_ident()):
                return replacement(self.original, *args, **kwargs)
            return self.original(*args, **kwargs)

        # Keras reads arguments with `getfullargspec`, which does not follow `__wrapped__`.
        with contextlib.suppress(TypeError, ValueError):  # a function written in C may have no signature
            vars(dispatch)["__signature__"] = inspect.signature(self.original)
        return dispatch


class ImportWatcher:
    """Calls back when one of `names` has been imported, and none of them is still being imported.

    A callback that imports this package's modules needs `after_own_imports`, as one may be importing TensorFlow.
    """

    def __init__(
        self, names: Collection[str], callback: Callable[[], None], *, after_own_imports: bool = False
    ) -> None:
        self._names = names
        self._callback = callback
        self._searching = False
        self._depth = 0
        self._after_own_imports = after_own_imports
        self._is_due = False

    def __enter__(self) -> None:
        sys.meta_path.insert(0, self)

    def __exit__(self, *exception: object) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_awaited = name in self._names or (self._after_own_imports and name.startswith("placement_audit."))
        if not is_awaited or self._searching:
            return None
        from importlib.util import find_spec

        self._searching = True
        try:
            spec = find_spec(name)
        finally:
            self._searching = False
        # A loader that is a class, or has no attributes of its own, serves other modules too.
        if spec is not None and spec.loader is not None and isinstance(getattr(spec.loader, "__dict__", None), dict):
            vars(spec.loader)["exec_module"] = self._then_call_back(name, spec.loader.exec_module)
        return spec

    def _then_call_back(self, name: str, execute: Callable[[ModuleType], None]) -> Callable[[ModuleType], None]:
        def exec_module(module: ModuleType) -> None:
            self._depth += 1
            try:
                execute(module)
            finally:
                self._depth -= 1
            self._is_due |= name in self._names
            if self._is_due and not self._depth:
                self._is_due = False
                self._callback()

        return exec_module


def when_imported(module: str, action: Callable[[Any], object]) -> None:
    """Call `action` with the module once, now or as soon as that has been imported."""

    def once() -> None:
        watcher.__exit__()
        action(sys.modules[module])

    watcher = ImportWatcher([module], once)
    if module in sys.modules:
        once()
    else:
        watcher.__enter__()

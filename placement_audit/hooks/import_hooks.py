"""Learn when a module has been imported, without importing it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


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

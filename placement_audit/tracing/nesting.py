"""Let `tf.function`s nest as deeply as the stated limit, and refuse them past it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from placement_audit.compat.patch import patched
from placement_audit.compat.tf_functions import Function
from placement_audit.compat.types import TfFunction
from placement_audit.errors import AuditError
from placement_audit.ir.trace import MAX_NESTING

_FRAMES_PER_CALL = 40  # TensorFlow's and AutoGraph's, between one traced function and the next


class _TooDeep(BaseException):
    """Not an `Exception`, which AutoGraph would reword at every level."""


@contextlib.contextmanager
def room_for_nested_calls() -> Iterator[None]:
    """A program may have traced its functions one by one, but an audit traces them all again, one inside the other."""
    limit = sys.getrecursionlimit()
    under_way: list[TfFunction] = []

    def call(original: Callable[..., Any], function: TfFunction, /, *args: Any, **kwargs: Any) -> Any:
        under_way.append(function)
        try:
            depth = len(set(map(id, under_way)))  # a function that calls itself gets no more room
            if depth > MAX_NESTING:
                raise _TooDeep
            sys.setrecursionlimit(max(sys.getrecursionlimit(), limit + depth * _FRAMES_PER_CALL))
            return original(function, *args, **kwargs)
        finally:
            under_way.pop()

    try:
        with patched(Function, "__call__", call):
            yield
    except _TooDeep:
        raise AuditError(f"Functions nest more than {MAX_NESTING} deep, which is the limit.") from None
    finally:
        sys.setrecursionlimit(limit)

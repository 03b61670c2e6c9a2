"""Keep the training of a copy away from the objects that its code shares with the original."""

from __future__ import annotations

import contextlib
import dis
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from placement_audit.compat.classes import is_a
from placement_audit.compat.objects import Trackable
from placement_audit.compat.tf_functions import Function
from placement_audit.compat.types import Model
from placement_audit.errors import AuditError
from placement_audit.hooks.frames import code_within, owner_of


@contextlib.contextmanager
def sparing_globals(model: Model) -> Iterator[None]:
    """A copy's `train_step` is the original's code, so it updates the same global objects. Metrics can be put back."""
    metrics = []
    for name, item in _used_in_training(type(model)):
        if is_a(item, "Metric"):
            metrics.append(item)
        elif isinstance(item, Trackable):
            raise AuditError(f"its train_step uses the global `{name}`, which training a copy could change")
    values = [(variable, variable.numpy()) for metric in metrics for variable in metric.variables]
    try:
        yield
    finally:
        for variable, value in values:
            variable.assign(value)


def _used_in_training(cls: Any) -> Iterator[tuple[str, Any]]:
    """The globals and closure variables of `train_step`, and of the user's methods and functions that it names."""
    pending, seen = [cls.train_step], set()
    while pending:
        candidate = pending.pop()
        candidate = candidate.python_function if isinstance(candidate, Function) else candidate
        function = inspect.unwrap(candidate) if inspect.isroutine(candidate) else None
        if not isinstance(function, FunctionType) or function in seen:
            continue
        seen.add(function)
        if owner_of(function.__code__.co_filename) == "framework":
            continue
        for name, item in _outside_names(function):
            pending.append(item)
            if not isinstance(item, Function):
                yield name, item
        attributes = {name for code in code_within(function.__code__) for name in code.co_names}
        pending += [vars(base)[name] for base in cls.__mro__ for name in attributes & vars(base).keys()]


def _outside_names(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """`inspect.getclosurevars` would take `self.encoder` for a use of the global `encoder`."""
    for code in code_within(function.__code__):
        for instruction in dis.get_instructions(code):
            if instruction.opname == "LOAD_GLOBAL" and instruction.argval in function.__globals__:
                yield instruction.argval, function.__globals__[instruction.argval]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not bound yet
            yield name, cell.cell_contents

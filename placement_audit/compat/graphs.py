"""Read TensorFlow's graphs and function libraries."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from placement_audit.compat.tensorflow import context
from placement_audit.compat.types import Graph, Proto


def functions_under(graph: Graph) -> Iterator[tuple[str, Any]]:
    """By name, each function that the graph holds, directly or through another function."""
    pending: list[Any] = [graph]
    seen = set()
    while pending:
        for name, function in pending.pop()._functions.items():
            name = name.decode() if isinstance(name, bytes) else name
            if name not in seen:
                seen.add(name)
                yield name, function
                if (inner := getattr(function, "graph", None)) is not None:
                    pending.append(inner)


def function_def(name: str, function: Any = None) -> Proto:
    """The FunctionDef of a function from `functions_under`, or else of the one that the runtime knows by `name`."""
    if function is None:
        return context.context().get_function_def(name)
    return getattr(function, "cached_definition", None) or function.definition

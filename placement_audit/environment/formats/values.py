"""Take values from a parsed document, whose tables may hold anything."""

from __future__ import annotations

from typing import Any


def mapping(value: object, *path: str) -> dict[str, Any]:
    """The table at this path, with its keys in lower case; an empty one if there is none."""
    table = {key.lower(): item for key, item in value.items()} if isinstance(value, dict) else {}
    return mapping(table.get(path[0]), *path[1:]) if path else table


def items(value: object) -> list[Any]:
    """A list as it is, and a single value as a list of one."""
    return value if isinstance(value, list) else [] if value is None else [value]


def text(value: object) -> str:
    """A string or a number as text; nothing for any other value."""
    return str(value).strip() if isinstance(value, str | int | float) else ""

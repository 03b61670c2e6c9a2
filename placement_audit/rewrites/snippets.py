"""Write the code that a suggestion shows."""

from __future__ import annotations

import ast
import json
import textwrap
from typing import Any

from placement_audit.compat.classes import is_a
from placement_audit.compat.keras import adapter_for
from placement_audit.compat.layers import children
from placement_audit.compat.types import Model
from placement_audit.report.phrases import join_truncated, printable

_WIDTH = 100


def literal(value: object) -> str:
    """Python source for a value made of strings, numbers, lists and dicts. Raises `TypeError` for any other."""
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=not value.isprintable())
    if value is None or isinstance(value, bool | int | float):
        return repr(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(key)}: {literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(literal, value)) + "]"
    raise TypeError(f"{type(value).__name__} has no literal form")


def call(function: str, *arguments: str, **keywords: str) -> str:
    """A call, on one line if it fits and else with an argument on each."""
    parts = [*arguments, *(f"{name}={value}" for name, value in keywords.items())]
    line = f"{function}({', '.join(parts)})"
    if len(line) <= _WIDTH:
        return line
    return f"{function}(\n" + "".join(_folded(part) + ",\n" for part in parts) + ")"


def rewrite_call(function: str, model: Model, *arguments: Any, **keywords: Any) -> str:
    """A snippet that replaces `model` by what a function of this package makes of it."""
    written = {name: literal(value) for name, value in keywords.items()}
    return on_a_copy(model, call(f"model = rewrites.{function}", "model", *map(literal, arguments), **written))


def on_a_copy(model: Model, statement: str) -> str:
    """A statement that rebinds `model` to a copy, with a comment on the references that go stale."""
    inner = [literal(layer.name) for layer in children(model) if is_a(layer, "Model")]
    named = f", such as the inner model {join_truncated(inner, 3)}," if inner else ""
    warning = (
        f"`model` is now a copy. Layers{named} and the optimizer that you hold in other variables belong to the old "
        "one, so changing them (`.trainable = True`) does nothing: get them again with model.get_layer(name)."
    )
    return f"from placement_audit import rewrites\n{statement}\n{comment(warning)}"


def comment(words: str) -> str:
    return textwrap.fill(printable(words), _WIDTH, initial_indent="# ", subsequent_indent="# ")


def rebinds_model(snippet: str) -> bool:
    names = (node for node in ast.walk(ast.parse(snippet)) if isinstance(node, ast.Name))
    return any(name.id == "model" and isinstance(name.ctx, ast.Store) for name in names)


def import_keras(model: Model) -> str:
    return "import keras" if adapter_for(model).api.__name__ == "keras" else "import tf_keras as keras"


def _folded(argument: str) -> str:
    """A long list of strings is broken between its items. A quote inside a string is escaped, so never matches."""
    lines = [""]
    for piece in argument.replace('", "', '",\0"').split("\0") if '\\"' not in argument else [argument]:
        if lines[-1] and len(lines[-1]) + len(piece) > _WIDTH:
            lines.append("    " + piece)
        else:
            lines[-1] += f" {piece}" if lines[-1] else piece
    return textwrap.indent("\n".join(lines), "    ")

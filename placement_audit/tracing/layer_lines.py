"""Find the line at which each layer was constructed.

None of the user's code is on the stack when a built-in layer makes its ops. For a layer that was made before the hooks
started, the user's source is searched for calls of its class that agree with its arguments. Ambiguous matches are
dropped.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import itertools
import linecache
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from placement_audit.compat import hooks, references
from placement_audit.compat.frames import location, mentions, owner_of, user_frames
from placement_audit.compat.types import Layer, is_framework_class
from placement_audit.support.iterables import grouped

MAX_FUNCTIONS = 200  # followed from the caller, through the names that each mentions
MAX_FILES = 50


class _Call(NamedTuple):
    line: int
    column: int
    name: str
    file: str
    scope: int  # the first line of the function that it is in; 0 at the top level
    positional: tuple[Any, ...]
    keywords: dict[str | None, Any]  # None stands for `**options`


_NOT_LITERAL = object()


def construction_lines(layers: Iterable[Layer]) -> dict[int, str]:
    """By id of the layer, for the layers whose line is known."""
    by_id = {id(layer): layer for layer in layers}
    found = {key: hooks.lines[key] for key in by_id if key in hooks.lines}
    unseen = [layer for key, layer in by_id.items() if key not in found]
    tiers = _scopes_near_the_caller(set(map(type, unseen))) if unseen else []
    for peers in grouped(unseen, type):
        calls = [[call for call in tier if call.name == type(peers[0]).__name__] for tier in tiers]
        if any(calls):
            found.update(_match(peers, calls))
    return found


def _match(peers: list[Layer], tiers: list[list[_Call]]) -> Iterator[tuple[int, str]]:
    """Pair layers with calls: in order where their numbers are equal, and all with one call where there is only one."""
    cls = type(peers[0])
    defaults = _defaults(cls)
    groups: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for layer in peers:
        try:
            config = {**layer.get_config(), "name": layer.name}
        except Exception:  # a custom layer need not have a config
            config = {"name": layer.name}
        for tier in tiers:
            if calls := [call for call in tier if _agrees(call, cls, defaults, config)]:
                groups[tuple(location(call.file, call.line) for call in calls)].append(id(layer))
                break
    for sources, group in groups.items():
        if len(set(sources)) == 1 or len(sources) == len(group):
            yield from zip(group, itertools.cycle(sources))


def _defaults(cls: type) -> dict[str, Any]:
    """For each argument that the constructor takes by position, in order."""
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(vars(cls).get("__init__") or cls).parameters.values()
        named = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD and each.name != "self"]
        return {each.name: each.default for each in named}
    return {}


def _agrees(call: _Call, cls: type, defaults: dict[str, Any], config: dict[str, Any]) -> bool:
    written = dict(zip(defaults, call.positional, strict=False)) | call.keywords
    if None not in written and "name" not in written and not _is_automatic(config["name"], cls):
        return False
    if None not in written and ("activation", None) in defaults.items():
        written.setdefault("activation", "linear")
    return all(_same(written[name], held) for name, held in config.items() if name in written)


def _is_automatic(name: str, cls: type) -> bool:
    """Whether a layer can have this name without `name=` in the call: from Keras, or from a custom constructor."""
    return not is_framework_class(cls) or name.rstrip("0123456789").replace("_", "") == cls.__name__.lower()


def _same(written: object, held: object) -> bool:
    """Whether an argument as written can have become the config's value. Keras normalizes many arguments."""
    if isinstance(held, list | tuple) and isinstance(written, int | float):
        return all(_same(written, each) for each in held)
    if isinstance(held, list | tuple) and isinstance(written, list | tuple):
        return len(held) == len(written) and all(map(_same, written, held))
    if isinstance(held, str) and isinstance(written, str):
        return held.lower() == written.lower() or {held, written} == {"silu", "swish"}
    return not (isinstance(held, int | float) and isinstance(written, int | float)) or held == written


def _scopes_near_the_caller(classes: Iterable[type]) -> list[list[_Call]]:
    """Calls, in groups from near to far: each caller with the functions it names, files, cells, imports."""
    frames = list(user_frames())
    methods = [value for cls in classes for value in vars(cls).values() if _is_users_function(value)]
    tiers, files = [], []
    for frame in frames:
        code = frame.f_code
        here = code.co_filename, 0 if code.co_name == "<module>" else code.co_firstlineno
        named = _functions_named(code.co_names, {**frame.f_globals, **frame.f_locals}, frame.f_locals)
        scopes = {(f.__code__.co_filename, f.__code__.co_firstlineno) for f in (*named, *methods)} - {here}
        reached = sorted({here[0], *(file for file, _ in scopes)})
        files += reached
        calls = (call for file in reached for call in _calls_in(file))
        last_lines = {here: frame.f_lineno} | dict.fromkeys(scopes, sys.maxsize)
        tiers.append([call for call in calls if call.line <= last_lines.get((call.file, call.scope), 0)])
    tiers.append([call for file in dict.fromkeys(files) for call in _calls_in(file)])
    if any("get_ipython" in frame.f_globals for frame in frames):
        cells = [name for name in linecache.cache if "ipykernel_" in name or "ipython-input" in name]
        tiers += [list(_calls_in(cell)) for cell in reversed(cells) if not cell.endswith("_launcher.py")]
    imported = [vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is ModuleType]
    own = [file for file in imported if isinstance(file, str) and file.endswith(".py") and owner_of(file) == "user"]
    return [*tiers, [call for file in own[-MAX_FILES:] if mentions(file, "keras") for call in _calls_in(file)]]


def _is_users_function(value: object) -> bool:
    return type(value) is FunctionType and owner_of(value.__code__.co_filename) == "user"


def _functions_named(names: Iterable[str], namespace: dict[str, Any], local: dict[str, Any]) -> list[FunctionType]:
    found: dict[int, FunctionType] = {}
    pending = [([*names, *local], namespace)]
    while pending and len(found) < MAX_FUNCTIONS:
        wanted, visible = pending.pop()
        values = [visible[name] for name in wanted if name in visible]
        for holder in [value for value in values if issubclass(type(value), ModuleType | type)]:
            members = vars(holder)
            values += [members[name] for name in (*wanted, "__init__", "build") if name in members]
        for function in filter(_is_users_function, values):
            if id(function) not in found:
                found[id(function)] = function
                pending.append((sorted(references.names_in(function)), function.__globals__))
    return list(found.values())


def _calls_in(file: str) -> tuple[_Call, ...]:
    return _parse(file, "".join(linecache.getlines(file)))


@functools.lru_cache(maxsize=64)
def _parse(file: str, text: str) -> tuple[_Call, ...]:
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return ()
    calls = []
    pending: list[tuple[ast.AST, int]] = [(tree, 0)]
    while pending:
        node, scope = pending.pop()
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            scope = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name | ast.Attribute):
            name = node.func.id if isinstance(node.func, ast.Name) else node.func.attr
            if name[:1].isupper():
                keywords = {keyword.arg: _literal(keyword.value) for keyword in node.keywords}
                positional = tuple(map(_literal, node.args))
                calls.append(_Call(node.lineno, node.col_offset, name, file, scope, positional, keywords))
        pending += [(child, scope) for child in ast.iter_child_nodes(node)]
    return tuple(sorted(calls, key=lambda call: (call.line, call.column)))


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return _NOT_LITERAL

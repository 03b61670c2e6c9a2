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
import linecache
import sys
from collections import defaultdict
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from placement_audit.compat import hooks, references
from placement_audit.compat.frames import location, mentions, owner_of, user_frames
from placement_audit.compat.types import Layer, is_framework_class

MAX_FUNCTIONS = 200  # followed from the caller, through the names that each mentions
MAX_FILES = 50


class _Call(NamedTuple):
    source: str
    scope: tuple[str, int]  # the file, and the first line of the function; 0 at the top level
    line: int
    positional: tuple[Any, ...]
    keywords: dict[str, Any]


_NOT_LITERAL = object()


def construction_lines(layers: Iterable[Layer]) -> dict[int, str]:
    """By id of the layer, for the layers whose line is known."""
    layers = list(layers)
    found = {id(layer): hooks.lines[id(layer)] for layer in layers if id(layer) in hooks.lines}
    by_class = defaultdict(list)
    for layer in layers:
        if id(layer) not in found:
            by_class[type(layer)].append(layer)
    tiers = _scopes_near_the_caller(by_class) if by_class else []
    for cls, peers in by_class.items():
        calls = [[call for call in tier if call[0] == cls.__name__] for tier in tiers]
        if any(calls):
            found.update(_match(cls, peers, [[call for _, call in tier] for tier in calls]))
    return found


def _match(cls: type, peers: list[Layer], tiers: list[list[_Call]]) -> dict[int, str]:
    """Pair layers with calls: in order where their numbers are equal, and all with one call where there is only one."""
    parameters = _parameters(cls)
    groups: dict[tuple[str, ...], list[Layer]] = defaultdict(list)
    for layer in peers:
        try:
            config = {**layer.get_config(), "name": layer.name}
        except Exception:  # a custom layer need not have a config
            config = {"name": layer.name}
        for tier in tiers:
            if sources := tuple(call.source for call in tier if _agrees(call, cls, parameters, config)):
                groups[sources].append(layer)
                break
    found = {}
    for sources, group in groups.items():
        if len(set(sources)) == 1:
            found.update(dict.fromkeys(map(id, group), sources[0]))
        elif len(sources) == len(group):
            found.update(zip(map(id, group), sources, strict=True))
    return found


def _parameters(cls: type) -> list[tuple[str, Any]]:
    with contextlib.suppress(TypeError, ValueError):
        parameters = list(inspect.signature(vars(cls).get("__init__") or cls).parameters.values())
        named = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD and each.name != "self"]
        return [(each.name, each.default) for each in named]
    return []


def _agrees(call: _Call, cls: type, parameters: list[tuple[str, Any]], config: dict[str, Any]) -> bool:
    written = dict(zip((name for name, _ in parameters), call.positional, strict=False)) | call.keywords
    if None not in written and "name" not in written and not _is_automatic(config["name"], cls):
        return False
    if None not in written and "activation" not in written and ("activation", None) in parameters:
        written["activation"] = "linear"
    return all(_same(value, config[name]) for name, value in written.items() if name in config)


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


def _scopes_near_the_caller(classes: Iterable[type]) -> list[list[tuple[str, _Call]]]:
    """Calls by name, in groups from near to far: each caller with the functions it names, files, cells, imports."""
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
        tiers.append(
            [
                (name, call)
                for file in reached
                for name, call in _calls_in(file)
                if call.scope in scopes or (call.scope == here and call.line <= frame.f_lineno)
            ]
        )
    tiers.append([entry for file in dict.fromkeys(files) for entry in _calls_in(file)])
    if any("get_ipython" in frame.f_globals for frame in frames):
        cells = [name for name in linecache.cache if "ipykernel_" in name or "ipython-input" in name]
        tiers += [list(_calls_in(cell)) for cell in reversed(cells) if not cell.endswith("_launcher.py")]
    imported = [vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is ModuleType]
    own = [file for file in imported if isinstance(file, str) and file.endswith(".py") and owner_of(file) == "user"]
    return [*tiers, [entry for file in own[-MAX_FILES:] if mentions(file, "keras") for entry in _calls_in(file)]]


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


def _calls_in(file: str) -> tuple[tuple[str, _Call], ...]:
    return _parse(file, "".join(linecache.getlines(file)))


@functools.lru_cache(maxsize=64)
def _parse(file: str, text: str) -> tuple[tuple[str, _Call], ...]:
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
                keywords: dict[Any, Any] = {keyword.arg: _literal(keyword.value) for keyword in node.keywords}
                positional = tuple(map(_literal, node.args))
                call = _Call(location(file, node.lineno), (file, scope), node.lineno, positional, keywords)
                calls.append((node.lineno, node.col_offset, name, call))
        pending += [(child, scope) for child in ast.iter_child_nodes(node)]
    return tuple((name, call) for _, _, name, call in sorted(calls, key=lambda entry: entry[:2]))


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return _NOT_LITERAL

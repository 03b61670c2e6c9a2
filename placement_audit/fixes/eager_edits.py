"""The edit that puts an eager step in a `tf.function`, written from the user's own code.

Python in a `tf.function` runs once, so statements are moved only if they do nothing but compute on tensors, and only
after the new function has been traced. Failing that, the models that the step calls are compiled, and the rest stays.
"""

from __future__ import annotations

import ast
import builtins
import functools
import itertools
import linecache
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from placement_audit.compat import hooks, references
from placement_audit.compat.frames import is_users_file, location, user_frames
from placement_audit.compat.layers import descendants
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.tf_functions import Function
from placement_audit.compat.types import KERAS_PACKAGES, Layer, is_a
from placement_audit.errors import AuditError
from placement_audit.fixes.line_edits import can_be_quoted, where
from placement_audit.rewrites.recurrent import has_masks
from placement_audit.support import phrases
from placement_audit.support.iterables import unique
from placement_audit.targets import Target
from placement_audit.tracing import trace

_LOOPS = (ast.For, ast.While)
_SCOPES = (ast.Module, ast.FunctionDef, ast.ClassDef)
_PLAIN_STATEMENTS = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.With, ast.For, ast.If, ast.Return)
_PURE_BUILTINS = (zip, enumerate, range, len, list, tuple, dict, sum, abs, reversed)
_TENSOR_METHODS = (
    "gradient",
    "watch",
    "apply_gradients",
    "apply",
    "update_state",
    "assign",
    "assign_add",
    "assign_sub",
)
_FRAMEWORKS = ("tensorflow", *KERAS_PACKAGES)
_UNKNOWN = object()


class Place(NamedTuple):
    """One of the user's frames, as it was."""

    file: str
    line: int
    names: dict[str, Any]

    def around(self) -> list[Any]:
        """The statements that hold the line, from its function or module inwards."""
        chain: list[Any] = [_parsed(self.file)]
        while inner := next((each for each in _statements_in(chain[-1]) if _holds(each, self.line)), None):
            chain = [inner] if isinstance(inner, _SCOPES) else [*chain, inner]
        return chain


class ModelCall(NamedTuple):
    model: Any
    inputs: Sequence[Any] | None  # specs; None unless it is called with tensors alone


class EagerCode(NamedTuple):
    """What the recorder saw of a step."""

    places: Sequence[Place]  # innermost first, when it began
    gradient_lines: Sequence[str]  # "path:line" of each use of a tape or an optimizer
    models: Sequence[ModelCall]

    def source(self) -> str | None:
        return location(self.places[0].file, self.places[0].line) if self.places else None

    def loop(self) -> str | None:
        """The "path:line" of the outermost loop that runs the step."""
        loops = ((place, each) for place in reversed(self.places) for each in place.around())
        return next((location(place.file, each.lineno) for place, each in loops if isinstance(each, _LOOPS)), None)


class Edit(NamedTuple):
    snippet: str
    is_whole: bool = True  # False if only the models' calls become functions


def places_now() -> list[Place]:
    """The user's frames, as far out as the program's main module."""
    places = []
    for frame in user_frames():
        places.append(Place(frame.f_code.co_filename, frame.f_lineno, {**frame.f_globals, **frame.f_locals}))
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
            break
    return places


def edit_for(code: EagerCode, preamble: str, target: Target) -> Edit | None:
    """`preamble` goes before the new function."""
    if code.places and code.gradient_lines and (whole := _whole_step(code, preamble, target)):
        return Edit(whole)
    calls = [_compiled_call(*call, code.places, preamble) for call in code.models]
    return Edit("\n\n".join(filter(None, calls)), is_whole=False) if calls and all(calls) else None


def _whole_step(code: EagerCode, preamble: str, target: Target) -> str | None:
    place = code.places[0]
    scope, *chain = place.around()
    in_a_loop = any(isinstance(each, _LOOPS) for each in chain)
    if not isinstance(scope, ast.FunctionDef) or in_a_loop:
        return _extracted(code, preamble, target) if chain else None
    names = [argument.arg for argument in scope.args.args]
    arguments = [place.names.get(name) for name in names]
    used = {each.id for each in ast.walk(scope) if isinstance(each, ast.Name)}
    if any(name in used and _retraces(value) for name, value in zip(names, arguments, strict=True)):
        return None
    if scope.decorator_list or not _is_tensor_code(scope.body, place, set(names), set()):
        return None
    if not _can_trace(_text(place.file, scope, scope), scope.name, place, arguments, target):
        return None
    imports = _imports(place, preamble)
    if scope.col_offset == 0 or not imports:
        return _block("before", place.file, scope, f"{imports}\n@tf.function".lstrip())
    outermost = next(each for each in _statements_in(_parsed(place.file)) if _holds(each, place.line))
    at_top = _block("before", place.file, outermost, imports)
    return f"{at_top}\n\n{_block('before', place.file, scope, '@tf.function')}"


def _extracted(code: EagerCode, preamble: str, target: Target) -> str | None:
    """A new function of the statements from the tape to the update. The tensors that they read are its arguments."""
    place = code.places[0]
    scope, *chain = place.around()
    moved = _statements_of_step(code, chain[-2] if len(chain) > 1 else scope, chain[-1])
    if not moved or any(isinstance(node, ast.Return) for node in _walk(moved)):
        return None
    read = _read_first(moved)
    parameters = [name for name in read if _is_data(place.names.get(name))]
    fixed = set(read) - set(parameters)
    home = next((loop for loop in chain if isinstance(loop, _LOOPS) and fixed.isdisjoint(_stored([loop]))), None)
    if (home is None and any(isinstance(each, _LOOPS) for each in chain)) or not fixed.isdisjoint(_stored(moved)):
        return None
    if not _is_tensor_code(moved, place, set(parameters), set()):
        return None
    candidates = itertools.chain(["train_step"], (f"train_step_{number}" for number in itertools.count(2)))
    name = next(name for name in candidates if name not in _mentioned(place.file))
    results = ", ".join(_needed_later(moved, scope, parameters))  # a tape among them fails the trace
    body = textwrap.indent(_text(place.file, moved[0], moved[-1]) + (f"\nreturn {results}" if results else ""), "    ")
    call = f"{name}({', '.join(parameters)})"
    arguments = [place.names[each] for each in parameters]
    if not can_be_quoted(body) or not _can_trace(f"def {call}:\n{body}", name, place, arguments, target):
        return None
    definition = f"{_imports(place, preamble)}\n\n\n@tf.function\ndef {call}:\n{body}".lstrip()
    use = _block("in place of", place.file, moved[0], f"{results} = {call}" if results else call, moved[-1].end_lineno)
    return f"{_block('before', place.file, home or moved[0], definition)}\n\n\n{use}"


def _statements_of_step(code: EagerCode, parent: ast.AST, first: ast.stmt) -> list[Any]:
    """From `first` to the last in its block that uses a tape or an optimizer."""
    blocks = (getattr(parent, name, []) for name in ("body", "orelse", "finalbody"))
    block = next((block for block in blocks if first in block), [])
    users = [each for each in _statements_in(parent) if _uses_gradients(code, each)]
    return block[block.index(first) : block.index(users[-1]) + 1] if users and users[-1] in block else []


def _uses_gradients(code: EagerCode, statement: Any) -> bool:
    lines = range(_first_line(statement), statement.end_lineno + 1)
    return any(location(code.places[0].file, line) in code.gradient_lines for line in lines)


def _compiled_call(model: Any, inputs: Sequence[Any] | None, places: Sequence[Place], preamble: str) -> str | None:
    """Masks and the losses that layers add are attributes, which do not come out of a `tf.function`."""
    parts: list[Any] = descendants(model)
    methods = (type(part).call for part in parts if isinstance(type(part).call, FunctionType))
    adds_losses = any(part.activity_regularizer for part in parts)
    if adds_losses or has_masks(model) or any("add_loss" in references.names_in(method) for method in methods):
        return None
    # Keras 3 builds a subclass by tracing its `call` with stand-ins for the weights, and that trace would be kept.
    needs_building = not is_a(model, "Functional", "Sequential")
    if needs_building and (inputs is None or any(getattr(part, "stateful", False) for part in parts)):
        return None
    zeros = ", ".join(f'tf.zeros({tuple(spec.shape)}, "{spec.dtype.name}")' for spec in inputs or ())
    for place, statement, name in _assignments_of(model, places):
        lines = (
            where("after", location(place.file, statement.end_lineno or 0)),
            _imports(place, preamble),
            f"{name}({zeros})  # makes its weights, which must come first" * needs_building,
            f"{name}.call = tf.function({name}.call, reduce_retracing=True)",
        )
        return "\n".join(filter(None, lines))
    return None


def _assignments_of(model: Layer, places: Sequence[Place]) -> Iterator[tuple[Place, ast.stmt, str]]:
    """The statements that gave the model a name: in a frame, outermost first, or where it was made."""
    for place in reversed(places):
        for scope in (_parsed(place.file), place.around()[0]):
            for name in (name for name, value in place.names.items() if value is model):
                own = [each for each in _own_statements(scope) if isinstance(each, ast.Assign)]
                if len(found := [each for each in own if name in _stored([each])]) == 1:
                    yield place, found[0], name
    file, line = phrases.split_source(hooks.lines.get(id(model), ""))
    made = Place(file, line or 0, {})
    statement = made.around()[-1]
    if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Call) and statement.lineno == line:
        is_itself = ast.unparse(statement.value.func).rpartition(".")[2] in (type(model).__name__, "Model")
        if is_itself and isinstance(statement.targets[0], ast.Name | ast.Attribute):
            yield made._replace(names=dict.fromkeys(_mentioned(file))), statement, ast.unparse(statement.targets[0])


def _is_tensor_code(statements: Sequence[ast.stmt], place: Place, given: set[str], seen: set[Any]) -> bool:
    """Whether running these once, to trace them, loses nothing. `given` are the names that are passed in each call."""
    own, nodes = _stored(statements), _walk(statements)
    if any(isinstance(node, ast.stmt) and not isinstance(node, _PLAIN_STATEMENTS) for node in nodes):
        return False
    if any(isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store) for node in nodes):
        return False
    known = {name: value for name, value in place.names.items() if name not in own}
    inner = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    for node in nodes:
        if isinstance(node, ast.Call) and not _is_pure(node.func, known, own, seen):
            return False
        is_outside = isinstance(node, ast.Attribute) or (isinstance(node, ast.Name) and node.id not in own | given)
        if is_outside and node not in inner and _may_change(node, _value_of(node, known), place.file):
            return False
    return True


def _is_pure(callee: ast.expr, known: Mapping[str, Any], own: set[str], seen: set[Any]) -> bool:
    value = _value_of(callee, known)
    if value is _UNKNOWN:  # a method of a tensor or tape, of a list that is made here, or what another call returned
        is_own_list = isinstance(callee, ast.Attribute) and callee.attr == "append" and ast.unparse(callee.value) in own
        return not isinstance(callee, ast.Attribute) or callee.attr in _TENSOR_METHODS or is_own_list
    function = value.__func__ if isinstance(value, MethodType) else value
    if not isinstance(function, FunctionType) or not is_users_file(function.__code__.co_filename):
        return isinstance(value, Function) or any(value is each for each in _PURE_BUILTINS) or _is_frameworks(function)
    if function in seen:
        return True
    place = Place(function.__code__.co_filename, function.__code__.co_firstlineno, references.outside_values(function))
    definition = place.around()[0]
    if not isinstance(definition, ast.FunctionDef) or definition.name != function.__name__:
        return False
    given = [argument.arg for argument in (*definition.args.args, *definition.args.kwonlyargs)]
    place.names.update({given[0]: value.__self__} if isinstance(value, MethodType) and given else {})
    return _is_tensor_code(definition.body, place, set(given), seen | {function})


def _is_frameworks(value: Any) -> bool:
    classes = (value if isinstance(value, type) else type(value)).__mro__
    modules = [getattr(value, "__module__", None) or "", *(cls.__module__ for cls in classes)]
    return any(module.partition(".")[0] in _FRAMEWORKS for module in modules)


def _may_change(node: Any, value: object, file: str) -> bool:
    """Whether the trace would keep the first of several values, such as a rate that decays or a list that grows."""
    if value is _UNKNOWN or callable(value) or isinstance(value, ModuleType):
        return False
    if _is_frameworks(value) and not isinstance(value, tf.Tensor):
        return False
    if isinstance(value, list | dict | set | np.ndarray) and not all(map(_is_frameworks, tf.nest.flatten(value))):
        return True
    return _times_stored(file)[node.id if isinstance(node, ast.Name) else node.attr] > 1


def _value_of(node: ast.AST, known: Mapping[str, Any]) -> Any:
    if isinstance(node, ast.Name):
        return known.get(node.id, getattr(builtins, node.id, _UNKNOWN))
    if isinstance(node, ast.Attribute) and (owner := _value_of(node.value, known)) is not _UNKNOWN:
        is_safe = isinstance(owner, ModuleType) or not isinstance(getattr(type(owner), node.attr, None), property)
        return getattr(owner, node.attr, _UNKNOWN) if is_safe else _UNKNOWN  # a property may do anything
    return _UNKNOWN


def _is_data(value: object) -> bool:
    leaves = [value] if isinstance(value, list) else tf.nest.flatten(value)
    return bool(leaves) and all(isinstance(leaf, tf.Tensor | np.ndarray | tf.RaggedTensor) for leaf in leaves)


def _retraces(argument: object) -> bool:
    """Whether another value of it would make `tf.function` trace again."""
    return not (
        argument is None or isinstance(argument, bool | str) or _is_data(argument) or hasattr(argument, "__dict__")
    )


def _read_first(statements: Sequence[ast.stmt]) -> tuple[str, ...]:
    """The names whose values come from outside the statements."""
    nodes = _walk(statements)
    first_store: dict[str, tuple[int, int]] = {}
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.withitem | ast.For | ast.comprehension):
            last: Any = getattr(node, "context_expr", None) or getattr(node, "iter", None) or node
            end = (0, 0) if isinstance(node, ast.comprehension) else (last.end_lineno, last.end_col_offset)
            for name in _stored([node.target] if isinstance(node, ast.For) else [node]):
                first_store[name] = min(first_store.get(name, end), end)
    updated = {node.target for node in nodes if isinstance(node, ast.AugAssign)}
    reads = (n for n in nodes if isinstance(n, ast.Name) and (isinstance(n.ctx, ast.Load) or n in updated))
    ordered = sorted((node.lineno, node.col_offset, node.id) for node in reads)
    return unique(name for *at, name in ordered if name not in first_store or tuple(at) < first_store[name])


def _needed_later(moved: Sequence[ast.stmt], scope: ast.AST, parameters: Sequence[str]) -> list[str]:
    inside = set(_walk(moved))
    tapes = _stored(node for node in inside if isinstance(node, ast.withitem))
    outside = [node for node in ast.walk(scope) if isinstance(node, ast.Name) and node not in inside]
    return sorted((_stored(moved) - (tapes & _stored(outside))) & {*(node.id for node in outside), *parameters})


def _stored(nodes: Iterable[ast.AST]) -> set[str]:
    return {node.id for node in _walk(nodes) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def _times_stored(file: str) -> Counter[str]:
    """By name of a variable or attribute. An assignment in a loop, or by `+=`, counts twice."""
    tree = _parsed(file)
    repeated = [node for node in ast.walk(tree) if isinstance(node, (*_LOOPS, ast.AugAssign))]
    names = (node for node in _walk([tree, *repeated]) if isinstance(node, ast.Name | ast.Attribute))
    stores = (node for node in names if isinstance(node.ctx, ast.Store))
    return Counter(node.id if isinstance(node, ast.Name) else node.attr for node in stores)


def _mentioned(file: str) -> set[str]:
    return {getattr(node, field, "") for node in ast.walk(_parsed(file)) for field in ("id", "name")}


def _statements_in(node: ast.AST) -> list[Any]:
    children = ast.iter_child_nodes(node)
    return [child for child in children if isinstance(child, ast.stmt | ast.ExceptHandler)]


def _own_statements(scope: ast.AST) -> Iterator[ast.stmt]:
    for statement in _statements_in(scope):
        yield statement
        yield from () if isinstance(statement, _SCOPES) else _own_statements(statement)


def _walk(roots: Iterable[ast.AST]) -> list[ast.AST]:
    return [node for root in roots for node in ast.walk(root)]


def _holds(statement: Any, line: int) -> bool:
    return bool(_first_line(statement) <= line <= statement.end_lineno)


def _first_line(statement: Any) -> int:
    return int(min(each.lineno for each in (statement, *getattr(statement, "decorator_list", ()))))


def _text(file: str, first: ast.stmt, last: ast.stmt) -> str:
    """Without the first one's indentation, which a comment or a bracket's content need not have."""
    lines = linecache.getlines(file)[first.lineno - 1 : last.end_lineno]
    return "".join(line.removeprefix(lines[0][: first.col_offset]) for line in lines).rstrip()


def _can_trace(source: str, name: str, place: Place, arguments: list[Any], target: Target) -> bool:
    """The function gets the frame's names as its globals. AutoGraph reads its source from `linecache`."""
    file, names = f"<the new {name}>", dict(place.names)
    linecache.cache[file] = len(source), None, f"{source}\n".splitlines(keepends=True), file
    try:
        exec(compile(source, file, "exec"), names)
        trace(tf.function(names[name]), arguments, target=target)
    except (AuditError, NameError, SyntaxError):  # the last two, for code that means something only where it stands
        return False
    return True


def _imports(place: Place, preamble: str) -> str:
    return "\n".join(filter(None, ("" if "tf" in place.names else "import tensorflow as tf", preamble)))


def _block(relation: str, file: str, statement: Any, code: str, last: int | None = None) -> str:
    until = f"-{last}" if last and last != statement.lineno else ""
    return f"{where(relation, location(file, _first_line(statement)), until)}\n{code}"


def _parsed(file: str) -> ast.Module:
    return _parse("".join(linecache.getlines(file)))


@functools.lru_cache(maxsize=16)
def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):  # a notebook's cell with magics
        return ast.Module([], [])

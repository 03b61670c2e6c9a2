"""Read the arguments of `setup()` as they would be on an Apple silicon Mac. The file is never run."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

_UNKNOWN = object()
_ON_A_MAC: dict[str, Any] = {
    "sys.platform": "darwin",
    "os.name": "posix",
    "platform.system": lambda: "Darwin",
    "platform.machine": lambda: "arm64",
    "platform.processor": lambda: "arm",
}
_METHODS: dict[type, tuple[str, ...]] = {
    str: ("startswith", "endswith", "lower", "strip", "split", "splitlines"),
    list: ("append", "extend"),
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.In: lambda item, group: item in group,
    ast.NotIn: lambda item, group: item not in group,
}
_MAX_WORK = 1 << 20  # expressions evaluated and items made; a few lines can double a list a hundred times


class _Undecided(Exception):
    """The value depends on something other than the system."""


def arguments(source: str, names: Sequence[str]) -> dict[str, Any]:
    """The values of those of these arguments that are given. Raises `ValueError` if one cannot be worked out."""
    reader = _SetupReader()
    try:
        reader.run(ast.parse(source).body)
    except (SyntaxError, MemoryError, RecursionError) as error:
        raise ValueError(str(error)) from error
    if reader.given is None:
        raise ValueError("no call of setup() that a Mac would make was found")
    found = {name: reader.given[name] for name in names if name in reader.given}
    if unknown := [name for name, value in found.items() if value is _UNKNOWN]:
        raise ValueError(f"{unknown[0]} depends on more than the system and its processor")
    return found


class _SetupReader:
    def __init__(self) -> None:
        self.given: dict[str, Any] | None = None
        self._names: dict[str, Any] = {"__name__": "__main__", "list": list, "dict": dict}
        self._functions: dict[str, ast.FunctionDef] = {}
        self._work = 0

    def run(self, statements: Sequence[ast.stmt]) -> list[Any]:
        """Returns what a `return` gave, as a list of one; else an empty list."""
        for statement in statements:
            try:
                if returned := self._statement(statement):
                    return returned
            except _Undecided:
                self._forget(statement)
                if any(isinstance(each, ast.Return) for each in ast.walk(statement)):
                    return [_UNKNOWN]
        return []

    def _statement(self, node: ast.stmt) -> list[Any]:
        match node:
            case ast.If(test, body, otherwise):
                return self.run(body if self._value(test) else otherwise)
            case ast.Return(ast.expr() as value):
                return [self._value(value)]
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, self._value(value))
            case ast.AugAssign(target, ast.Add(), value):
                self._assign(target, self._apply(operator.iadd, self._value(target), self._value(value)))
            case ast.Expr(value):
                self._value(value)
            case ast.ImportFrom(module, imported):
                self._names |= {
                    each.asname or each.name: _ON_A_MAC.get(f"{module}.{each.name}", _UNKNOWN) for each in imported
                }
            case ast.FunctionDef(name, parameters):
                self._functions[name] = node
                self._names[name] = _UNKNOWN if parameters.args else partial(self._result, node)
            case _ if not isinstance(node, ast.Import | ast.ClassDef):
                raise _Undecided
        return []

    def _result(self, function: ast.FunctionDef) -> Any:
        """All scopes share one table of names, so what a function has assigned is unknown after it."""
        returned = self.run(function.body)
        for node in ast.walk(function):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                self._names[node.id] = _UNKNOWN
        return returned[0] if returned else None

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Subscript):
            self._apply(operator.setitem, self._value(target.value), self._value(target.slice), value)
        elif isinstance(target, ast.Name):
            self._names[target.id] = value
        else:
            raise _Undecided

    def _forget(self, statement: ast.AST) -> None:
        """Whatever a statement that could not be followed may have changed is unknown from here on."""
        for node in ast.walk(statement):
            if isinstance(node, ast.Name):
                if called := self._functions.pop(node.id, None):
                    self._forget(called)
                value = self._names.get(node.id)
                if isinstance(value, list | dict):  # with every other name for it
                    self._names |= {name: _UNKNOWN for name, other in self._names.items() if other is value}
                elif isinstance(node.ctx, ast.Store):
                    self._names[node.id] = _UNKNOWN

    def _value(self, node: ast.expr) -> Any:
        value = self._evaluated(node)
        self._work += 1 + (len(value) if isinstance(value, str | list | dict) else 0)
        if self._work > _MAX_WORK:
            raise ValueError("it computes too much")
        if value is _UNKNOWN:
            raise _Undecided
        return value

    def _evaluated(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._names.get(name, _UNKNOWN)
            case ast.Attribute():
                return _ON_A_MAC.get(ast.unparse(node), _UNKNOWN)
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                return list(self._items(items))
            case ast.Dict(keys, values) if None not in keys:
                return self._apply(dict, zip(self._items([*filter(None, keys)]), self._items(values), strict=False))
            case ast.JoinedStr(parts):
                return self._apply("".join, list(self._items(parts)))
            case ast.FormattedValue(value, -1, None):
                return self._value(value)
            case ast.Call():
                return self._call(node)
        return self._operation(node)

    def _operation(self, node: ast.expr) -> Any:
        match node:
            case ast.IfExp(test, body, otherwise):
                return self._value(body if self._value(test) else otherwise)
            case ast.UnaryOp(ast.Not(), operand):
                return not self._value(operand)
            case ast.BoolOp(kind, operands):
                return self._first(operands, that_is=isinstance(kind, ast.Or))
            case ast.Compare(left, [kind], [right]) if type(kind) in _COMPARISONS:
                return self._apply(_COMPARISONS[type(kind)], self._value(left), self._value(right))
            case ast.BinOp(left, ast.Add(), right):
                return self._apply(operator.add, self._value(left), self._value(right))
            case ast.Subscript(container, key):
                return self._apply(operator.getitem, self._value(container), self._value(key))
        return _UNKNOWN

    def _first(self, operands: Sequence[ast.expr], *, that_is: bool) -> Any:
        """`and` and `or` give an operand, not a truth value, and leave the rest unevaluated."""
        for value in map(self._value, operands):
            if bool(value) == that_is:
                break
        return value

    def _items(self, nodes: Sequence[ast.expr]) -> Iterator[Any]:
        for node in nodes:
            if isinstance(node, ast.Starred):
                yield from self._apply(list, self._value(node.value))
            else:
                yield self._value(node)

    def _call(self, node: ast.Call) -> Any:
        if ast.unparse(node.func) in ("setup", "setuptools.setup"):
            self.given = {}
            for keyword in node.keywords:
                self.given |= {keyword.arg: self._or_unknown(keyword.value)} if keyword.arg else self._spread(keyword)
            return None
        if isinstance(node.func, ast.Attribute) and ast.unparse(node.func) not in _ON_A_MAC:
            owner = self._value(node.func.value)
            function = getattr(owner, node.func.attr) if node.func.attr in _METHODS.get(type(owner), ()) else None
        else:
            function = self._value(node.func)
        keywords = {keyword.arg or "": self._value(keyword.value) for keyword in node.keywords}
        return self._apply(function, *self._items(node.args), **keywords)

    def _spread(self, keyword: ast.keyword) -> dict[str, Any]:
        value = self._or_unknown(keyword.value)
        return value if isinstance(value, dict) else {"install_requires": _UNKNOWN, **(self.given or {})}

    def _or_unknown(self, node: ast.expr) -> Any:
        try:
            return self._value(node)
        except _Undecided:
            return _UNKNOWN

    @staticmethod
    def _apply(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except (TypeError, LookupError) as error:
            raise _Undecided from error

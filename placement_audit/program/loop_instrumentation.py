"""Compile the user's code so that each loop asks before every turn, and each call records that it ran.

Line numbers stay as they are, and AutoGraph, which reads the source file, sees none of this.
"""

from __future__ import annotations

import ast
import builtins
import copy
import functools
import inspect
import linecache
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from placement_audit.compat.frames import is_users, location
from placement_audit.program.source import compile_plainly

RUNTIME = "__placement_audit__"  # the built-in name under which instrumented code finds the `LoopWatcher`
SETS_TRAINABLE = "trainable ="

_COMPILING_CALL = re.compile(r"function|n?jit|(?:gu)?vectorize|script")  # numba and the like read bytecode
_PLAIN_FUNCTIONS = vars(builtins).keys() - {"eval"}  # which `import *` may well have replaced
_PLAIN_METHODS = {"append", "extend", "format", "join", "split", "strip", "items"}


@dataclass(frozen=True)
class InstrumentedCall:
    key: str  # the same in every process
    source: str
    names: tuple[str, ...]  # `self.model.fit(...)` has ("self", "model", "fit")
    arguments: tuple[str, ...] = ()  # the last name of each argument that has one
    calls_parameter: bool = False


class CodeIndex:
    """The calls in all the code that it has compiled."""

    def __init__(self) -> None:
        self.calls: list[InstrumentedCall] = []
        self.by_loop: dict[str, list[InstrumentedCall]] = defaultdict(list)  # by its "path:line"
        self.by_function: dict[str, list[InstrumentedCall]] = defaultdict(
            list
        )  # by its name, or a lambda's "path:line"

    def compile(self, source: str | bytes, filename: str) -> CodeType:
        tree = ast.parse(source, filename)
        try:
            return compile_plainly(ast.fix_missing_locations(_Instrumenter(self, filename, tree).visit(tree)), filename)
        except (RecursionError, SyntaxError):  # too deeply nested with the additions, or wrong to begin with
            return compile_plainly(source, filename)

    def calls_in(self, loop: str) -> list[InstrumentedCall]:
        """Empty if its source cannot be had. joblib's workers get a script's bytecode, and have not compiled it."""
        if loop not in self.by_loop:
            path = loop.rpartition(":")[0]
            self.compile("".join(linecache.getlines(path)), path)
        return self.by_loop[loop]


class _Instrumenter(ast.NodeTransformer):
    def __init__(self, index: CodeIndex, filename: str, tree: ast.AST) -> None:
        self._index = index
        self._filename = filename
        self._collectors: list[list[InstrumentedCall]] = []  # of the enclosing function, and of each enclosing loop
        self._parameters: set[str] = set()
        nodes = list(ast.walk(tree))
        calls = (node for node in nodes if isinstance(node, ast.Call) and _compiles(node))
        self._compiled = {name for call in calls for argument in call.args for name in _names(argument)[-1:]}
        defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.alias)}
        self._plain_functions = _PLAIN_FUNCTIONS - defined

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> ast.AST:
        if node.name in self._compiled or any(map(_compiles, node.decorator_list)):
            return node
        self._visit_body(node.name, node.args, node.body)
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        self._visit_body(self._source(node), node.args, [copy.deepcopy(node.body)])  # Keras saves a lambda's bytecode
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        if self._visit_loop(node):
            node.iter = _runtime("turns", self._source(node), node.iter, at=node.iter)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        if not self._visit_loop(node):
            return node
        site = self._source(node)
        node.test = ast.copy_location(ast.BoolOp(ast.And(), [node.test, _runtime("goes_on", site, at=node)]), node.test)
        return ast.copy_location(ast.With([ast.withitem(_runtime("loop", site, at=node))], [node]), node)

    def visit_ListComp(self, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp) -> ast.AST:
        has_calls = self._visit_loop(node)
        for generator in node.generators:
            if has_calls and not generator.is_async:
                generator.iter = _runtime("turns", self._source(node), generator.iter, at=generator.iter)
        return node

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    def visit_Call(self, node: ast.Call) -> ast.AST:
        names = _names(node.func)
        values = [*node.args, *(keyword.value for keyword in node.keywords)]
        arguments = tuple(name for value in values for name in _names(value)[-1:])
        self.generic_visit(node)
        if names and names[-1] not in (self._plain_functions if len(names) == 1 else _PLAIN_METHODS):
            node.func = self._recorded(node.func, node, names, arguments)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        if any(isinstance(target, ast.Attribute) and target.attr == "trainable" for target in node.targets):
            node.value = self._recorded(node.value, node, (SETS_TRAINABLE,), ())
        return node

    def _visit_body(self, function: str, parameters: ast.arguments, body: list[Any]) -> None:
        outer = self._collectors, self._parameters
        self._collectors = [self._index.by_function[function]]
        self._parameters = {each.arg for each in ast.walk(parameters) if isinstance(each, ast.arg)}
        body[:] = map(self.visit, body)
        self._collectors, self._parameters = outer

    def _visit_loop(self, node: ast.stmt | ast.expr) -> bool:
        """Returns whether it holds any call that is recorded."""
        self._collectors.append(self._index.by_loop[self._source(node)])
        self.generic_visit(node)
        return bool(self._collectors.pop())

    def _recorded(
        self, value: ast.expr, node: ast.Call | ast.Assign, names: tuple[str, ...], arguments: tuple[str, ...]
    ) -> ast.expr:
        if not self._collectors:
            return value
        source, calls_parameter = self._source(node), len(names) == 1 and names[0] in self._parameters
        key = f"{source}:{node.end_lineno}:{node.end_col_offset}"
        for collector in (self._index.calls, *self._collectors):
            collector.append(InstrumentedCall(key, source, names, arguments, calls_parameter))
        return ast.copy_location(ast.BoolOp(ast.Or(), [_runtime("ran", key, at=value), value]), value)

    def _source(self, node: ast.stmt | ast.expr) -> str:
        return location(self._filename, node.lineno)


def _runtime(method: str, key: str, *arguments: ast.expr, at: ast.AST) -> ast.expr:
    function = ast.Attribute(ast.Name(RUNTIME, ast.Load()), method, ast.Load())
    call = ast.copy_location(ast.Call(function, [ast.Constant(key), *arguments], []), at)
    call.end_lineno, call.end_col_offset = call.lineno, call.col_offset  # Python gives a method call its last line
    return call


def _names(node: Any) -> tuple[str, ...]:
    """The dotted name of an expression, read past subscripts. After a call, the names begin with an empty one."""
    if isinstance(node, ast.Attribute):
        return (*(_names(node.value) or ("",)), node.attr)
    if isinstance(node, ast.Subscript):
        return _names(node.value)
    return (node.id,) if isinstance(node, ast.Name) else ()


def _compiles(node: ast.expr) -> bool:
    names = _names(node.func if isinstance(node, ast.Call) else node)
    return bool(names and _COMPILING_CALL.fullmatch(names[-1]))


MAX_DEPTH = 3  # of attributes followed from a variable, as in `trainer.agent.network`
MAX_ITEMS = 20  # looked at in a list or dict

_MODEL_METHODS = {
    *("fit", "evaluate", "predict", "generate", "compile", "train_on_batch", "test_on_batch", "predict_on_batch"),
    *("fit_generator", "evaluate_generator", "predict_generator"),
}
_TRAINING_CALLS = {"gradient", "apply_gradients", "minimize", SETS_TRAINABLE}


class Unreached(NamedTuple):
    shown: InstrumentedCall  # the outermost call on the way that has not run
    needed: InstrumentedCall  # the call that would have to run, here or from elsewhere


class ModelCalls:
    """Tells model calls from others, by the values that names have where a loop runs."""

    def __init__(self, index: CodeIndex, variables: Mapping[str, Any], is_model: Callable[[Any], bool]) -> None:
        self._index = index
        self._is_model = is_model
        self._models: set[str] = set()
        self._others: set[str] = set()
        self._defined_as: dict[str, str] = {}  # for an alias, a partial, a lambda or an object that can be called
        self._sort(variables, MAX_DEPTH)

    def unreached(self, calls: Iterable[InstrumentedCall], ran: set[str], entered: set[str]) -> Iterator[Unreached]:
        """`ran` holds the keys of calls. `entered` holds the functions that need no search, and is added to."""
        for call in calls:
            name = call.names[-1]
            if not self._is_model_call(call):
                for function in sorted({name, self._defined_as.get(name, name)} - entered):
                    yield from self._unreached_within(function, call, ran, entered)
            elif call.key not in ran:
                yield Unreached(call, call)

    def _unreached_within(
        self, function: str, call: InstrumentedCall, ran: set[str], entered: set[str]
    ) -> Iterator[Unreached]:
        inner, has_run = self._index.by_function.get(function, []), call.key in ran
        if ":" in function:  # a lambda's calls do not record that they ran, so they count as part of this one
            inner = [replace(each, key=call.key) for each in inner]
        if inner and ran and not has_run and self._passes_another_model(call, ran):
            if any(self.unreached(inner, set(), {function})):
                yield Unreached(call, call)
            return
        entered.add(function)
        for found in self.unreached(inner, ran, entered):
            yield found if has_run else found._replace(shown=call)

    def _is_model_call(self, call: InstrumentedCall) -> bool:
        *owners, name = call.names
        if name in self._models or call.calls_parameter or (name == "run" and self._models & set(call.arguments)):
            return True
        if owners and owners[-1] in self._others - self._models:  # such as re.compile, or a scaler's fit
            return name in _TRAINING_CALLS and owners[-1] not in ("np", "numpy", "optimize")
        return name in _TRAINING_CALLS or (bool(owners) and name in _MODEL_METHODS)

    def _passes_another_model(self, call: InstrumentedCall, ran: set[str]) -> bool:
        """Whether it hands the function a model that no call of that function has had."""
        alike = (other for other in self._index.calls if other.key in ran and other.names == call.names)
        return bool(self._models.intersection(call.arguments).difference(*(other.arguments for other in alike)))

    def _sort(self, variables: Mapping[str, Any], depth: int) -> None:
        for name, value in list(variables.items()):
            value = value.func if type(value) is functools.partial else value
            is_own = is_users(value if inspect.ismodule(value) else type(value))
            if type(value) in (FunctionType, MethodType):
                self._defined_as[name] = _function_key(value)
            elif is_own and callable(value):
                self._defined_as[name] = "__call__"
            if type(value) is MethodType and self._defined_as[name] in _MODEL_METHODS:
                value = value.__self__
            items = list(value.values()) if type(value) is dict else value if type(value) in (list, tuple) else [value]
            if any(map(self._is_model, items[:MAX_ITEMS])):
                self._models.add(name)
            elif value is not None:
                self._others.add(name)
            if depth and is_own and isinstance(getattr(value, "__dict__", None), dict):
                self._sort({**vars(type(value)), **vars(value)}, depth - 1)


def _function_key(function: Any) -> str:
    """What `CodeIndex.by_function` knows it as."""
    name = getattr(function, "__name__", "")
    return location(function.__code__.co_filename, function.__code__.co_firstlineno) if name == "<lambda>" else name

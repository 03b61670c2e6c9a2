"""The functions that TensorFlow's runtime holds: see them called and freed, read them, and add others."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from placement_audit.compat import graphs
from placement_audit.compat.errors import private_imports
from placement_audit.compat.frames import callers
from placement_audit.compat.graphs import interface_of, shape_of
from placement_audit.compat.objects import declared_batch_size
from placement_audit.compat.patch import Patch, patch
from placement_audit.compat.tensorflow import context, tf
from placement_audit.compat.types import Graph, Proto
from placement_audit.graph.trace import Shape

with private_imports():
    from tensorflow.python.client import session

ShapeLookup = Callable[[str], Sequence[Shape] | None]  # by the name of a node or argument, those of its outputs

_CALLING_FILE = "atomic_function.py"
_RENAMED = re.compile(r"_\d+$")  # what a node gets when an argument has taken its name
_interfaces: dict[str, str] = {}  # by function: its `api_implements`, if any


def redirect_calls(choose: Callable[[bytes, bool, Sequence[Any]], bytes], renamed: re.Pattern[str]) -> Patch:
    """Have every call of a function from eager code run `choose(name, is under a CPU scope, arguments)` instead.

    `renamed` matches what is added to the names. It is taken out of errors, so that TensorFlow still finds the
    original function there, and adds the user's stack trace.
    """

    def call(
        original: Callable[..., object], self: Any, name: bytes, /, tensor_inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        chosen = choose(name, "CPU" in self.device_name, tensor_inputs)
        try:
            return original(self, chosen, tensor_inputs, *args, **kwargs)
        except tf.errors.OpError as error:
            if chosen != name:
                error._message = renamed.sub("", error.message)
            raise

    return patch(context.Context, "call_function", call)


def after_each_removal(listener: Callable[[bytes], None]) -> Patch:
    """Tell `listener` the name of each function that is freed. The garbage collector may call it at any moment."""

    def remove(original: Callable[..., object], self: Any, /, name: Any) -> None:
        original(self, name)
        listener(tf.compat.as_bytes(name))

    return patch(context.Context, "remove_function", remove)


def add_function(definition: Any) -> None:
    context.context().add_function_def(definition)


def remove_function(name: str) -> None:
    if context.context().has_function(name):  # a new context has none of the old one's
        context.context().remove_function(name)


def graph_being_called(name: bytes) -> Any:
    """The Python graph of a function that this thread is about to run, or None. Only it has the static shapes."""
    called = (frame.f_locals.get("self") for frame in callers() if frame.f_code.co_filename.endswith(_CALLING_FILE))
    return next((getattr(each, "graph", None) for each in called if getattr(each, "name", None) == name), None)


def batch_size_being_fed() -> int | None:
    """Of the `fit`, `evaluate` or `predict` that this thread is in, if its data tells. A step sees only an iterator."""
    for frame in callers():
        if frame.f_code.co_name in ("fit", "evaluate", "predict"):
            keras3, keras2 = frame.f_locals.get("epoch_iterator"), frame.f_locals.get("data_handler")
            if adapter := getattr(keras3, "data_adapter", None) or getattr(keras2, "_adapter", None):
                return _batch_size_of(adapter)
    return None


def _batch_size_of(adapter: Any) -> int | None:
    if type(adapter).__name__ in ("TFDatasetAdapter", "DatasetAdapter"):
        return declared_batch_size(getattr(adapter, "_dataset", None))
    size = adapter.batch_size() if callable(adapter.batch_size) else adapter.batch_size
    return size if isinstance(size, int) else None


def before_sessions(made: Callable[[Proto], Proto], extended: Callable[[Any, Proto], None]) -> list[Patch]:
    """Let `made` change each new `tf.compat.v1.Session`'s config. `extended` sees both before each run."""

    def make(
        original: Callable[..., None], self: Any, /, target: str = "", graph: Any = None, config: Any = None
    ) -> None:
        default = context.context().config if config is None else config
        original(self, target, graph, made(default) if isinstance(default, tf.compat.v1.ConfigProto) else config)

    def extend(original: Callable[..., None], self: Any, /) -> None:
        extended(self, self._config)
        original(self)

    return [patch(session.BaseSession, "__init__", make), patch(session.BaseSession, "_extend_graph", extend)]


def operation_of(graph: Graph | None, node: str) -> Any:
    """The op in the Python graph that a FunctionDef's node was made from, or None."""
    if graph is None:
        return None
    with contextlib.suppress(KeyError, IndexError, ValueError):
        return graph.get_operation_by_name(node)
    with contextlib.suppress(KeyError, IndexError, ValueError):
        return graph.get_operation_by_name(_RENAMED.sub("", node))
    return None


class TracedFunction(NamedTuple):
    definition: Proto
    shapes: ShapeLookup
    owner: object = None  # the runtime keeps the function for as long as this lives

    @classmethod
    def of(cls, definition: Proto, graph: Graph | None) -> TracedFunction:
        names = (argument.name for argument in definition.signature.input_arg)
        arguments = dict(zip(names, graph.inputs if graph else (), strict=False))

        @functools.cache
        def shapes(name: str) -> Sequence[Shape] | None:
            if name in arguments:
                return [shape_of(arguments[name])]
            operation = operation_of(graph, name)
            return operation and [shape_of(tensor) for tensor in operation.outputs]

        return cls(definition, shapes)


class Library(dict[str, TracedFunction]):
    """Functions by name."""

    def owned(self) -> dict[str, TracedFunction]:
        """Those that stay in the runtime only while they are held."""
        return {name: function for name, function in self.items() if function.owner}

    def implementations(self, interface: str) -> Sequence[str]:
        """The functions with this `api_implements`."""
        return sorted(name for name, each in self.items() if interface_of(each.definition) == interface)


class RuntimeLibrary(Library):
    """Every registered function, read when it is first asked for. Those that the entry's graph holds have shapes."""

    def __init__(self, entry: str, graph: Graph | None) -> None:
        self.held = dict(graphs.functions_under(graph)) if graph else {}
        self.graphs = {entry: graph} | {name: getattr(each, "graph", None) for name, each in self.held.items()}

    def __contains__(self, name: object) -> bool:
        return name in self.held or bool(name and context.context().has_function(name))

    def __missing__(self, name: str) -> TracedFunction:
        definition = graphs.function_def(name, self.held.get(name))
        return self.setdefault(name, TracedFunction.of(definition, self.graphs.get(name)))

    def implementations(self, interface: str) -> Sequence[str]:
        """Grappler looks through all of the runtime's functions, so this does too."""
        names = context.context().list_function_names()
        for name in _interfaces.keys() - names:
            _interfaces.pop(name, None)
        for name in names - _interfaces.keys():
            with contextlib.suppress(tf.errors.NotFoundError):  # freed meanwhile
                _interfaces[name] = interface_of(graphs.function_def(name))
        return sorted(name for name in names if _interfaces.get(name) == interface)

"""Read TensorFlow's graphs, function libraries and op definitions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from placement_audit.compat.errors import private_imports
from placement_audit.compat.tensorflow import context, tf
from placement_audit.compat.types import Graph, Proto
from placement_audit.graph.trace import Shape

with private_imports():
    from tensorflow.python.framework import op_def_registry

__all__ = ["FunctionDef", "NodeDef"]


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


def definition_of(name: str) -> Any:
    """The FunctionDef of a function that is registered in this process, or None."""
    return context.get_function_def(name) if context.context().has_function(name) else None


def interface_of(definition: Proto) -> str:
    """Its `api_implements`, if any. Grappler swaps a function for another of that interface which suits the device."""
    return str(definition.attr["api_implements"].s.decode()) if "api_implements" in definition.attr else ""


def must_compile(definition: Proto) -> bool:
    return "_XlaMustCompile" in definition.attr and bool(definition.attr["_XlaMustCompile"].b)


def op_def(op_type: str) -> Any:
    """None for what is not an op: an old `Defun` is called with its name as the node's op."""
    return op_def_registry.get(op_type)


def raw_op(op_type: str) -> Any:
    """As in `tf.raw_ops`, which leaves out XLA's ops."""
    if not op_type.startswith("Xla") or hasattr(tf.raw_ops, op_type):
        return getattr(tf.raw_ops, op_type)
    from tensorflow.compiler.tf2xla.ops import gen_xla_ops

    return getattr(gen_xla_ops, op_type)


@functools.cache
def dtype_name(enum: int) -> str:
    return tf.as_dtype(enum).base_dtype.name if enum else "invalid"


def _shape(proto: Any) -> Shape:
    return None if proto.unknown_rank else tuple(dim.size if dim.size >= 0 else None for dim in proto.dim)


ATTR_READERS: Mapping[str, Callable[[Any], Any]] = {
    "type": lambda value: dtype_name(value.type),
    "list(type)": lambda value: tuple(map(dtype_name, value.list.type)),
    "bool": lambda value: value.b,
    "int": lambda value: value.i,
    "list(int)": lambda value: tuple(value.list.i),
    "float": lambda value: value.f,
    "list(float)": lambda value: tuple(value.list.f),
    "string": lambda value: value.s.decode(errors="replace"),
    "shape": lambda value: _shape(value.shape),
    "func": lambda value: value.func.name,
    "list(func)": lambda value: tuple(function.name for function in value.list.func),
}


@functools.cache
def attr_readers(op_type: str) -> tuple[tuple[str, Callable[[Any], Any], Any], ...]:
    """The name, the reader and the default of each of the op's attrs that can be read."""
    attrs = (attr for attr in getattr(op_def(op_type), "attr", ()) if attr.type in ATTR_READERS)
    return tuple((attr.name, ATTR_READERS[attr.type], ATTR_READERS[attr.type](attr.default_value)) for attr in attrs)


def attrs_of(node: Any) -> dict[str, Any]:
    """A NodeDef's attrs as Python values. A loaded function leaves out defaults, so they are filled in."""
    given = node.attr
    return {name: read(given[name]) if name in given else default for name, read, default in attr_readers(node.op)}


def argument_dtypes(arguments: Iterable[Any], attrs: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    """For an op's `input_arg` or `output_arg`: by name, the dtype of each tensor in it."""
    dtypes = {}
    for argument in arguments:
        if argument.type_list_attr:
            dtypes[argument.name] = attrs[argument.type_list_attr]
        else:
            dtype = attrs[argument.type_attr] if argument.type_attr else dtype_name(argument.type)
            dtypes[argument.name] = (dtype,) * (attrs[argument.number_attr] if argument.number_attr else 1)
    return dtypes


def is_list(argument: Any) -> bool:
    return bool(argument.number_attr or argument.type_list_attr)


@functools.cache
def function_attrs(op_type: str) -> tuple[str, ...]:
    """The op's attrs that name functions."""
    return tuple(attr.name for attr in getattr(op_def(op_type), "attr", ()) if attr.type in ("func", "list(func)"))


def named_functions(node: Any) -> list[Any]:
    """The `NameAttrList` of each function that a NodeDef's attrs name."""
    values = (node.attr[name] for name in function_attrs(node.op))
    return [function for value in values for function in ([value.func] if value.HasField("func") else value.list.func)]


def callees(node: Any) -> list[str]:
    """The functions that a NodeDef runs."""
    return [function.name for function in named_functions(node)] if op_def(node.op) else [node.op]


def is_stateful(node: Any) -> bool:
    return bool(getattr(op_def(node.op), "is_stateful", True))


def shape_of(tensor: Any) -> Shape:
    shape = tensor.shape
    return None if shape.rank is None else tuple(shape.as_list())

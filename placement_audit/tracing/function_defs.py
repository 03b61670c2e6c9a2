"""Read `FunctionDef`s into plain data. The placer sees these, not the graphs that Python holds."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from tensorflow.core.framework import full_type_pb2

from placement_audit.compat import graphs
from placement_audit.compat.graphs import argument_dtypes, dtype_name
from placement_audit.compat.runtime_functions import Library, RuntimeLibrary, ShapeLookup, TracedFunction
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import ConcreteFunction
from placement_audit.graph.op_facts import PLANNED
from placement_audit.graph.trace import BodyNode, Function, OpSpec, Origin, TensorType
from placement_audit.support.iterables import reachable

OriginLookup = Callable[[Any], Callable[[str], Origin]]  # graph -> node name -> origin

_MARKERS = ("_XlaMustCompile", "_lower_using_switch_merge", "_kernel", PLANNED)
_FUNCTION_ATTRS = (
    *("_XlaMustCompile", "_noinline", "api_implements", "api_preferred_device"),
    *("forward_function_name", "backward_function_name"),
)
# Attrs that differ from node to node, and that no kernel is chosen by.
_IRRELEVANT = {
    *("shared_name", "container", "message", "config_proto", "config", "metadata", "token", "seed", "seed2"),
    *("shape", "element_shape"),
}
_HOST_ONLY = {full_type_pb2.TFT_DATASET, full_type_pb2.TFT_MUTEX_LOCK, full_type_pb2.TFT_STRING}


def read_functions(concrete: ConcreteFunction, origins: OriginLookup) -> tuple[str, dict[str, Function]]:
    """The name of a concrete function, and by name every function that it can reach."""
    entry = concrete.function_def.signature.name
    library = RuntimeLibrary(entry, concrete.graph)
    library[entry] = TracedFunction.of(concrete.function_def, concrete.graph)
    reader = FunctionReader(library)

    def read(name: str) -> Function:
        graph = library.graphs.get(name)
        return reader.read(library[name].definition, library[name].shapes, origins(graph))

    @functools.cache
    def implementations(interface: str) -> list[str]:
        return [name for name in library.held if graphs.interface_of(library[name].definition) == interface]

    return entry, read_reachable([entry], read, implementations)


def read_reachable(
    roots: Iterable[str], read: Callable[[str], Function], implementations: Callable[[str], Iterable[str]]
) -> dict[str, Function]:
    """These functions, all that they call, and the other implementations that Grappler may swap in for any."""
    read_once = functools.cache(read)

    def needed_by(name: str) -> list[str]:
        function = read_once(name)
        callees = sorted({callee for kind in {node.kind for node in function.nodes} for callee in kind.callees})
        interface = function.attrs.get("api_implements")
        return [*callees, *(implementations(interface) if interface else ())]

    return {name: read_once(name) for name in reachable(roots, needed_by)}


class FunctionReader:
    """Equal nodes share one `OpSpec` among all the functions that one reader reads."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._kinds: dict[tuple[Any, ...], tuple[OpSpec, dict[str, int], tuple[str, ...]]] = {}

    def read(self, definition: Any, shapes_of: ShapeLookup, origin_of: Callable[[str], Origin]) -> Function:
        nodes = list(self._arguments(definition, shapes_of))
        arity = len(nodes)
        node_defs = list(definition.node_def)
        kinds = [self._kind(node_def) for node_def in node_defs]
        index = {node.name: i for i, node in enumerate(nodes)}
        index.update({node_def.name: arity + i for i, node_def in enumerate(node_defs)})

        def endpoint(reference: str) -> tuple[int, int]:
            name, _, rest = reference.partition(":")
            if not rest:
                return index[name], 0
            output, _, position = rest.partition(":")
            return index[name], kinds[index[name] - arity][1][output] + int(position or 0)

        for node_def, (kind, _, dtypes) in zip(node_defs, kinds, strict=True):
            name = node_def.name
            shapes = shapes_of(name)
            if shapes is None or len(shapes) != len(dtypes):
                shapes = [None] * len(dtypes)
            references = list(node_def.input)
            nodes.append(
                BodyNode(
                    name,
                    kind,
                    tuple([endpoint(reference) for reference in references if reference[0] != "^"]),
                    tuple([index[reference[1:]] for reference in references if reference[0] == "^"]),
                    tuple(map(TensorType, dtypes, shapes)),
                    node_def.device,
                    _colocated_with(node_def.attr),
                    origin_of(name),
                )
            )
        signature = definition.signature
        return Function(
            definition,
            tuple(nodes),
            arity,
            tuple((output.name, *endpoint(definition.ret[output.name])) for output in signature.output_arg),
            tuple(index[definition.control_ret[name]] for name in signature.control_output),
            {name: _marker(definition.attr[name]) for name in _FUNCTION_ATTRS if name in definition.attr},
        )

    def _arguments(self, definition: Any, shapes_of: ShapeLookup) -> Iterator[BodyNode]:
        kinds: dict[str, OpSpec] = {}
        for position, argument in enumerate(definition.signature.input_arg):
            dtype = dtype_name(argument.type)
            kind = kinds.get(dtype) or kinds.setdefault(dtype, OpSpec("_Arg", {"T": dtype}, ("output",)))
            shape = (shapes_of(argument.name) or [None])[0]
            attrs = definition.arg_attr[position].attr if position in definition.arg_attr else {}
            yield BodyNode(argument.name, kind, outputs=(TensorType(dtype, shape),), colocate=_colocated_with(attrs))

    def _kind(self, node_def: Any) -> tuple[OpSpec, dict[str, int], tuple[str, ...]]:
        """The node's kind, where each output argument starts, and the dtypes of its outputs."""
        op, given = node_def.op, node_def.attr
        values = [(name, read(given[name]) if name in given else default) for name, read, default in _readers(op)]
        values += [(name, _marker(given[name])) for name in _MARKERS if name in given]
        if op == "Const":
            values += [("value", number) for number in _sole_number(given["value"].tensor)]
        host_only = node_def.HasField("experimental_type") and _is_host_only(node_def.experimental_type)
        key = (op, host_only, *values)
        if key not in self._kinds:
            attrs, signature = dict(values), graphs.op_def(op) or self._library[op].definition.signature
            outputs = tuple(output.name for output in signature.output_arg)
            callees = tuple(filter(None, graphs.callees(node_def)))
            kind = OpSpec(op, attrs, outputs, signature.is_stateful, callees, host_only)
            self._kinds[key] = kind, *_outputs(signature, attrs)
        return self._kinds[key]


@functools.cache
def _readers(op: str) -> list[tuple[str, Callable[[Any], Any], Any]]:
    return [reader for reader in graphs.attr_readers(op) if reader[0] not in _IRRELEVANT]


def _marker(value: Any) -> Any:
    return value.s.decode() if value.WhichOneof("value") == "s" else value.b


def _sole_number(tensor: Any) -> list[float]:
    if numbers := tensor.float_val or tensor.int_val or tensor.double_val or tensor.int64_val or tensor.bool_val:
        return list(numbers) if len(numbers) == 1 else []
    dtype = tf.as_dtype(tensor.dtype)
    if not (dtype.is_floating or dtype.is_integer or dtype.is_bool):
        return []
    content = tensor.half_val[0].to_bytes(2, "little") if len(tensor.half_val) == 1 else tensor.tensor_content
    first = content[: dtype.size]
    if not content or not content.endswith(first) or content != first * (len(content) // dtype.size):
        return []
    return [np.frombuffer(first, dtype.as_numpy_dtype)[0].item()]


def _colocated_with(attrs: Any) -> tuple[str, ...]:
    if "_class" not in attrs:
        return ()
    return tuple(entry[5:].decode() for entry in attrs["_class"].list.s if entry.startswith(b"loc:@"))


def _outputs(op_def: Any, attrs: Mapping[str, Any]) -> tuple[dict[str, int], tuple[str, ...]]:
    starts: dict[str, int] = {}
    dtypes: list[str] = []
    for name, group in argument_dtypes(op_def.output_arg, attrs).items():
        starts[name] = len(dtypes)
        dtypes += group
    return starts, tuple(dtypes)


def _is_host_only(full_type: Any) -> bool:
    return full_type.type_id in _HOST_ONLY or any(_is_host_only(argument) for argument in full_type.args)

"""Pack a trace and the values of its arguments as a program, which a worker can run."""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from placement_audit.compat.devices import EagerTensor
from placement_audit.compat.graphs import FunctionDef
from placement_audit.compat.objects import flat_specs
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import DType, Spec
from placement_audit.errors import AuditError
from placement_audit.graph.trace import Argument, OpSpec, Trace
from placement_audit.measure.graph_jobs import Feed, GraphProgram
from placement_audit.tracing.specs import DEFAULT_BATCH_SIZE, made_up

# For each op that calls functions, how many of its inputs come before their arguments.
_LEADING_INPUTS = {"PartitionedCall": 0, "StatefulPartitionedCall": 0, "While": 0, "If": 1, "Case": 1}
_UNKNOWN_LENGTH = 8


def pack(trace: Trace, inputs: Any) -> GraphProgram:
    """`inputs` is any structure. Each data argument gets its first unused array that fits, or else ones."""
    arrays = (np.ndarray, np.generic, EagerTensor)
    unused: list[Any] = [leaf for leaf in tf.nest.flatten(inputs) if isinstance(leaf, arrays)]

    def take(spec: Spec) -> Any:
        for index, candidate in enumerate(unused):
            batch = candidate[: trace.batch_size] if trace.batch_size and len(candidate.shape) else candidate
            if _family(candidate.dtype) == _family(spec.dtype) and spec.shape.is_compatible_with(batch.shape):
                del unused[index]
                return np.asarray(batch, spec.dtype.as_numpy_dtype)
        # One is a valid label, index and weight, and no mask hides it.
        return made_up(spec, 1, rows=trace.batch_size or DEFAULT_BATCH_SIZE, other=_UNKNOWN_LENGTH)

    functions = tuple(function.definition.SerializeToString() for function in trace.functions.values())
    feeds = tuple(_feed(trace, index, take) for index in range(len(trace.arguments)))
    return GraphProgram(trace.entry, functions, feeds, trace.soft_placement, trace.device_scope)


def _family(dtype: DType) -> str:
    """Keras narrows float64 data, so the width may differ."""
    if isinstance(dtype, np.dtype) and dtype.kind in "OSUMmV" and dtype.name != "bfloat16":
        return "string" if dtype.kind in "OSU" else dtype.name
    dtype = tf.as_dtype(dtype)
    return "float" if dtype.is_floating else "integer" if dtype.is_integer else dtype.name


def _feed(trace: Trace, index: int, take: Callable[[Spec], Any]) -> Feed:
    argument = trace.arguments[index]
    on_cpu = argument.device == "CPU"
    if argument.kind == "iterator":
        specs = flat_specs(argument.value) if argument.value is not None else []
        return Feed("iterator", on_cpu, tuple(take(spec) for spec in specs if spec.dtype.is_numpy_compatible))
    dtype = tf.as_dtype(argument.dtype)
    if argument.kind == "resource" or dtype == tf.resource:
        contents = _table_contents(trace, index)
        return Feed("table" if contents else "opaque", on_cpu, contents)
    if not dtype.is_numpy_compatible:
        raise AuditError(f"The argument {argument.name} is a {dtype.name}, which cannot be sent to another process.")
    if argument.kind == "data":
        return Feed("tensor", on_cpu, (take(tf.TensorSpec(argument.shape, dtype)),))
    return Feed("variable" if argument.kind == "variable" else "tensor", on_cpu, (_value(argument, dtype),))


def _value(argument: Argument, dtype: DType) -> Any:
    if argument.value is None:
        # A slot starts from zero. A scalar may be a scale or a product, which zero would switch off.
        start = int(dtype.is_floating and not argument.shape)
        return np.full([size or 0 for size in argument.shape or ()], start, dtype.as_numpy_dtype)
    return np.asarray(argument.value.numpy(), dtype.as_numpy_dtype)


def _table_contents(trace: Trace, index: int) -> tuple[Any, ...]:
    """A lookup table's keys and values, or nothing for another resource."""
    handle, lookup = trace.arguments[index].value, _lookup_in(trace, trace.entry, index)
    if handle is None or lookup is None:
        return ()
    # Only a lookup tells the table's dtypes, and an export with the wrong ones aborts the process.
    dtypes = {"Tkeys": tf.as_dtype(lookup.attrs["Tin"]), "Tvalues": tf.as_dtype(lookup.attrs["Tout"])}
    try:
        exported = tf.raw_ops.LookupTableExportV2(table_handle=handle, **dtypes)
    except tf.errors.OpError:
        return ()
    return tuple(tensor.numpy() for tensor in exported) if all(t.shape.rank == 1 for t in exported) else ()


def _lookup_in(trace: Trace, function: str, argument: int) -> OpSpec | None:
    """An op that looks keys up in this argument, here or in a function that it is passed to."""
    for node in trace.functions[function].nodes:
        if (argument, 0) not in node.inputs:
            continue
        if node.kind.op == "LookupTableFindV2":
            return node.kind
        if node.kind.op in _LEADING_INPUTS:
            position = node.inputs.index((argument, 0)) - _LEADING_INPUTS[node.kind.op]
            if found := next(filter(None, (_lookup_in(trace, name, position) for name in node.kind.callees)), None):
                return found
    return None


_RANDOM = re.compile(r"Random|TruncatedNormal|Multinomial|CandidateSampler|SampleDistorted|StatelessShuffle")


def without_randomness(program: GraphProgram) -> GraphProgram:
    """Draw every random number on the CPU from a fixed seed, so that each process draws the same."""
    definitions = [FunctionDef.FromString(function) for function in program.functions]
    for definition in definitions:
        for node in definition.node_def:
            if not _RANDOM.search(node.op):
                continue
            node.device = "/device:CPU:0"
            if "seed2" in node.attr or not node.op.startswith(("Stateless", "Stateful")):
                node.attr["seed"].i, node.attr["seed2"].i = 1, zlib.crc32(node.name.encode())
    return program._replace(functions=tuple(each.SerializeToString() for each in definitions))


def keeping_outputs(program: GraphProgram, indices: Sequence[int]) -> GraphProgram:
    """Return only these outputs, in this order, so that TensorFlow may prune or fuse away the others."""
    definitions = [FunctionDef.FromString(function) for function in program.functions]
    entry = next(definition for definition in definitions if definition.signature.name == program.entry)
    outputs = list(entry.signature.output_arg)
    for index in set(range(len(outputs))).difference(indices):
        del entry.ret[outputs[index].name]
    del entry.signature.output_arg[:]
    entry.signature.output_arg.extend(outputs[index] for index in indices)
    return program._replace(functions=tuple(each.SerializeToString() for each in definitions))

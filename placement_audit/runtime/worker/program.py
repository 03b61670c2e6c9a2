"""Turn a trace into a program that another process can run."""

from __future__ import annotations

from typing import Any

import numpy as np

from placement_audit.compat import execution
from placement_audit.compat.eager import EagerTensor
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import DType, Spec
from placement_audit.errors import AuditError
from placement_audit.inputs.specs import DEFAULT_BATCH_SIZE
from placement_audit.ir.trace import Argument, OpSpec, Shape, Trace
from placement_audit.runtime.worker.protocol import Feed, Program

# For each op that calls functions, how many of its inputs come before their arguments.
_LEADING_INPUTS = {"PartitionedCall": 0, "StatefulPartitionedCall": 0, "While": 0, "If": 1, "Case": 1}
_UNKNOWN_LENGTH = 8


def pack(trace: Trace, inputs: Any) -> Program:
    """`inputs` is any structure. Each data argument gets its first unused array that fits, or else ones."""
    data = _Data(inputs, trace.batch_size)
    return Program(
        entry=trace.entry,
        functions=tuple(function.definition.SerializeToString() for function in trace.functions.values()),
        feeds=tuple(_feed(trace, index, data) for index in range(len(trace.arguments))),
        soft_placement=trace.soft_placement,
        device_scope=trace.device_scope,
    )


class _Data:
    def __init__(self, inputs: Any, batch_size: int | None) -> None:
        self.batch_size = batch_size
        leaves = tf.nest.flatten(inputs)
        tensors = (np.ndarray, np.generic, EagerTensor)
        self.unused: list[Any] = [leaf for leaf in leaves if isinstance(leaf, tensors)]

    def take(self, dtype: DType, shape: Shape) -> Any:
        for index, candidate in enumerate(self.unused):
            batch = candidate[: self.batch_size] if self.batch_size and len(candidate.shape) else candidate
            if _family(candidate.dtype) == _family(dtype) and tf.TensorShape(shape).is_compatible_with(batch.shape):
                del self.unused[index]
                return np.asarray(batch, dtype.as_numpy_dtype)
        # One is a valid label, index and weight, and no mask hides it.
        first = self.batch_size or DEFAULT_BATCH_SIZE
        sizes = [
            (_UNKNOWN_LENGTH if axis else first) if size is None else size for axis, size in enumerate(shape or ())
        ]
        return np.full(sizes, b"1" if dtype == tf.string else 1, dtype.as_numpy_dtype)


def _family(dtype: DType) -> str:
    """Keras narrows float64 data, so the width may differ."""
    if isinstance(dtype, np.dtype) and dtype.kind in "OSUMmV" and dtype.name != "bfloat16":
        return "string" if dtype.kind in "OSU" else dtype.name
    dtype = tf.as_dtype(dtype)
    return "float" if dtype.is_floating else "integer" if dtype.is_integer else dtype.name


def _feed(trace: Trace, index: int, data: _Data) -> Feed:
    argument = trace.arguments[index]
    on_cpu = argument.device == "CPU"
    if argument.kind == "iterator":
        specs = execution.flat_specs(argument.value) if argument.value is not None else []
        plain = [spec for spec in specs if spec.dtype.is_numpy_compatible]
        return Feed("iterator", on_cpu, tuple(data.take(spec.dtype, _shape(spec)) for spec in plain))
    dtype = tf.as_dtype(argument.dtype)
    if argument.kind == "resource" or dtype == tf.resource:
        contents = _table_contents(trace, index)
        return Feed("table" if contents else "opaque", on_cpu, contents)
    if not dtype.is_numpy_compatible:
        raise AuditError(f"The argument {argument.name} is a {dtype.name}, which cannot be sent to another process.")
    if argument.kind == "data":
        return Feed("tensor", on_cpu, (data.take(dtype, argument.shape),))
    return Feed("variable" if argument.kind == "variable" else "tensor", on_cpu, (_value(argument, dtype),))


def _value(argument: Argument, dtype: DType) -> Any:
    if argument.value is None:
        # A slot starts from zero. A scalar may be a scale or a product, which zero would switch off.
        start = int(dtype.is_floating and not argument.shape)
        return np.full([size or 0 for size in argument.shape or ()], start, dtype.as_numpy_dtype)
    return np.asarray(argument.value.numpy(), dtype.as_numpy_dtype)


def _shape(spec: Spec) -> Shape:
    return None if spec.shape.rank is None else tuple(spec.shape.as_list())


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

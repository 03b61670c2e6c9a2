"""Make the plain `Trace` out of a concrete function and what was seen while it was traced."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from placement_audit.compat import devices, hooks
from placement_audit.compat.frames import location, owner_of
from placement_audit.compat.graphs import shape_of
from placement_audit.compat.keras import keras_of
from placement_audit.compat.layers import LayerIndex, children
from placement_audit.compat.objects import element_spec
from placement_audit.compat.optimizers import optimizer_name
from placement_audit.compat.rnn import declared_time_steps, has_fused_kernel, obstacles_to_fusing
from placement_audit.compat.runtime_functions import operation_of
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import ConcreteFunction, Graph, Layer, Model, Operation
from placement_audit.compat.variables import handle_of, is_variable, own_variables, pinned_to_cpu, spec_behind
from placement_audit.graph.trace import (
    REMAPPER_SWITCH,
    Argument,
    Function,
    LayerInfo,
    Origin,
    RecurrentLayer,
    Step,
    Trace,
)
from placement_audit.support.iterables import unique
from placement_audit.tracing.function_defs import read_functions
from placement_audit.tracing.inputs import loss_name
from placement_audit.tracing.layer_lines import construction_lines
from placement_audit.tracing.session import Capture
from placement_audit.tracing.unseen_scopes import unknown_scopes


def describe_trace(
    capture: Capture,
    concrete: ConcreteFunction,
    subject: str,
    step: Step | Literal["call"],
    given: Sequence[Any],
    *,
    model: Any = None,
    batch_size: int | None = None,
) -> Trace:
    """`given` holds the leaves of the call's arguments, in order."""
    index = LayerIndex([model] if model is not None else _outermost(capture))
    lines = construction_lines(index.named.values())
    sources = {label: lines.get(id(layer)) for label, layer in index.named.items()}
    # By id of a variable's handle. The innermost layer comes last, and wins.
    owners = {id(handle_of(each)): index.label(layer) for layer in index.everything for each in own_variables(layer)}
    entry, functions = read_functions(concrete, lambda graph: _origins(capture, graph, index, sources, owners))
    arguments = tuple(_arguments(capture, concrete, functions[entry], given, owners, from_dataset=model is not None))
    keras = next(filter(None, map(keras_of, index.everything)), None)
    return Trace(
        subject=subject,
        step=step,
        entry=entry,
        functions=functions,
        arguments=arguments,
        layers=tuple(
            LayerInfo(label, type(layer).__name__, sources[label], index.label(index.parents[id(layer)]))
            for label, layer in index.named.items()
        ),
        batch_size=batch_size,
        sequence_length=_sequence_length(model, given),
        compiled_with_xla=bool(functions[entry].attrs.get("_XlaMustCompile")),
        soft_placement=devices.soft_placement_is_on(),
        device_scope=devices.scope_device_type(),
        has_gpu=capture.machine.gpu_visible,
        optimizer=optimizer_name(getattr(model, "optimizer", None)) if step == "train" else None,
        loss=loss_name(getattr(model, "loss", None)),
        compile_source=hooks.compile_line(model),
        keras=keras.major if keras else None,
        recurrent=_recurrent(index),
        grappler=devices.grappler_options(),
        remapper_off=os.environ.get(REMAPPER_SWITCH) == "1",
        unchecked=(*capture.unchecked, *unknown_scopes(arguments)),
    )


def _outermost(capture: Capture) -> list[Layer]:
    called = list(filter(keras_of, capture.origins.layers.values()))
    inner = {id(part) for layer in called for part in children(layer)}
    return [layer for layer in called if id(layer) not in inner]


def _origins(
    capture: Capture, graph: Graph, index: LayerIndex, sources: dict[str, str | None], owners: dict[int, str | None]
) -> Callable[[str], Origin]:
    provenance = capture.origins.by_graph[graph]

    def origin(name: str) -> Origin:
        seen = provenance.get(name)
        if seen is None:
            operation = operation_of(graph, name)
            seen = operation and provenance.get(operation.name)
            if seen is None:
                return Origin(source=_line_in_traceback(operation))
        if seen.variable is not None:
            label = owners.get(id(handle_of(seen.variable)))
            return Origin(label, (label and sources[label]) or seen.inner_source, seen.phase)
        label = index.label(seen.layer)
        source = seen.inner_source or (label and sources[label]) or seen.outer_source or seen.library_source
        return Origin(label, source, seen.phase)

    return origin


def _line_in_traceback(operation: Operation | None) -> str | None:
    """For a function that was traced before the audit."""
    own = [frame for frame in getattr(operation, "traceback", None) or () if owner_of(frame.filename) == "user"]
    return location(own[-1].filename, own[-1].lineno) if own else None


def _recurrent(index: LayerIndex) -> dict[str, RecurrentLayer]:
    """A wrapper such as Bidirectional has one entry for the layers in it."""
    found: dict[str, RecurrentLayer] = {}
    for layer in index.everything:
        keras, label = keras_of(layer), index.label(layer)
        if keras and label and (obstacles := obstacles_to_fusing(keras, layer)) is not None:
            known = found.get(label) or RecurrentLayer(False, (), declared_time_steps(keras, index.named[label]))
            if has_fused_kernel(keras, layer):
                known = RecurrentLayer(True, unique((*known.obstacles, *obstacles)), known.time_steps)
            found[label] = known
    return found


def _sequence_length(model: Model, given: Sequence[Any]) -> int | None:
    """What the model's inputs declare for the dimension after the batch, where the data leaves that unknown."""
    keras = keras_of(model)
    declared = tf.nest.flatten(keras.inputs_and_outputs(model)[0]) if keras else []
    iterators = tf.data.Iterator, tf.data.IteratorSpec
    specs = tf.nest.flatten([element_spec(leaf) if isinstance(leaf, iterators) else leaf for leaf in given])
    for symbol, spec in zip(declared, specs, strict=False):
        ours, theirs = (tf.TensorShape(getattr(each, "shape", None)) for each in (symbol, spec))
        if (ours.rank or 0) > 1 and (theirs.rank or 0) > 1 and theirs[1] is None and ours[1]:
            return int(ours[1])
    return None


def _arguments(
    capture: Capture,
    concrete: ConcreteFunction,
    entry: Function,
    given: Sequence[Any],
    owners: dict[int, str | None],
    *,
    from_dataset: bool,
) -> Iterator[Argument]:
    machine = capture.machine
    captured = list(concrete.captured_inputs)
    explicit = entry.nodes[: entry.arity - len(captured)]
    passed = list({id(leaf): leaf for leaf in given if _is_resource(leaf)}.values())
    tensors = [leaf for leaf in given if isinstance(leaf, tf.Tensor | tf.TensorSpec) or hasattr(leaf, "__array__")]
    tensors = [leaf for leaf in tensors if not _is_resource(leaf)]
    if len(tensors) + len(passed) != len(explicit):  # composite tensors: their parts cannot be paired off
        tensors = []
    known = [*concrete.graph.variables, *capture.maker.made, *(p for p in passed if isinstance(p, tf.Variable))]
    variables = {id(handle_of(variable)): variable for variable in known}
    resource = functools.partial(_resource, capture, variables, owners)
    expand = functools.partial(tf.nest.flatten, expand_composites=True)
    sparse = (isinstance(leaf, tf.SparseTensorSpec) for leaf in given if leaf is not None for _ in expand(leaf))
    for node in explicit:
        dtype, shape = node.outputs[0]
        if dtype != "resource":
            if not from_dataset:
                device = machine.tensor_device(tensors.pop(0) if tensors else None, tf.as_dtype(dtype))
            elif next(sparse, False):  # these parts of a batch are unpacked wherever they can be
                device = machine.device_for("DeserializeSparse", "Tserialized", "variant")
            else:
                device = "CPU"
            yield Argument(node.name, "data", dtype, shape, device=device)
        elif passed and hasattr(passed[0], "handle"):
            yield resource(node.name, passed.pop(0).handle)
        else:
            yield Argument(node.name, "iterator", dtype, value=element_spec(passed.pop(0)) if passed else None)
    for node, tensor in zip(entry.nodes[len(explicit) : entry.arity], captured, strict=True):
        if tensor.dtype == tf.resource and devices.is_eager_tensor(tensor):
            yield resource(node.name, tensor)
        else:
            device = machine.tensor_device(tensor, tensor.dtype)
            yield Argument(node.name, "constant", *node.outputs[0], device=device, value=tensor)


def _resource(
    capture: Capture, variables: dict[int, Any], owners: dict[int, str | None], name: str, handle: Any
) -> Argument:
    machine, variable = capture.machine, variables.get(id(handle))
    spec = spec_behind(handle) if variable is None else variable
    if spec is None:
        device = "GPU" if machine.gpu_visible and devices.machine_has_gpu() and ":CPU:" not in handle.device else "CPU"
        return Argument(name, "resource", "resource", device=device, value=handle)
    dtype = getattr(spec, "true_dtype", spec.dtype)
    label = getattr(spec, "name", None) or name
    return Argument(
        name,
        "variable",
        dtype.name,
        shape_of(spec),
        label=label.removesuffix(":0"),
        layer=owners.get(id(handle)),
        device=machine.variable_device(handle, dtype),
        pinned=pinned_to_cpu(handle, dtype),
        value=None if id(variable) in capture.maker.unallocated else variable,
    )


def _is_resource(leaf: object) -> bool:
    return isinstance(leaf, tf.data.Iterator | tf.data.IteratorSpec) or is_variable(leaf)

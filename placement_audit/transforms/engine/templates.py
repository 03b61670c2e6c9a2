"""Trace a replacement once, and copy its nodes into each function that needs it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from placement_audit.compat.graph_building import sharing_integers, without_needless_work, without_stacks
from placement_audit.compat.graphs import attrs_of, is_list, op_def, raw_op, shape_of
from placement_audit.compat.lazy import Tensor
from placement_audit.compat.runtime_functions import Library, RuntimeLibrary, ShapeLookup, TracedFunction
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Proto
from placement_audit.targets import Target
from placement_audit.transforms import registry
from placement_audit.transforms.engine.body import Body, Build, Spliced
from placement_audit.transforms.engine.constants import DTYPES, MAX_ELEMENTS, as_value
from placement_audit.transforms.op import Op, Operand, is_known
from placement_audit.transforms.registry import OpRewrite


def by_rewrite(*given: Any) -> list[Tensor]:
    """An op's outputs, from its flat inputs, then its rewrite's record, then its `Op`. Raises `Refusal`."""
    *tensors, record, op = given
    remaining = iter(tensors)
    arguments = []
    for argument in op_def(op.type).input_arg:
        group = list(itertools.islice(remaining, len(op.inputs[argument.name])))
        arguments.append(group if is_list(argument) else group[0])
    return as_outputs(record.replacement(op, *arguments))


def call(op_type: str, target: Target, **arguments: Any) -> list[Tensor]:
    """The outputs of `tf.raw_ops.<op_type>(**arguments)`, computed by the op's own rewrite, eagerly or while tracing.

    Ops inside the replacement are not rewritten in turn. Raises `Refusal`.
    """
    record = registry.rewrites()[op_type]
    assert isinstance(record, OpRewrite)
    given = {
        argument.name: list(map(tf.convert_to_tensor, arguments[argument.name]))
        if is_list(argument)
        else tf.convert_to_tensor(arguments[argument.name])
        for argument in op_def(op_type).input_arg
    }
    inputs = {name: tuple(map(_operand, tf.nest.flatten(group))) for name, group in given.items()}
    with tf.Graph().as_default() as scratch:  # the real op, to have TensorFlow infer its attrs and output shapes
        stand_ins = {name: tf.nest.pack_sequence_as(given[name], [*map(_stand_in, inputs[name])]) for name in given}
        raw_op(op_type)(**{**arguments, **stand_ins})
        operation = scratch.get_operations()[-1]
    outputs = tuple(Operand(output.dtype.name, shape_of(output)) for output in operation.outputs)
    op = Op(op_type, attrs_of(operation.node_def), inputs, outputs, target)
    if record.check:
        record.check(op)
    results = by_rewrite(*tf.nest.flatten(list(given.values())), record, op)
    for result, output in zip(results, outputs, strict=True):
        result.set_shape(output.shape)  # layers that follow may need what the formula's own ops cannot infer
    return results


def _operand(tensor: Tensor) -> Operand:
    shape = shape_of(tensor)
    is_small = tensor.dtype.name in DTYPES and (tensor.shape.num_elements() or math.inf) <= MAX_ELEMENTS
    return Operand(tensor.dtype.name, shape, as_value(tf.get_static_value(tensor)) if is_small else None)


def _stand_in(operand: Operand) -> Tensor:
    if operand.value is None:
        return tf.compat.v1.placeholder(operand.dtype, operand.shape)
    return tf.constant(operand.value, operand.dtype)


def as_outputs(result: Any) -> list[Tensor]:
    return [] if result is None or isinstance(result, tf.Operation) else tf.nest.flatten(result)


def as_seen_by_replacement(op: Op, with_shapes: bool) -> Op:
    """The op without what would only keep two nodes from sharing one trace."""

    def reduced(operands: tuple[Operand, ...]) -> tuple[Operand, ...]:
        return tuple(each._replace(shape=each.shape if with_shapes else None, producer=None) for each in operands)

    inputs: Mapping[str, tuple[Operand, ...]] = {name: reduced(group) for name, group in op.inputs.items()}
    return Op(op.type, op.attrs, inputs, reduced(op.outputs), op.target)


def traced(build: Build, operands: Sequence[Operand], parameters: Sequence[object]) -> tuple[str, Library]:
    """The name of a replacement's function, and it with those that it calls. The runtime keeps only the latter."""

    def replacement(*tensors: Any) -> list[Any]:
        return as_outputs(build(*map(_constant_or, operands, tensors), *parameters))

    with tf.init_scope(), without_needless_work(), without_stacks(), sharing_integers():
        specs = [tf.TensorSpec(operand.shape, operand.dtype) for operand in operands]
        concrete = tf.function(replacement, autograph=False).get_concrete_function(*specs)
    if concrete.captured_inputs:
        raise ValueError("the replacement captures a tensor")
    own = TracedFunction.of(concrete.function_def, concrete.graph)
    name = own.definition.signature.name
    shapes = {
        item.name: own.shapes(item.name) for item in (*own.definition.signature.input_arg, *own.definition.node_def)
    }
    runtime = RuntimeLibrary(name, concrete.graph)
    callees = {callee: runtime[callee]._replace(owner=concrete) for callee in runtime.held}
    return name, Library({name: TracedFunction(own.definition, shapes.get), **callees})


def _constant_or(operand: Operand, tensor: Tensor) -> Any:
    if operand.dtype in DTYPES and is_known(operand.value) and operand.value != ():
        return tf.constant(operand.value, operand.dtype, operand.shape if is_known(operand.shape) else None)
    return tensor


def splice(template: Body, body: Body, node: Proto, inputs: Sequence[str], shapes: ShapeLookup) -> Spliced:
    """Add the template's nodes beside `node`. `shapes` gives those of a template's node."""
    given = dict(zip(template.arguments, inputs, strict=True))
    waits = [reference for reference in node.input if reference[0] == "^"]
    prefix = f"{node.name}/"
    while any(prefix + name in body.nodes for name in template.nodes):
        prefix += "new/"

    def renamed(reference: str) -> str:
        return f"^{prefix}{reference[1:]}" if reference[0] == "^" else given.get(reference) or prefix + reference

    source = body.call.function, node.name
    for name, inner in template.nodes.items():
        added = body.definition.node_def.add()
        added.CopyFrom(inner)
        added.name = prefix + name
        added.input[:] = [
            renamed(reference) for reference in inner.input if reference[0] != "^" or reference[1:] not in given
        ]
        if waits and (not inner.input or not given.keys().isdisjoint(inner.input)):
            added.input.extend(waits if inner.op != "Const" or not inputs else ())
        if node.device and not inner.device and template.has_kernel(inner):
            added.device = node.device
        added.attr.pop("_class", None)
        body.adopt(added, source, functools.partial(shapes, name))
    outputs = list(map(renamed, template.results()))
    effects = [prefix + name for name in template.definition.control_ret.values()]
    body.library.update(template.library.owned())
    return Spliced(outputs, [*effects, *(output.partition(":")[0] for output in outputs)])

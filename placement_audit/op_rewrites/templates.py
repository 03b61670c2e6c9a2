"""Trace a replacement once, and copy its nodes into each function that needs it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from placement_audit.compat.graph_building import without_needless_work
from placement_audit.compat.op_defs import function_attrs
from placement_audit.compat.runtime_functions import RuntimeLibrary
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Proto, Tensor
from placement_audit.ir.trace import Shape
from placement_audit.op_rewrites import constants
from placement_audit.op_rewrites.applying import as_outputs
from placement_audit.op_rewrites.body import Body, Library
from placement_audit.op_rewrites.op import Operand, is_known


class TracedLibrary:
    """A replacement's own function. TensorFlow's copy is kept only if it calls others, which live as long as it."""

    def __init__(self, build: Callable[..., Any], operands: Sequence[Operand]) -> None:
        def replacement(*tensors: Any) -> list[Any]:
            return as_outputs(build(*map(_constant_or, operands, tensors)))

        with tf.init_scope(), without_needless_work():
            specs = [tf.TensorSpec(operand.shape, operand.dtype) for operand in operands]
            concrete = tf.function(replacement, autograph=False).get_concrete_function(*specs)
        if concrete.captured_inputs:
            raise ValueError("the replacement captures a tensor")
        self._definition = definition = concrete.function_def
        self.name: str = definition.signature.name
        runtime = RuntimeLibrary(self.name, concrete.graph)
        names = [item.name for item in (*definition.signature.input_arg, *definition.node_def)]
        self._shapes = {name: runtime.shapes(self.name, name) for name in names}
        self.callees = runtime if any(function_attrs(node.op) for node in definition.node_def) else None
        self._keeps_callees = self.callees and concrete

    def has(self, function: str) -> bool:
        return self.callees is not None and self.callees.holds(function)

    def definition(self, function: str) -> Any:
        return self._definition if function == self.name or not self.callees else self.callees.definition(function)

    def shapes(self, function: str, node: str) -> Sequence[Shape] | None:
        return (
            self._shapes.get(node) if function == self.name or not self.callees else self.callees.shapes(function, node)
        )

    def implementations(self, interface: str) -> Sequence[str]:
        return ()


def _constant_or(operand: Operand, tensor: Tensor) -> Any:
    if operand.dtype in constants.DTYPES and is_known(operand.value) and operand.value != ():
        return tf.constant(operand.value, operand.dtype, operand.shape if is_known(operand.shape) else None)
    return tensor


@dataclass(frozen=True)
class Template:
    """A replacement's nodes, after those that need it have been replaced in turn."""

    body: Body
    on_gpu: frozenset[str]  # the nodes that may be given the original's device
    libraries: tuple[Library, ...]  # of the functions that its nodes call


class Spliced(NamedTuple):
    outputs: list[str]
    effects: list[str]  # the nodes that must have run when the replaced one would have


def splice(
    template: Template, body: Body, node: Proto, inputs: Sequence[str], shapes: Callable[[str], Sequence[Shape] | None]
) -> Spliced:
    """Add the template's nodes beside `node`. `shapes` gives those of a template's node."""
    definition = template.body.definition
    given = dict(zip(template.body.arguments, inputs, strict=True))
    waits = [reference for reference in node.input if reference[0] == "^"]
    prefix = f"{node.name}/"
    while any(prefix + name in body.nodes for name in template.body.nodes):
        prefix += "new/"

    def renamed(reference: str) -> str:
        return f"^{prefix}{reference[1:]}" if reference[0] == "^" else given.get(reference) or prefix + reference

    source = body.call.function, node.name
    for name, inner in template.body.nodes.items():
        added = body.definition.node_def.add()
        added.CopyFrom(inner)
        added.name = prefix + name
        added.input[:] = [
            renamed(reference) for reference in inner.input if reference[0] != "^" or reference[1:] not in given
        ]
        if waits and (not inner.input or not given.keys().isdisjoint(inner.input)):
            added.input.extend(waits if inner.op != "Const" or not inputs else ())
        if node.device and not inner.device and name in template.on_gpu:
            added.device = node.device
        added.attr.pop("_class", None)
        body.adopt(added, source, functools.partial(shapes, name))
    outputs = [renamed(definition.ret[output.name]) for output in definition.signature.output_arg]
    effects = [prefix + name for name in definition.control_ret.values()]
    body.called_libraries += template.libraries
    return Spliced(outputs, [*effects, *(output.partition(":")[0] for output in outputs)])

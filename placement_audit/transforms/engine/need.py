"""What each device makes of a node. One needs replacing if the GPU cannot run it, or runs it wrongly."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from placement_audit.compat import devices
from placement_audit.compat.graphs import argument_dtypes, attrs_of, op_def
from placement_audit.compat.types import Proto
from placement_audit.graph.node import Node, shape_of
from placement_audit.graph.op_facts import SHAPE_QUERIES, needs_xla
from placement_audit.graph.sizes import is_real_or_complex
from placement_audit.graph.trace import OpSpec
from placement_audit.targets import Kernel, Target
from placement_audit.targets.defects import Defect, OpCall, defects_of
from placement_audit.targets.kernels import to_kernel
from placement_audit.transforms.engine.body import Body
from placement_audit.transforms.engine.constants import MAX_ELEMENTS
from placement_audit.transforms.op import Operand
from placement_audit.transforms.registry import OpRewrite


class Needs:
    """Answers for one target."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.defects: Mapping[str, Defect] = {defect.name: defect for defect in defects_of(target)}
        self._constrained = functools.cache(self._constrained_attrs)
        self._kernels: dict[tuple[Any, ...], Kernel | None] = {}

    def _constrained_attrs(self, op_type: str) -> tuple[str, ...]:
        return tuple({name for kernel in self.target.kernels.kernels_for(op_type) for name in kernel.constraints})

    def on_gpu(self, node: Proto) -> bool:
        """Whether the GPU has a kernel for the node that does not leave all its results in host memory."""
        kernel = self.kernel(node)
        return kernel is not None and (node.op in SHAPE_QUERIES or not _stays_on_host(node.op, kernel.host_memory))

    def kernel(self, node: Proto) -> Kernel | None:
        attrs = node.attr
        key = (node.op, *[name in attrs and attrs[name].SerializeToString() for name in self._constrained(node.op)])
        if key not in self._kernels:
            can_run = self.target.has_xla or not needs_xla(node.op)
            self._kernels[key] = self.target.kernels.find(node.op, "GPU", attrs_of(node)) if can_run else None
        return self._kernels[key]

    def __call__(self, record: OpRewrite, body: Body, node: Proto) -> bool:
        if not self.on_gpu(node):
            if not record.replaces_missing_kernel or body.is_pinned(node):
                return False
            return record.fixes != "slow" or handles_data(body, node)
        defects = [self.defects[name] for name in record.defects if name in self.defects]
        if not (defects or record.needed) or body.is_pinned(node):
            return False
        if record.needed:
            return record.needed(body.op(node))
        operands = [body.operand(reference) for reference in body.inputs(node)]
        call = OpCall(
            node.op,
            attrs_of(node),
            tuple(operand.shape for operand in operands),
            tuple(operand.producer for operand in operands),
            tuple(_sole_number(operand.value) for operand in operands),
            tuple(map(body.shape, body.outputs(node))),
        )
        return any(defect.applies(call) is not False for defect in defects)


@functools.cache
def _stays_on_host(op_type: str, host_memory: tuple[str, ...]) -> bool:
    outputs = {output.name for output in getattr(op_def(op_type), "output_arg", ())}
    return bool(outputs) and outputs.issubset(host_memory)


def handles_data(body: Body, node: Proto) -> bool:
    """Whether the node is more than bookkeeping: shapes, indices, counters, scalar schedules and constants."""
    inputs = [Operand(body.dtype(reference), body.shape(reference)) for reference in body.inputs(node)]
    outputs = [Operand(body.dtype(reference), body.shape(reference)) for reference in body.outputs(node)]

    def is_data(operand: Operand) -> bool:
        return operand.shape != () and is_real_or_complex(operand.dtype)

    # A stack of scalars has one for each weight, as in a global norm, and grows with nothing else.
    few = 0 if "Random" in node.op else MAX_ELEMENTS  # a dropout mask grows with the model, however small
    makes_data = node.op != "Pack" and any(is_data(output) and _size(output) > few for output in outputs)
    return (makes_data or any(map(is_data, inputs))) and node.name not in body.folded


def _size(operand: Operand) -> float:
    shape = operand.shape
    return math.inf if shape is None else math.prod(math.inf if size is None else size for size in shape)


def _sole_number(value: object) -> Any:
    if not isinstance(value, tuple):
        return value
    numbers = set(map(_sole_number, value))
    return numbers.pop() if len(numbers) == 1 else None


def can_run_on_cpu(body: Body, node: Proto) -> bool:
    return "resource" not in map(body.dtype, body.inputs(node)) and has_cpu_kernel(node.op, attrs_of(node))


@functools.lru_cache(maxsize=4096)
def host_ports(kind: OpSpec, kernel: Kernel) -> tuple[Sequence[bool], Sequence[bool]]:
    """For each input, and then each output, whether the GPU's kernel keeps it in host memory."""

    def ports(arguments: Sequence[object]) -> list[bool]:
        return [
            name in kernel.host_memory for name, group in argument_dtypes(arguments, kind.attrs).items() for _ in group
        ]

    signature = op_def(kind.op)
    return ports(signature.input_arg), ports(signature.output_arg)


def has_cpu_kernel(op_type: str, attrs: Mapping[str, object]) -> bool:
    kernels = (each for each in devices.kernels_for_op(op_type) if each.device_type in ("CPU", "DEFAULT"))
    return "_kernel" not in attrs and any(not kernel.label and to_kernel(kernel).matches(attrs) for kernel in kernels)


def cpu_refuses(node: Node) -> bool:
    """Whether it has what only a GPU's kernel takes: channels first, dilations, groups or explicit padding."""
    attrs = node.kind.attrs
    if attrs.get("data_format", "").startswith("NC") or set(attrs.get("dilations", ())) - {1}:
        return True
    if node.op == "MaxPoolGrad":
        return bool(attrs["padding"] == "EXPLICIT")
    if not node.op.startswith(("Conv2D", "Conv3D")):
        return False
    images = shape_of((node, 0) if "BackpropInput" in node.op else node.inputs[0])
    weights = shape_of((node, 0) if "BackpropFilter" in node.op else node.inputs[1])
    return not (images and weights and images[-1] and images[-1] == weights[-2])

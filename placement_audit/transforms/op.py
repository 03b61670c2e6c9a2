"""What a rewrite knows about the node that it is asked to replace."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from placement_audit.graph.trace import Shape
from placement_audit.targets import Target


class Refusal(Exception):
    """Leaves the original op in place. The message is the reason, such as "the axis is not a constant"."""


class Operand(NamedTuple):
    """What is known of a tensor before the function runs."""

    dtype: str
    shape: Shape = None
    # Of a small integer or boolean tensor: a number, or nested tuples with None for each unknown element.
    # Of a floating-point constant scalar: the number.
    value: Any = None
    producer: str | None = None  # the op type that gives it, past Identity. Only a record's `check` is told
    distinct: bool = False  # no two of its elements are equal


@dataclass(frozen=True)
class Op:
    """One node. Inputs and outputs go by their names in `tf.raw_ops`; one that is a list has several operands."""

    type: str
    attrs: Mapping[str, Any]  # defaults included; dtypes by name, strings as str, lists as tuples
    inputs: Mapping[str, tuple[Operand, ...]]
    outputs: tuple[Operand, ...]
    target: Target

    def __hash__(self) -> int:
        return hash((self.type, *self.attrs.values(), *self.inputs.values(), self.outputs))

    @property
    def dtype(self) -> str:
        """The attr `T`, or else the dtype of the first output."""
        return self.attrs.get("T") or self.outputs[0].dtype

    def shape(self, name: str) -> Shape:
        return self.inputs[name][0].shape

    def dims(self, name: str) -> tuple[int | None, ...]:
        """The shape of an input. Refuses if its rank is unknown."""
        shape = self.shape(name)
        if shape is None:
            raise Refusal(f"the rank of its {name} is unknown")
        return shape

    def size(self, name: str, axis: int) -> int:
        """One dimension of an input. Refuses if it is unknown."""
        size = self.dims(name)[axis]
        if size is None:
            raise Refusal(f"the size of its {name} along axis {axis} is unknown")
        return size

    def value(self, name: str) -> Any:
        """As much as is known of an integer input: see `Operand.value`."""
        return self.inputs[name][0].value

    def constant(self, name: str) -> Any:
        """The value of an integer input. Refuses unless all of it is known."""
        value = self.value(name)
        if not is_known(value):
            raise Refusal(f"its {name} is not a constant")
        return value

    def has_kernel(self, op_type: str, **attrs: Any) -> bool:
        """Whether the target's GPU has a kernel for another op, as in `op.has_kernel("Log1p", T=op.dtype)`."""
        return self.target.kernels.find(op_type, "GPU", attrs) is not None


def is_known(value: object) -> bool:
    return all(map(is_known, value)) if isinstance(value, tuple) else value is not None

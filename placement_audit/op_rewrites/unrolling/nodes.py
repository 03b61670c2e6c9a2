"""The nodes of an unrolled loop, collected apart from the function until all of it is known to unroll."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from placement_audit.compat.op_defs import NodeDef, op_def
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Proto
from placement_audit.ir.trace import Shape
from placement_audit.op_rewrites.body import Body
from placement_audit.op_rewrites.op import Operand, Refusal


class Value(NamedTuple):
    """A tensor of the unrolled function."""

    reference: str
    known: Operand

    def number(self, what: str) -> int:
        if not isinstance(self.known.value, int):
            raise Refusal(f"{what} is not known before the function runs")
        return self.known.value


class Site(NamedTuple):
    """The traced node that new nodes stand for, which gives them a layer and a source line."""

    function: str
    node: str
    device: str


class _Added(NamedTuple):
    node: Any
    site: Site
    shapes: Sequence[Shape]


class NewNodes:
    """Makes each distinct stateless node once, so that what is the same on every turn is computed once."""

    def __init__(self, prefix: str, limit: int) -> None:
        self._prefix = prefix
        self._limit = limit
        self._added: dict[str, _Added] = {}
        self._names: dict[Hashable, str] = {}

    def copy(
        self, node: Proto, site: Site, inputs: Sequence[str], shapes: Sequence[Shape], key: Hashable | None
    ) -> str:
        """Add a node with other inputs, and return its name. Nodes with equal inputs and an equal `key` are one."""
        identity = key, site.device, *inputs
        if key is not None and identity in self._names:
            return self._names[identity]
        if len(self._added) >= self._limit:
            raise Refusal("unrolling it would make too many nodes")
        name = self._names[identity] = f"{self._prefix}{len(self._added)}/{node.op}"
        added = NodeDef(name=name, op=node.op, input=inputs, device=site.device, attr=node.attr)
        added.attr.pop("_class", None)
        self._added[name] = _Added(added, site, shapes)
        return name

    def make(
        self, op_type: str, site: Site, inputs: Sequence[Value], results: Sequence[Operand], **attrs: str | int
    ) -> list[Value]:
        """Add a stateless op with one named output. An attr is a dtype's name or a number."""
        node = NodeDef(op=op_type)
        for attr, value in attrs.items():
            if isinstance(value, str):
                node.attr[attr].type = tf.as_dtype(value).as_datatype_enum
            else:
                node.attr[attr].i = value
        references, shapes = [value.reference for value in inputs], [result.shape for result in results]
        name = self.copy(node, site, references, shapes, (op_type, *attrs.items()))
        output = op_def(op_type).output_arg[0].name
        return [Value(f"{name}:{output}:{port}", result) for port, result in enumerate(results)]

    def like(self, op_type: str, site: Site, *inputs: Value) -> Value:
        """Add an op whose result has the dtype and the shape of its first input."""
        dtype, shape = inputs[0].known[:2]
        return self.make(op_type, site, inputs, [Operand(dtype, shape)], T=dtype)[0]

    def cast(self, site: Site, x: Value, dtype: str) -> Value:
        return self.make("Cast", site, [x], [Operand(dtype, x.known.shape)], SrcT=x.known.dtype, DstT=dtype)[0]

    def constant(self, site: Site, value: object, dtype: str = "int32") -> Value:
        tensor = tf.make_tensor_proto(value, tf.as_dtype(dtype))
        node, shape = NodeDef(op="Const"), tuple(dim.size for dim in tensor.tensor_shape.dim)
        node.attr["dtype"].type = tensor.dtype
        node.attr["value"].tensor.CopyFrom(tensor)
        name = self.copy(node, site._replace(device=""), (), [shape], (dtype, value))
        return Value(f"{name}:output:0", Operand(dtype, shape, value))

    def join(self, site: Site, names: Iterable[str]) -> str:
        """The name of a node that is done when all of these are."""
        return self.copy(
            NodeDef(op="NoOp"), site._replace(device=""), [f"^{name}" for name in sorted(set(names))], (), "NoOp"
        )

    def add_to(self, body: Body, needed: Iterable[str]) -> int:
        """Add the nodes that these tensors or nodes depend on, and return how many they are."""
        live, pending = set(), list(needed)
        while pending:
            name = pending.pop().lstrip("^").partition(":")[0]
            if name in self._added and name not in live:
                live.add(name)
                pending.extend(self._added[name].node.input)
        for name, added in self._added.items():
            if name in live:
                body.add(added.node, (added.site.function, added.site.node), added.shapes)
        return len(live)

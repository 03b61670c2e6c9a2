"""The nodes of an unrolled loop, collected apart from the function until all of it is known to unroll."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from placement_audit.compat.graphs import NodeDef, attrs_of, is_stateful, op_def
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Proto
from placement_audit.graph.trace import Shape
from placement_audit.transforms.engine.body import Body, node_name
from placement_audit.transforms.op import Operand, Refusal


class Value(NamedTuple):
    """A tensor of the unrolled function."""

    reference: str
    known: Operand

    def number(self, what: str) -> int:
        if not isinstance(self.known.value, int):
            raise Refusal(f"{what} is not known before the function runs")
        return self.known.value


class TurnSite(NamedTuple):
    """The traced node that new nodes stand for, which gives them a layer and a source line."""

    function: str
    node: str
    device: str


class _Added(NamedTuple):
    node: Any
    site: TurnSite
    shapes: Sequence[Shape]


class NewNodes:
    """Makes each distinct stateless node once, so that what is the same on every turn is computed once."""

    def __init__(self, prefix: str, limit: int) -> None:
        self._prefix = prefix
        self._limit = limit
        self._added: dict[str, _Added] = {}
        self._names: dict[Hashable, str] = {}

    def copy(
        self, node: Proto, site: TurnSite, inputs: Sequence[str], shapes: Sequence[Shape], key: Hashable | None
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
        self, op_type: str, site: TurnSite, inputs: Sequence[Value], results: Sequence[Operand], **attrs: str | int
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

    def like(self, op_type: str, site: TurnSite, *inputs: Value) -> Value:
        """Add an op whose result has the dtype and the shape of its first input."""
        dtype, shape = inputs[0].known[:2]
        return self.make(op_type, site, inputs, [Operand(dtype, shape)], T=dtype)[0]

    def cast(self, site: TurnSite, x: Value, dtype: str) -> Value:
        return self.make("Cast", site, [x], [Operand(dtype, x.known.shape)], SrcT=x.known.dtype, DstT=dtype)[0]

    def constant(self, site: TurnSite, value: object, dtype: str = "int32") -> Value:
        tensor = tf.make_tensor_proto(value, tf.as_dtype(dtype))
        node, shape = NodeDef(op="Const"), tuple(dim.size for dim in tensor.tensor_shape.dim)
        node.attr["dtype"].type = tensor.dtype
        node.attr["value"].tensor.CopyFrom(tensor)
        name = self.copy(node, site._replace(device=""), (), [shape], (dtype, value))
        return Value(f"{name}:output:0", Operand(dtype, shape, value))

    def join(self, site: TurnSite, names: Iterable[str]) -> str:
        """The name of a node that is done when all of these are."""
        return self.copy(
            NodeDef(op="NoOp"), site._replace(device=""), [f"^{name}" for name in sorted(set(names))], (), "NoOp"
        )

    def add_to(self, body: Body, needed: Iterable[str]) -> int:
        """Add the nodes that these tensors or nodes depend on, and return how many they are."""
        live, pending = set(), list(needed)
        while pending:
            name = node_name(pending.pop())
            if name in self._added and name not in live:
                live.add(name)
                pending.extend(self._added[name].node.input)
        for name, added in self._added.items():
            if name in live:
                body.add(added.node, (added.site.function, added.site.node), added.shapes)
        return len(live)


class Step(NamedTuple):
    node: Any
    function: str
    attrs: Mapping[str, Any]
    inputs: list[str]
    controls: list[str]  # names of nodes
    outputs: Mapping[str, Operand]  # by reference
    key: Hashable | None  # equal for nodes that compute the same from the same inputs; None for a stateful one


def step_of(body: Body, node: Proto) -> Step:
    outputs = {
        output: body.operand(output) if node.op == "Const" else Operand(body.dtype(output), body.shape(output))
        for output in body.outputs(node)
    }
    controls = [reference[1:] for reference in node.input if reference[0] == "^"]
    key = node.op, *((name, node.attr[name].SerializeToString(deterministic=True)) for name in sorted(node.attr))
    return Step(
        node,
        body.call.function,
        attrs_of(node),
        body.inputs(node),
        controls,
        outputs,
        None if is_stateful(node) else key,
    )


@dataclass(frozen=True)
class TensorList:
    items: Mapping[int, Any]  # by index: a Value, or a list where a gradient keeps one for each turn. A gap is zeros
    length: int
    element_shape: Value
    dtype: str


class ListOps:
    """Carries out the ops that make or take a list."""

    def __init__(self, nodes: NewNodes, max_length: int) -> None:
        self._nodes = nodes
        self._max_length = max_length

    def run(
        self, op_type: str, attrs: Mapping[str, Any], site: TurnSite, inputs: Sequence[Any], shape: Shape
    ) -> list[Any]:
        """The op's outputs. `shape` is that of its last one."""
        first, *rest = inputs
        dtype = attrs.get("element_dtype", "")
        match op_type:
            case "EmptyTensorList":
                return [TensorList({}, 0, first, dtype)]
            case "TensorListReserve":
                return [TensorList({}, self._length(rest[0].known.value), first, dtype)]
            case "TensorListFromTensor":
                rows = self._unstack(site, first)
                return [TensorList(dict(enumerate(rows)), len(rows), rest[0], dtype)]
        if not isinstance(first, TensorList):
            raise Refusal("a list comes from outside the function")
        if op_type in ("Identity", "ZerosLike", "AddN", "TensorListResize", "TensorListSetItem", "TensorListPushBack"):
            return [self._changed(op_type, attrs, site, first, rest)]
        return self._read(op_type, attrs, site, first, rest, shape)

    def _changed(
        self, op_type: str, attrs: Mapping[str, Any], site: TurnSite, first: TensorList, rest: Sequence[Any]
    ) -> TensorList:
        match op_type:
            case "ZerosLike":
                return replace(first, items={})
            case "AddN":
                return self._sum(site, [first, *rest])
            case "TensorListResize":
                length = self._length(rest[0].known.value)
                return replace(first, items={i: x for i, x in first.items.items() if i < length}, length=length)
            case "TensorListSetItem":
                limit = self._max_length if attrs.get("resize_if_index_out_of_bounds") else first.length
                index = _index(rest[0], limit)
                return replace(first, items={**first.items, index: rest[1]}, length=max(first.length, index + 1))
            case "TensorListPushBack":
                return replace(first, items={**first.items, first.length: rest[0]}, length=first.length + 1)
        return first

    def _read(
        self,
        op_type: str,
        attrs: Mapping[str, Any],
        site: TurnSite,
        first: TensorList,
        rest: Sequence[Any],
        shape: Shape,
    ) -> list[Any]:
        match op_type:
            case "TensorListLength":
                return [self._nodes.constant(site, first.length)]
            case "TensorListElementShape" if attrs["shape_type"] == first.element_shape.known.dtype:
                return [first.element_shape]
            case "TensorListGetItem":
                return [self._item(site, first, _index(rest[0], first.length), rest[1], shape)]
            case "TensorListPopBack" if first.length:
                last = first.length - 1
                shorter = replace(first, items={i: x for i, x in first.items.items() if i < last}, length=last)
                return [shorter, self._item(site, first, last, rest[0], shape)]
            case "TensorListStack" if first.length and attrs["num_elements"] in (-1, first.length):
                rows = [self._item(site, first, index, rest[0], shape and shape[1:]) for index in range(first.length)]
                dtype = attrs["element_dtype"]
                return self._nodes.make("Pack", site, rows, [Operand(dtype, shape)], T=dtype, N=len(rows), axis=0)
        raise Refusal(f"its list reaches {op_type}")

    def _length(self, length: int | None) -> int:
        if length is None:
            raise Refusal("the number of steps is not known before the function runs")
        if length > self._max_length:
            raise Refusal(f"it has {length:,} steps, and the limit is {self._max_length:,}")
        return length

    def _unstack(self, site: TurnSite, x: Value) -> list[Value]:
        length, *shape = x.known.shape or (None,)
        count = self._length(length)
        if x.known.dtype == "bool":  # a mask: the GPU splits floats alone
            rows = self._unstack(site, self._nodes.cast(site, x, "float32"))
            return [self._nodes.cast(site, row, "bool") for row in rows]
        results = [Operand(x.known.dtype, tuple(shape))] * count
        return self._nodes.make("Unpack", site, [x], results, T=x.known.dtype, num=count, axis=0)

    def _item(self, site: TurnSite, source: TensorList, index: int, element_shape: Value, shape: Shape) -> Any:
        if index in source.items:
            return source.items[index]
        for candidate in (element_shape, source.element_shape):
            # An unknown size is read from a tensor when the function runs; -1 stands for any size.
            if isinstance(candidate.known.value, tuple) and -1 not in candidate.known.value:
                inputs, zeros = [candidate, self._nodes.constant(site, 0, source.dtype)], Operand(source.dtype, shape)
                return self._nodes.make(
                    "Fill", site, inputs, [zeros], T=source.dtype, index_type=candidate.known.dtype
                )[0]
        sibling = next(iter(source.items.values()), None)
        if not isinstance(sibling, Value):
            raise Refusal("it reads an element that was never written, and whose shape is unknown")
        return self._nodes.like("ZerosLike", site, sibling)

    def _sum(self, site: TurnSite, terms: Sequence[Any]) -> TensorList:
        if not all(isinstance(term, TensorList) and term.length == terms[0].length for term in terms):
            raise Refusal("it adds lists of different lengths")
        total = dict(terms[0].items)
        for index, item in (pair for term in terms[1:] for pair in term.items.items()):
            if index not in total:
                total[index] = item
            elif isinstance(item, TensorList):
                total[index] = self._sum(site, [total[index], item])
            else:
                total[index] = self._nodes.like("AddV2", site, total[index], item)
        result: TensorList = replace(terms[0], items=total)
        return result


def _index(value: Value, length: int) -> int:
    index = value.number("an index into a list")
    if not 0 <= index < length:
        raise Refusal("an index into a list is out of range")
    return index

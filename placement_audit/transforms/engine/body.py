"""A function's nodes, with what is known of their tensors, and the edits that a rewrite can make to them.

A tensor goes by its reference in the FunctionDef: "x" for an argument, "node:output_name:0" for a node's output.
"""

from __future__ import annotations

import functools
import graphlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from placement_audit.compat.graphs import (
    FunctionDef,
    NodeDef,
    argument_dtypes,
    attrs_of,
    callees,
    dtype_name,
    function_attrs,
    is_stateful,
    op_def,
)
from placement_audit.compat.runtime_functions import Library
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Proto
from placement_audit.graph.devices import parse_device
from placement_audit.graph.op_facts import CALLS, SHAPE_READERS
from placement_audit.graph.sizes import byte_size, is_static
from placement_audit.graph.trace import Shape, TensorType
from placement_audit.support.iterables import reachable
from placement_audit.targets import Target
from placement_audit.transforms.engine import constants
from placement_audit.transforms.op import Op, Operand

_MAX_DEPTH = 100  # of the search for a constant, which is recursive
_MAX_FOLDED_BYTES = 100 * 1024  # Grappler's limit

Shapes = Sequence[Shape] | None  # of a node's outputs
Build = Callable[..., Any]  # a formula in TensorFlow's ops: `build(*tensors, *parameters)`


def node_name(reference: str) -> str:
    """The node or argument behind a tensor or a control edge."""
    return reference.lstrip("^").partition(":")[0]


def check_dtypes(node: Proto, new: Iterable[str], old: Iterable[str]) -> None:
    if (dtypes := list(new)) != list(old):
        raise ValueError(f"the replacement of {node.op} returns {dtypes}")


def _prune(definition: Proto, nodes: Mapping[str, Any], removed: set[str], candidates: list[str]) -> None:
    """Delete `removed`; then, of `candidates` and of the nodes that fed a deleted one, those that nothing needs."""
    kept = (reference for name, node in nodes.items() if name not in removed for reference in node.input)
    uses = Counter(map(node_name, [*kept, *definition.ret.values(), *definition.control_ret.values()]))
    pending = [*candidates, *(node_name(reference) for name in removed for reference in nodes[name].input)]
    while pending:
        name = pending.pop()
        if name in nodes and name not in removed and not uses[name] and not is_stateful(nodes[name]):
            removed.add(name)
            for source in map(node_name, nodes[name].input):
                uses[source] -= 1
                pending.append(source)
    for position in reversed([i for i, node in enumerate(definition.node_def) if node.name in removed]):
        del definition.node_def[position]


class Call(NamedTuple):
    """What the caller knows about one call of a function."""

    function: str
    on_cpu: bool = False  # under `tf.device("CPU")`
    cpu_resources: frozenset[int] = frozenset()  # the positions of the variables that live there
    values: tuple[Any, ...] = ()  # of the arguments, as in `Operand.value`
    cpu_tensors: frozenset[int] = frozenset()  # the positions of the other arguments that arrive there
    on_gpu: bool = False  # under `tf.device("GPU")` in the calling function
    moved: bool = False  # by a loop that the plan has put on the CPU


class VariableUse(NamedTuple):
    dtype: str
    shape: Shape
    size: int  # in bytes
    is_written: bool


class Moves(NamedTuple):
    """What a function's plan puts on the CPU, by the names of nodes."""

    nodes: tuple[str, ...] = ()
    constants: tuple[str, ...] = ()  # that those read
    variables: Mapping[str, Mapping[int, VariableUse]] = {}  # for each moved loop, by input: those that it needs copied
    all_on_cpu: frozenset[str] = frozenset()  # with the ops that were there anyway
    same_reads: Mapping[str, str] = {}  # for a read of a variable, another that gives its value and is copied anyway


class Note(NamedTuple):
    op: str
    node: str
    reason: str | None = None  # of a refusal


class Spliced(NamedTuple):
    outputs: list[str]
    effects: list[str]  # the nodes that must have run when the replaced one would have


class NodeReplacer(Protocol):
    target: Target

    def has_kernel(self, node: Proto) -> bool: ...

    def insert(
        self, body: Body, beside: Proto, build: Build, inputs: Sequence[str], *parameters: Hashable
    ) -> Spliced: ...


class CallTree:
    """A function and all that it calls, as they were traced."""

    def __init__(self, entry: str, library: Library, replacer: NodeReplacer) -> None:
        self.entry = entry
        self.library = library
        self.replacer = replacer
        self.traced = functools.cache(lambda function: Body(Call(function), self))

    def reachable(self, functions: Iterable[str]) -> list[Body]:
        return list(map(self.traced, reachable(functions, lambda name: self.traced(name).called)))

    @functools.cached_property
    def bodies(self) -> list[Body]:
        return self.reachable([self.entry])


class Body:
    """One function. `definition` is a copy, which a rewrite may also edit directly if it then calls `refresh`."""

    def __init__(self, call: Call, tree: CallTree) -> None:
        self.call = call
        self.tree = tree
        self.library = tree.library
        self.target = tree.replacer.target
        self.definition = FunctionDef()
        self.definition.CopyFrom(self.library[call.function].definition)
        self.arguments = {argument.name: i for i, argument in enumerate(self.definition.signature.input_arg)}
        self.notes: list[Note] = []
        self.selected = True  # False while a rewrite that the user left out runs, to guard what others have added
        self.moves = Moves()
        self.dataflow: Any = None  # the fusions' view of it, which they share
        self.is_worth_unrolling: Callable[[Iterable[str]], bool] = lambda names: True
        # For each added node: the function and the node that it stands for, which give it a layer and a source line.
        self.sources: dict[str, tuple[str, str]] = {}
        self._shapes: dict[str, Callable[[], Shapes]] = {}
        self._values: dict[str, Any] = {}
        self._redirected: dict[str, str] = {}
        self._removed: set[str] = set()
        self.refresh()

    def refresh(self) -> None:
        """Index the nodes again."""
        self.nodes: dict[str, Any] = {node.name: node for node in self.definition.node_def}
        self.by_op: dict[str, list[Any]] = {}
        for node in self.nodes.values():
            self.by_op.setdefault(node.op, []).append(node)
        self._outputs: dict[str, dict[str, tuple[int, str]]] = {}
        for cached in ("_readers", "called", "folded"):
            vars(self).pop(cached, None)

    def of_type(self, *op_types: str) -> list[Any]:
        return [node for op_type in op_types for node in self.by_op.get(op_type, ())]

    def producer(self, reference: str) -> Any:
        """The NodeDef, or None for an argument."""
        return self.nodes.get(node_name(reference))

    def in_order(self) -> list[Any]:
        """The nodes, each after those that it reads or waits for."""
        sources = {name: map(node_name, node.input) for name, node in self.nodes.items()}
        return [self.nodes[name] for name in graphlib.TopologicalSorter(sources).static_order() if name in self.nodes]

    @functools.cached_property
    def called(self) -> list[str]:
        """The functions that its own nodes run."""
        callers = self.of_type(*(op for op in self.by_op if function_attrs(op) or self.is_function(op)))
        return [name for name in dict.fromkeys(x for node in callers for x in callees(node)) if name in self.library]

    @functools.cached_property
    def folded(self) -> set[str]:
        """The nodes that Grappler computes once, before the first step."""
        readers = self.of_type(*SHAPE_READERS)
        pending = [
            *self.of_type("Const"),
            *(x for x in readers if all(map(is_static, map(self.shape, self.inputs(x))))),
        ]
        found = {node.name for node in pending}
        while pending:
            for node in self.readers(pending.pop()):
                if node.name not in found and found.issuperset(map(node_name, self.inputs(node))) and self._folds(node):
                    found.add(node.name)
                    pending.append(node)
        return found

    def _folds(self, node: Proto) -> bool:
        """Whether it would be folded, given constant inputs."""
        if is_stateful(node) or function_attrs(node.op):
            return False
        outputs = [TensorType(self.dtype(output), self.shape(output)) for output in self.outputs(node)]
        return all(each.dtype != "variant" and byte_size(each, None) <= _MAX_FOLDED_BYTES for each in outputs)

    def readers(self, node: Proto) -> list[Any]:
        """The nodes that take one of this node's outputs, once for each edge, as of the last `refresh`."""
        return self._readers.get(node.name, [])

    @functools.cached_property
    def _readers(self) -> Mapping[str, list[Any]]:
        readers = defaultdict(list)
        for node in self.nodes.values():
            for reference in node.input:
                readers[reference.partition(":")[0]].append(node)
        return readers

    def results(self) -> list[str]:
        return [self.definition.ret[output.name] for output in self.definition.signature.output_arg]

    def is_returned(self, node: Proto) -> bool:
        return any(reference.partition(":")[0] == node.name for reference in self.definition.ret.values())

    @staticmethod
    def inputs(node: Proto) -> list[str]:
        """Without the control inputs."""
        return [reference for reference in node.input if reference[0] != "^"]

    def outputs(self, node: Proto) -> list[str]:
        return list(self._described_outputs(node))

    def _described_outputs(self, node: Proto) -> dict[str, tuple[int, str]]:
        if node.name not in self._outputs:
            signature = op_def(node.op) or self.library[node.op].definition.signature
            groups = argument_dtypes(signature.output_arg, attrs_of(node)).items()
            flat = [(f"{node.name}:{name}:{i}", dtype) for name, dtypes in groups for i, dtype in enumerate(dtypes)]
            self._outputs[node.name] = {reference: (port, dtype) for port, (reference, dtype) in enumerate(flat)}
        return self._outputs[node.name]

    def _port(self, reference: str) -> tuple[int, str]:
        if reference in self.arguments:
            return 0, dtype_name(self.definition.signature.input_arg[self.arguments[reference]].type)
        return self._described_outputs(self.producer(reference))[reference]

    def dtype(self, reference: str) -> str:
        return self._port(reference)[1]

    def shapes(self, name: str) -> Shapes:
        """Of all the outputs of the node or argument with this name."""
        return self._shapes[name]() if name in self._shapes else self.library[self.call.function].shapes(name)

    def shape(self, reference: str) -> Shape:
        shapes, port = self.shapes(reference.partition(":")[0]), self._port(reference)[0]
        return shapes[port] if shapes and port < len(shapes) else None

    def value(self, reference: str, depth: int = 0) -> Any:
        """As much as is known of a small integer or boolean tensor: see `Operand.value`."""
        if reference not in self._values:
            if self.dtype(reference) not in constants.DTYPES:
                self._values[reference] = self._float_scalar(reference)
            else:
                self._values[reference] = self._fold(reference, depth + 1) if depth < _MAX_DEPTH else None
        return self._values[reference]

    def _float_scalar(self, reference: str) -> float | None:
        node = self.producer(self.origin(reference))
        if node is None or node.op != "Const" or "float" not in self.dtype(reference):
            return None
        tensor = node.attr["value"].tensor
        return None if tensor.tensor_shape.dim else float(tf.make_ndarray(tensor))

    def _fold(self, reference: str, depth: int) -> Any:
        node, port = self.producer(reference), self._port(reference)[0]
        if node is None:
            return self.call.values[self.arguments[reference]] if self.call.values else None
        if node.op == "Const":
            tensor = node.attr["value"].tensor
            small = math.prod(dim.size for dim in tensor.tensor_shape.dim) <= constants.MAX_ELEMENTS
            return constants.as_value(tf.make_ndarray(tensor)) if small else None
        if node.op in CALLS:
            callee = self.callee(node.attr["f"].func.name)
            return callee.value(callee.results()[port], depth)
        shape = self.shape(reference) or ()
        if node.op not in constants.FOLDED or (len(shape) > 1 and None in shape):  # indices for a whole batch
            return None
        if node.op in SHAPE_READERS:
            return constants.of_shape(node.op, self.shape(node.input[port]))
        inputs = (self.operand(source, depth) for source in self.inputs(node))
        return constants.fold(node.op, attrs_of(node), inputs, port)

    def operand(self, reference: str, depth: int = 0) -> Operand:
        origin = self.origin(reference)
        producer = getattr(self.producer(origin), "op", None)
        distinct = producer == "Unique" and origin.endswith(":y:0")
        return Operand(self.dtype(reference), self.shape(reference), self.value(reference, depth), producer, distinct)

    def op(self, node: Proto) -> Op:
        attrs, operands = attrs_of(node), map(self.operand, self.inputs(node))
        groups = argument_dtypes(op_def(node.op).input_arg, attrs)
        inputs = {name: tuple(next(operands) for _ in dtypes) for name, dtypes in groups.items()}
        outputs = tuple(Operand(self.dtype(output), self.shape(output)) for output in self.outputs(node))
        return Op(node.op, attrs, inputs, outputs, self.target)

    def callee(self, function: str) -> Body:
        """Another function as it was traced, to read."""
        return self.tree.traced(function)

    def program(self) -> Sequence[Body]:
        """All that the outermost call can reach, as traced."""
        return self.tree.bodies

    def origin(self, reference: str, past: Iterable[str] = ("Identity",)) -> str:
        """The tensor that this one is a copy of."""
        while (node := self.producer(reference)) is not None and node.op in past:
            reference = node.input[0]
        return reference

    @staticmethod
    def is_function(op_type: str) -> bool:
        """An old `Defun` is called by its name, as if it were an op."""
        return op_def(op_type) is None

    def has_kernel(self, node: Proto) -> bool:
        """Whether the target's GPU has a kernel for the node."""
        return self.tree.replacer.has_kernel(node)

    def is_cpu_resource(self, reference: str) -> bool:
        return self.arguments.get(self.origin(reference)) in self.call.cpu_resources

    def is_pinned(self, node: Any) -> bool:
        """Whether the user has put the node on the CPU, or a variable that it uses."""
        if node.op.startswith("Resource") or "Variable" in node.op:  # it goes where its variable is, whatever it asks
            handle = self.origin(node.input[0]) if node.input else ""
            if handle in self.arguments and self.dtype(handle) == "resource":
                return self.is_cpu_resource(handle)
        device = parse_device(node.device).type if node.device else None
        return self.call.on_cpu if device is None else device == "CPU"

    def add(self, node: Proto, source: tuple[str, str], shapes: Shapes | Callable[[], Shapes] = None) -> Any:
        """Add a copy of a NodeDef, and return it. `source` is the function and the node that it stands for."""
        added = self.definition.node_def.add()
        added.CopyFrom(node)
        self.adopt(added, source, shapes)
        return added

    def adopt(self, node: Proto, source: tuple[str, str], shapes: Shapes | Callable[[], Shapes] = None) -> None:
        """Like `add`, for a node that is already in `definition`."""
        self.nodes[node.name] = node
        self.sources[node.name] = self.sources.get(source[1], source) if source[0] == self.call.function else source
        self._shapes[node.name] = shapes if callable(shapes) else lambda: shapes

    def new_node(self, op_type: str, beside: Any, inputs: Sequence[str], shapes: Shapes = None, **dtypes: str) -> Any:
        """Add a node with a name of its own, the device and source of `beside`, and these type attrs."""
        node = NodeDef(name=self.unused_name(f"{beside.name}/{op_type}"), op=op_type, input=inputs)
        node.device = beside.device
        for name, dtype in dtypes.items():
            node.attr[name].type = tf.as_dtype(dtype).as_datatype_enum
        return self.add(node, (self.call.function, beside.name), shapes)

    def unused_name(self, name: str) -> str:
        while name in self.nodes or name in self.arguments:
            name += "_"
        return name

    def replace(self, node: Proto, build: Build, inputs: Sequence[str], *parameters: Hashable) -> None:
        """Compute the node's outputs as `build(*tensors, *parameters)`, from any tensors of this function.

        `build` is treated as the replacement of a single op is, and may raise `Refusal`. It is traced once for each
        distinct set of shapes and parameters, so it should be a plain function, not a closure.
        """
        outputs, effects = self.tree.replacer.insert(self, node, build, inputs, *parameters)
        check_dtypes(node, map(self.dtype, outputs), map(self.dtype, self.outputs(node)))
        self.remove(node, outputs, effects)

    def compute(self, build: Build, beside: Proto, inputs: Sequence[str], *parameters: Hashable) -> list[str]:
        """Like `replace`, for new tensors. Their nodes get the device and source of `beside`, which stays."""
        return self.tree.replacer.insert(self, beside, build, inputs, *parameters).outputs

    def remove(self, node: Proto, outputs: Sequence[str] = (), effects: Sequence[str] = ()) -> None:
        """At the next `commit`, drop the node and whatever only it needed. Its readers get `outputs` instead.

        Whatever waited for it then waits for the nodes that `effects` names, or else for the outputs.
        """
        self._redirected.update(zip(self.outputs(node), outputs, strict=bool(outputs)))
        self._removed.add(node.name)
        waits = effects or [name for output in outputs if (name := output.partition(":")[0]) not in self.arguments]
        done = self.new_node("NoOp", node, [f"^{name}" for name in dict.fromkeys(waits)])
        done.ClearField("device")
        self._redirected[f"^{node.name}"] = f"^{done.name}"

    def redirect(self, references: Mapping[str, str], readers: Iterable[Proto]) -> None:
        """Replace references in these nodes and in the results. One that starts with "^" is a control edge."""

        def final(reference: str) -> str:
            while reference in references:
                reference = references[reference]
            return reference

        for node in readers:
            if not references.keys().isdisjoint(node.input):
                node.input[:] = list(map(final, node.input))
        for name, reference in list(self.definition.ret.items()):
            self.definition.ret[name] = final(reference)
        for name, effect in list(self.definition.control_ret.items()):
            self.definition.control_ret[name] = final(f"^{effect}")[1:]

    def commit(self) -> None:
        """Carry out `remove` and `replace`. It is called after each rewrite."""
        if self._removed:
            self.redirect(self._redirected, self.definition.node_def)
            markers = [new[1:] for old, new in self._redirected.items() if old[0] == "^"]
            _prune(self.definition, self.nodes, self._removed, markers)
            self._redirected, self._removed = {}, set()
        self.refresh()

    def roll_back(self, definition: Proto) -> None:
        self.definition, self._redirected, self._removed, self._values = definition, {}, set(), {}
        self.refresh()

    def applied(self, node: Proto) -> None:
        """Count the node among those that the running rewrite has changed."""
        self.notes.append(Note(node.op, node.name))

    def applied_to_function(self) -> None:
        """Like `applied`, for a change to the function's own attrs."""
        self.notes.append(Note("PartitionedCall", ""))

    def refused(self, node: Proto, reason: str) -> None:
        self.notes.append(Note(node.op, node.name, reason))

"""A function as linked terms, with the means to add terms and to put one in the place of another."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import math
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from placement_audit.compat.lazy import tf
from placement_audit.compat.types import Proto
from placement_audit.graph.op_facts import ANONYMOUS, NO_LAUNCH, RESHAPES, VARIABLE_READS
from placement_audit.graph.trace import Shape
from placement_audit.transforms.op import Refusal

if TYPE_CHECKING:
    from placement_audit.transforms.engine.body import Body


def op_types(names: str) -> frozenset[str]:
    return frozenset(names.split())


UNARY = op_types(
    "Abs Cast Ceil Cos Elu Erf Erfc Exp Floor Identity IsFinite LeakyRelu Log Log1p LogicalNot Neg OnesLike Reciprocal "
    "Relu Relu6 Round Rsqrt Selu Sigmoid Sign Sin Softplus Sqrt Square StopGradient Tanh ZerosLike"
)
BROADCASTING = op_types(
    "Add AddV2 Div DivNoNan Equal FloorDiv FloorMod Greater GreaterEqual Less LessEqual LogicalAnd LogicalOr Maximum "
    "Minimum Mul NotEqual Pow RealDiv SelectV2 SquaredDifference Sub"
)
REDUCTIONS = frozenset({"All", "Any", "Max", "Mean", "Min", "Prod", "Sum"})
_OTHERS = op_types(
    "AddN BatchMatMulV2 BiasAdd BiasAddGrad Bitcast BitwiseAnd BroadcastTo ConcatV2 Const DynamicStitch Fill GatherV2 "
    "L2Loss MatMul Pack Range Rank RsqrtGrad Select Shape SigmoidGrad Size StridedSlice Tile "
    "Transpose UnsortedSegmentSum"
)
# These have one output and no effect. Any other node is opaque, and its readers take an "Output" term.
PURE = UNARY | BROADCASTING | REDUCTIONS | RESHAPES | _OTHERS
_SINGLE = PURE | {"ReadVariableOp"}
_REMOVABLE = _SINGLE | {"Output", "BroadcastGradientArgs", "ShapeN", "Slice", "StatelessIf"}
_GRADIENT = re.compile(r".*(Grad(V3)?|Backprop(Input|Filter)(V2)?)")  # a tape traces these for frozen layers too
_OF_GRADIENTS = re.compile(r"\bgradient(s|_tape)")  # the scopes of the ops that TensorFlow differentiates with
_MAX_CONSTANT = 16  # elements that are read
LAUNCHES_SAVED = "_launches_saved"  # an attr of a function


class NotFusable(Exception):
    """Leaves one formula as it was traced."""


def require(condition: object) -> None:
    if not condition:
        raise NotFusable


def as_float32(number: float) -> float:
    return ctypes.c_float(number).value


class Term:
    """A node, an argument, or one output of an opaque node."""

    def __init__(self, flow: Dataflow, name: str, op: str, node: Proto = None) -> None:
        self.flow, self.name, self.op, self.node = flow, name, op, node
        self.reference = name  # what a reader has among its inputs
        self.device: str = "" if node is None else node.device
        self.inputs: list[Term] = []
        self.readers: list[Term] = []  # one for each edge
        self.controls: dict[Term, None] = {}
        self.waiters: dict[Term, None] = {}
        self.is_removed = False

    @property
    def producer(self) -> Term:
        return self.inputs[0] if self.op == "Output" else self

    @property
    def port(self) -> int:
        return self.flow.body.outputs(self.producer.node).index(self.name) if self.op == "Output" else 0

    @functools.cached_property
    def shape(self) -> Shape:
        body = self.flow.body
        return body.shape(self.name) if self.op == "Output" else (body.shapes(self.name) or [None])[0]

    @functools.cached_property
    def attrs(self) -> dict[str, Any]:
        from placement_audit.compat.graphs import attrs_of  # which imports TensorFlow

        return {} if self.node is None else attrs_of(self.node)

    @property
    def dtype(self) -> str:
        """What the op computes in; for a Cast, what it gives. Empty if it has no such attr."""
        return str(next(filter(None, map(self.attrs.get, ("T", "dtype", "DstT", "Tparams"))), ""))

    @functools.cached_property
    def numbers(self) -> tuple[Any, ...] | None:
        """The elements of a small constant."""
        if self.op == "Cast" and self.dtype == "float32" and (given := self.inputs[0].numbers) is not None:
            return tuple(map(as_float32, given))
        if self.op != "Const" or not self.dtype.startswith(("float", "bfloat", "int")):
            return None
        tensor = self.node.attr["value"].tensor
        is_small = math.prod(dim.size for dim in tensor.tensor_shape.dim) <= _MAX_CONSTANT
        return tuple(tf.make_ndarray(tensor).ravel().tolist()) if is_small else None

    @property
    def number(self) -> float | None:
        """The value of a constant scalar."""
        return self.numbers[0] if self.numbers and self.shape == () else None

    @property
    def is_pinned(self) -> bool:
        return self.flow.body.is_pinned(self.node)

    @property
    def is_held(self) -> bool:
        """Whether it, or a constant of its own, waits for something such as a check. Gradients wait to save memory."""
        waits = self.controls or any(each.controls for each in self.inputs if each.op == "Const")
        return bool(waits) and self.op in PURE and (self.op == "Identity" or not _OF_GRADIENTS.search(self.name))

    def past(self, *ops: str) -> Term:
        """What this is a copy of, also by way of these ops."""
        is_copy = self.op == "Identity" or self.op in ops or (self.op == "Cast" and self.attrs["SrcT"] == self.dtype)
        return self.inputs[0].past(*ops) if is_copy and not self.is_held else self

    def write_among(self, neighbours: Iterable[Term]) -> Term | None:
        """For a read: the write before it, among its `controls`, or the one after it, among its `waiters`."""
        writes = [each for each in neighbours if each.op not in VARIABLE_READS and self.inputs[0] in each.inputs]
        return writes[0] if len(writes) == 1 else None

    @property
    def launches(self) -> bool:
        """Whether it costs a launch on the GPU, as far as can be told before Grappler and the placer."""
        if self.op.startswith("Assign"):
            return True
        is_folded = self.op in PURE and all(each.op == "Const" for each in self.inputs)
        return self.op not in NO_LAUNCH and self.op != "VarHandleOp" and not is_folded and "float" in self.dtype


def postorder(roots: Iterable[Term], sources: Callable[[Term], Iterable[Term]]) -> Iterator[Term]:
    """Each term after its sources."""
    is_done: dict[Term, bool] = {}
    stack: list[tuple[Term | None, Iterator[Term]]] = [(None, iter(roots))]
    while stack:
        term, pending = stack[-1]
        for source in pending:
            if source not in is_done:
                is_done[source] = False
                stack.append((source, iter(sources(source))))
                break
            if not is_done[source]:
                raise Refusal("another op comes between the ops that would be fused")
        else:
            stack.pop()
            if term is not None:
                is_done[term] = True
                yield term


def _in_order(terms: Iterable[Term]) -> list[Term]:
    """Raises `Refusal` if an edit has made a cycle."""
    return list(postorder((term for term in terms if not term.is_removed), lambda term: (*term.inputs, *term.controls)))


class Dataflow:
    """One FunctionDef. Until `write`, edits change the terms alone. They drop whatever is no longer needed."""

    def __init__(self, body: Body) -> None:
        self.body, self.definition = body, body.definition
        self.faulty_kernels = {(each.op, each.dtype) for each in body.target.measurements.failed_kernels}
        self.added: list[Term] = []
        self.shared: dict[Hashable, Any] = {}  # what a `Maker` can use again
        self._edited: dict[Term, None] = {}  # whose edges have changed
        terms = [Term(self, node.name, node.op, node) for node in self.definition.node_def]
        self._named = {term.name: term for term in terms} | {name: Term(self, name, "_Arg") for name in body.arguments}
        for term in terms:
            self._link(term, term.node.input)
        returns = self.definition.ret.items()
        self._returns = [self._link(Term(self, name, "_Retval"), [reference]) for name, reference in returns]
        effects = sorted(self.definition.control_ret.values())
        self._effects = self._link(Term(self, "", "_Retval"), [f"^{name}" for name in effects])
        self._drop_unused(terms)
        self.terms = _in_order(terms)  # as of the last `write`

    def _link(self, term: Term, references: Iterable[str]) -> Term:
        for reference in references:
            if reference[0] == "^":
                source = self._named[reference[1:]]
                term.controls[source] = source.waiters[term] = None
            else:
                source = self._named.get(reference) or self._output(self._named[reference.partition(":")[0]], reference)
                term.inputs.append(source)
                source.readers.append(term)
        return term

    def _output(self, producer: Term, reference: str) -> Term:
        term = producer if producer.op in _SINGLE else self._link(Term(self, reference, "Output"), [producer.name])
        term.reference, self._named[reference] = reference, term
        return term

    def of_type(self, *ops: str) -> Iterator[Term]:
        """Those that are still there when their turn comes, but for those that the user put on the CPU."""
        return (term for term in self.terms if term.op in ops and not term.is_removed and not term.is_pinned)

    def add(self, node: Proto) -> list[Term]:
        """The terms for the outputs of a new node; if it has none, the node's own."""
        term = self._named[node.name] = self._link(Term(self, node.name, node.op, node), node.input)
        outputs = [self._output(term, reference) for reference in self.body.outputs(node)]
        self.added += dict.fromkeys([term, *outputs])
        return outputs or [term]

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """If `NotFusable` is raised, take back what was added. So nothing may be replaced before all is made."""
        start = len(self.added)
        try:
            yield
        except NotFusable:
            for term in reversed(self.added[start:]):
                self._remove(term)

    def wait(self, term: Term, controls: Iterable[Term]) -> Term:
        for control in controls:
            term.controls[control] = control.waiters[term] = self._edited[term] = None
        return term

    def applied(self, term: Term) -> None:
        self.body.applied(term.producer.node)

    def replace(self, old: Term, new: Term) -> None:
        """Whatever read `old`, or waited for it, has `new` instead."""
        for reader in old.readers:
            reader.inputs[reader.inputs.index(old)] = new
            new.readers.append(reader)
            self._edited[reader] = None
        old.readers = []
        self._hand_over_waiters(old, [new.producer])
        self._drop_unused([old])

    def replace_writes(self, writes: Sequence[Term], chain: Sequence[Term]) -> None:
        """Have the terms of `chain` run one after the other, in the place of these writes."""
        self.wait(chain[0], [control for write in writes for control in write.controls if control not in writes])
        for earlier, later in itertools.pairwise(chain):
            self.wait(later, [earlier])
        for write in writes:
            self._hand_over_waiters(write, chain[-1:])
        self._drop_unused([source for write in writes for source in self._remove(write)])

    def _hand_over_waiters(self, old: Term, heirs: Iterable[Term]) -> None:
        for waiter in old.waiters:
            del waiter.controls[old]
            self._edited[waiter] = None
            self.wait(waiter, heirs)
        old.waiters = {}

    def _remove(self, term: Term) -> list[Term]:
        term.is_removed = True
        for source in term.inputs:
            source.readers.remove(term)
        for control in term.controls:
            del control.waiters[term]
        return [*term.inputs, *term.controls]

    def _drop_unused(self, candidates: Iterable[Term]) -> None:
        pending = list(candidates)
        while pending:
            term = pending.pop()
            if term.readers or term.is_removed or not (term.op in _REMOVABLE or _GRADIENT.fullmatch(term.op)):
                continue
            if term.op == "ReadVariableOp":  # writes wait for it only so that it sees the right value
                self._hand_over_waiters(term, term.controls)
            if not term.waiters:
                pending += self._remove(term)

    def write(self) -> None:
        """Carry the edits over to the FunctionDef."""
        definition, before = self.definition, self.terms
        self._drop_unused(self.added)
        self.terms = _in_order([*before, *self.added])
        for term in self._edited:
            if term.node is not None and not term.is_removed:
                term.node.input[:] = [*(each.reference for each in term.inputs), *(f"^{x.name}" for x in term.controls)]
        definition.ret.update({term.name: term.inputs[0].reference for term in self._returns})
        effects = [term.name for term in self._effects.controls if term.node is not None]
        definition.signature.control_output[:] = effects
        definition.control_ret.clear()
        definition.control_ret.update({name: name for name in effects})
        absorbed = sum(term.launches for term in before if term.is_removed)
        definition.attr[LAUNCHES_SAVED].i += absorbed - sum(term.launches for term in self.added if not term.is_removed)
        self._delete(self.body.nodes.keys() - {term.name for term in self.terms})
        self.added, self.shared, self._edited = [], {}, {}
        self.body.refresh()

    def _delete(self, names: set[str]) -> None:
        places = {f"loc:@{name}".encode() for name in names}
        for position, node in reversed(list(enumerate(self.definition.node_def))):
            if node.name in names:
                del self.definition.node_def[position]
            elif "_class" in node.attr:
                node.attr["_class"].list.s[:] = [place for place in node.attr["_class"].list.s if place not in places]


Operand = Term | float | tuple[int, ...]
_ATTR_FIELDS = {bool: "b", int: "i", float: "f", bytes: "s"}


class Maker:
    """Adds terms beside a traced one, which gives them a device, a layer and a source line.

    A float stands for a float32 constant, an int or a tuple for an int32 one. An attr that is a str names a dtype, and
    those that the operands tell need not be given. A kernel that is missing or was found faulty raises `NotFusable`.
    """

    def __init__(self, beside: Term) -> None:
        self.beside, self.flow = beside, beside.flow

    def __call__(self, op: str, *operands: Operand, shape: Shape = None, **attrs: Any) -> Term:
        """The shape is by default that of the first operand of the highest rank. Equal pure terms are made once."""
        inputs = list(map(self.term, operands))
        if shape is None:
            shape = max((each.shape for each in inputs), key=lambda each: math.inf if each is None else len(each))
        key = op, self.beside.device, shape, *inputs, *attrs.items()
        term: Term | None = self.flow.shared.get(key)
        if op not in PURE or term is None or term.is_removed:
            term = self.flow.shared[key] = self.outputs(op, inputs, [shape], **attrs)[0]
        return term

    def outputs(self, op: str, inputs: Sequence[Term], shapes: Sequence[Shape], **attrs: Any) -> list[Term]:
        require(not any(each.is_removed for each in inputs))  # another fusion may have absorbed one
        body, beside = self.flow.body, self.beside.node
        attrs |= self._inferred_attrs(op, inputs)
        dtypes = {name: attrs.pop(name) for name, value in list(attrs.items()) if isinstance(value, str)}
        node = body.new_node(op, beside, [each.reference for each in inputs], **dtypes)
        if op == "Const":
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(attrs.pop("value"), dtypes["dtype"]))
        for name, value in attrs.items():
            setattr(node.attr[name], _ATTR_FIELDS[type(value)], value)
        body.adopt(node, (body.call.function, beside.name), shapes[: len(body.outputs(node))])
        made = self.flow.add(node)
        require(body.has_kernel(node) and (op, dtypes.get("T")) not in self.flow.faulty_kernels)
        return made

    def _inferred_attrs(self, op: str, inputs: Sequence[Term]) -> dict[str, Any]:
        from placement_audit.compat.graphs import op_def  # which imports TensorFlow

        arguments = op_def(op).input_arg
        surplus = len(inputs) - len(arguments)  # only the first can be a list
        pairs = zip(arguments, inputs[surplus:], strict=True)
        dtypes = {each.type_attr: self.flow.body.dtype(given.reference) for each, given in pairs if each.type_attr}
        return dtypes | {each.number_attr: surplus + 1 for each in arguments if each.number_attr}

    def term(self, operand: Operand) -> Term:
        if isinstance(operand, Term):
            return operand
        shape = (len(operand),) if isinstance(operand, tuple) else ()
        return self("Const", shape=shape, dtype="float32" if isinstance(operand, float) else "int32", value=operand)

    def total(self, terms: Sequence[Term]) -> Term:
        return self("AddN", *terms) if len(terms) > 1 else terms[0]

    def read(self, handle: Term, shape: Shape, after: Term) -> Term:
        return self.flow.wait(self("ReadVariableOp", handle, shape=shape, dtype="float32"), [after])

    def scratch(self, value: Term) -> tuple[Term, Term]:
        """A variable that lasts for this call alone: its handle, and the write that gives it this value."""
        handle = self("VarHandleOp", shape=(), dtype="float32", shared_name=ANONYMOUS.encode())
        handle.producer.node.attr["shape"].shape.CopyFrom(tf.TensorShape(value.shape).as_proto())
        return handle, self("AssignVariableOp", handle, value)

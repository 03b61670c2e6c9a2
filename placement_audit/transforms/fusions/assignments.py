"""What any use of variables may gain, and so the optimizers that have no kernel."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from placement_audit.compat.lazy import Tensor, tf
from placement_audit.compat.types import Proto
from placement_audit.graph.op_facts import RESHAPES
from placement_audit.graph.sizes import is_static
from placement_audit.transforms.cases import Draw
from placement_audit.transforms.fusions.dataflow import BROADCASTING, UNARY, Dataflow, Maker, NotFusable, Term, require
from placement_audit.transforms.fusions.matching import (
    ADD,
    SET,
    SUBTRACT,
    Found,
    Pattern,
    before,
    call,
    constant,
    rewrite,
    scalar,
    write,
)
from placement_audit.transforms.fusions.optimizers import static_sizes

if TYPE_CHECKING:
    from placement_audit.transforms.engine.body import Body

_STEPS = constant("steps") | call("Cast", constant("steps"))
_NEXT_STEP = call("Cast", (Pattern("count", "ReadVariableOp") + _STEPS).named("sum"))
_SHARED = UNARY | BROADCASTING | {"StatelessIf"}


def share_scalars(flow: Dataflow) -> None:
    """Keras reads the step count and the learning rate anew for each weight, which hides the repeats from Grappler."""
    kept: set[Term] = set()
    first: dict[Hashable, Term] = {}
    for term in flow.terms:
        key = None if term.is_removed else _scalar_key(term, kept)
        if key is None:
            continue
        if key not in first or first[key].is_removed:
            first[key] = term
            kept.add(term)
            continue
        if term.launches or term.op == "Output":
            flow.applied(term)
        flow.replace(term, first[key])
    rewrite(flow, _NEXT_STEP, _count_in_floats)


def _count_in_floats(make: Maker, found: Found) -> Term:
    """`iterations + 1` is added in int64, which would take the count to the CPU and back."""
    total, steps = found["sum"], found["steps"].number or 0
    require(total.dtype == "int64" and total.shape == () and steps in (1, 2))
    require(not make.flow.body.has_kernel(total.node))
    return make("AddV2", make("Cast", found["count"], DstT="float32"), float(steps))


def _scalar_key(term: Term, kept: set[Term]) -> Hashable:
    """Equal for two scalars that are sure to be equal, given that no two of `kept` are. None for any other term."""
    if term.op == "ReadVariableOp":
        is_shared = len(term.inputs[0].readers) > 1 and term.shape == () and not term.is_pinned
        return (term.inputs[0], frozenset(term.controls), term.device) if is_shared else None
    node = term.producer
    if node.op not in _SHARED or node.controls:
        return None
    if not all(x in kept or (x.op == "Const" and x.shape == () and not x.controls) for x in node.inputs):
        return None
    operands = [x if x in kept else x.node.attr["value"].SerializeToString() for x in node.inputs]
    if node.op != "StatelessIf":
        return term.op, term.device, *term.attrs.values(), *operands
    if term.op != "Output" or term.shape != ():
        return None
    branches = (term.flow.body.callee(node.attrs[name]) for name in ("then_branch", "else_branch"))  # as in a warm-up
    return term.port, node.device, *map(_spelling, branches), *operands


def _spelling(function: Body) -> Hashable:
    """Equal for two functions that differ only in the names of their nodes."""
    positions = {name: position for position, name in enumerate((*function.arguments, *function.nodes))}

    def spelled(reference: str) -> Hashable:
        name, _, output = reference.lstrip("^").partition(":")
        return positions[name], output

    def attrs(node: Proto) -> Hashable:
        return frozenset((name, value.SerializeToString()) for name, value in node.attr.items())

    definition = function.definition
    nodes = ((node.op, node.device, attrs(node), *map(spelled, node.input)) for node in definition.node_def)
    return *nodes, *(spelled(definition.ret[output.name]) for output in definition.signature.output_arg)


def repeated_scalars(draw: Draw) -> tuple[Any, ...]:
    count = tf.Variable(draw.floats((), 1, 2, plain=True))

    def scale(x: Tensor) -> list[Tensor]:
        early = [x * tf.sqrt(count + 1.0) for _ in range(2)]
        count.assign_add(1.0)
        return [*early, x * tf.sqrt(count + 1.0)]

    return scale, [draw.floats(draw.shape())]


_INCREASE = write(SET, "var", (before("var") + Pattern("change")).named("value"))
_AVERAGE = write(SET, "var", (scalar("rate") * before("var") + Pattern("change")).named("value"))


def shorten_assignments(flow: Dataflow) -> None:
    rewrite(flow, _INCREASE, _increase, dtypes=("float32", "int64"))
    rewrite(flow, _AVERAGE, _blend)
    for op in ADD, SUBTRACT:
        rewrite(flow, write(op, "var", Pattern()), _descent)


def _change(found: Found) -> Term:
    """Nothing else may need the value that is assigned, and nothing may be broadcast."""
    change = found["change"]
    require(found["value"].readers == [found["var.write"]])
    require(is_static(change.shape) and found["var.before"].shape == change.shape)
    return change


def _increase(make: Maker, found: Found) -> list[Term]:
    return [make(ADD, found["var"], _change(found))]


def _blend(make: Maker, found: Found) -> list[Term]:
    """It is what the kernel for momentum does to its velocity. Averages of one shape share a weight that none reads."""
    weight, rest = _scalar_and_rest(make, _change(found))
    key = rest.shape, make.beside.device
    spare, last = make.flow.shared.get(key) or make.scratch(rest)
    kernel = make("ResourceApplyKerasMomentum", spare, found["var"], make("Neg", weight), rest, found["rate"])
    make.flow.shared[key] = spare, kernel
    return [make.flow.wait(kernel, [last])]


def _descent(make: Maker, found: Found) -> list[Term]:
    """Plain SGD, weight decay, and the last line of most other optimizers."""
    rate, rest = _scalar_and_rest(make, make.beside.inputs[1])
    rate = make("Neg", rate) if make.beside.op == ADD else rate
    return [make("ResourceApplyGradientDescent", found["var"], rate, rest)]


def _scalar_and_rest(make: Maker, term: Term) -> tuple[Term, Term]:
    rate, rest = _factored(make, term)
    if rate is None:
        raise NotFusable
    return rate, rest


def _factored(make: Maker, term: Term, depth: int = 3) -> tuple[Term | None, Term]:
    """A product or quotient as a scalar, or None, times the rest."""
    if not depth or not term.shape or len(term.readers) > 1 or term.is_held or term.device != make.beside.device:
        return None, term
    if term.op in RESHAPES and is_static(term.shape):
        rate, inner = _factored(make, term.inputs[0], depth)
        return (rate, make("Reshape", inner, static_sizes(term), shape=term.shape)) if rate else (None, term)
    if term.op not in ("Mul", "RealDiv") or (term.op == "RealDiv" and term.inputs[0].shape == ()):
        return None, term
    (left, first), (right, second) = (
        (x, None) if x.shape == () else _factored(make, x, depth - 1) for x in term.inputs
    )
    if left is None and right is None:
        return None, term
    rate = left or right
    if right and (left or term.op == "RealDiv"):
        rate = make(term.op, left or 1.0, right)
    rest = make(term.op, first, second, shape=term.shape) if first and second else first or second
    return (rate, rest) if rest else (None, term)


def long_assignments(draw: Draw) -> tuple[Any, ...]:
    shape = draw.integer(2, 5), draw.integer(2, 5)
    total, weights, *averages = (tf.Variable(draw.floats(shape, plain=True)) for _ in range(4))
    seed = tf.Variable([2**40, 7], dtype="int64")

    def update(x: Tensor) -> list[Tensor]:
        x, drawn = tf.ensure_shape(x, shape), seed.read_value()
        seed.assign(seed + [0, 1])  # noqa: RUF005
        total.assign(total + x)
        for average in averages:
            average.assign(0.75 * average + 0.25 * x)
        weights.assign_sub(weights * 0.5 * 0.25)
        return [drawn, *(variable.read_value() for variable in (seed, total, weights, *averages))]

    return update, [draw.floats(shape, plain=True)]

"""Patterns, which are written as the arithmetic that they find, and the rewriting of what they match."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from placement_audit.graph.op_facts import COMMUTATIVE
from placement_audit.graph.sizes import is_static
from placement_audit.transforms.fusions.dataflow import Dataflow, Maker, Term, as_float32

Found = dict[str, Term]
SET, ADD, SUBTRACT = "AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"
_SYNONYMS = {"Add": "AddV2", "Div": "RealDiv"}


@dataclass(frozen=True)
class Pattern:
    """With nothing given, it matches any tensor. A name that occurs twice stands for the same value."""

    name: str = ""
    op: str = ""
    operands: tuple[Pattern, ...] = ()
    test: Callable[[Term, Found], bool] | None = None
    choices: tuple[Pattern, ...] = ()

    def __add__(self, other: Pattern) -> Pattern:
        return call("AddV2", self, other)

    def __sub__(self, other: Pattern) -> Pattern:
        return call("Sub", self, other)

    def __mul__(self, other: Pattern) -> Pattern:
        return call("Mul", self, other)

    def __truediv__(self, other: Pattern) -> Pattern:
        return call("RealDiv", self, other)

    def __neg__(self) -> Pattern:
        return call("Neg", self)

    def __or__(self, other: Pattern) -> Pattern:
        return Pattern(choices=(self, other))

    def named(self, name: str) -> Pattern:
        return replace(self, name=name)

    def match(self, term: Term) -> Found | None:
        return next(self.matches(term, {}), None)

    def matches(self, term: Term, found: Found) -> Iterator[Found]:
        term = term.past()
        if self.name in found:
            if is_same(found[self.name], term):
                yield found
            return
        op, operands = _spelled(term)
        if (self.op and (op != self.op or term.is_held)) or (self.test and not self.test(term, found)):
            return
        found = {**found, self.name: term} if self.name else found
        if self.choices:
            for choice in self.choices:
                yield from choice.matches(term, found)
            return
        yield from _all(self.operands, operands, found)
        if self.operands and op in COMMUTATIVE:
            yield from _all(self.operands, operands[::-1], found)


def _all(patterns: Sequence[Pattern], terms: Sequence[Term], found: Found) -> Iterator[Found]:
    if not patterns:
        yield found
    elif terms:
        for further in patterns[0].matches(terms[0], found):
            yield from _all(patterns[1:], terms[1:], further)


def _spelled(term: Term) -> tuple[str, Sequence[Term]]:
    """The op and its operands, whichever way they were written. A read's second operand is the write before it."""
    if term.op == "ReadVariableOp" and (write := term.write_among(term.controls)):
        return term.op, [term.inputs[0], write]
    if term.op == "AddN" and len(term.inputs) == 2:
        return "AddV2", term.inputs
    if term.op == "BiasAdd":  # Keras's `add` makes one where all dimensions but one are 1
        value, bias = term.inputs[0], term.inputs[1].past("Squeeze", "Reshape")
        if is_static(value.shape) and value.shape == bias.shape:
            return "AddV2", [value, bias]
    return _SYNONYMS.get(term.op, term.op), term.inputs


def is_same(first: Term, second: Term) -> bool:
    if first.op == second.op == "ReadVariableOp":
        return first.inputs == second.inputs and first.controls == second.controls
    return first is second or (first.number is not None and first.number == second.number)


def call(op: str, *operands: Pattern) -> Pattern:
    return Pattern(op=op, operands=operands)


def scalar(name: str) -> Pattern:
    return Pattern(name, test=lambda term, _: term.shape == ())


def constant(name: str) -> Pattern:
    return Pattern(name, test=lambda term, _: term.number is not None)


def exactly(number: float) -> Pattern:
    return Pattern(test=lambda term, _: term.number == as_float32(number))


def write(op: str, variable: str, value: Pattern) -> Pattern:
    """An assignment, which is found as "`variable`.write". Its handle is found as `variable`."""
    return call(op, Pattern(variable), value).named(f"{variable}.write")


def before(variable: str) -> Pattern:
    """Inside the value of a `write`: what the variable holds until then."""

    def is_current(read: Term, found: Found) -> bool:
        return read.write_among(read.waiters) is found[f"{variable}.write"]

    return Pattern(f"{variable}.before", "ReadVariableOp", (Pattern(variable),), is_current)


def after(assignment: Pattern) -> Pattern:
    """What the variable holds once this `write` has run."""
    return call("ReadVariableOp", Pattern(), assignment)


def writes(found: Found) -> list[Term]:
    return [term for name, term in found.items() if name.endswith(".write")]


Build = Callable[[Maker, Found], Term | list[Term]]


def rewrite(flow: Dataflow, pattern: Pattern, build: Build, dtypes: Sequence[str] = ("float32",)) -> None:
    """Replace each match by what `build` makes: a value, or a list of ops that take the place of the match's writes."""
    for term in flow.of_type("AddN" if pattern.op == "AddV2" else pattern.op):  # as gradients are added up
        found = pattern.match(term)
        if found is None or term.dtype not in dtypes:
            continue
        with flow.attempt():
            made = build(Maker(term), found)
            if isinstance(made, Term):
                flow.applied(term)
                flow.replace(term, made)
            else:
                flow.applied(next((each for each in made if each.op.startswith("ResourceApply")), made[0]))
                flow.replace_writes(writes(found), made)

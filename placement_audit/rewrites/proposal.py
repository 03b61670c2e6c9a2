"""A proposed change to a model, what it was proposed for, and the code that shows it."""

from __future__ import annotations

import ast
import json
import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from placement_audit.codes import Code, kind_of
from placement_audit.compat import optimizers
from placement_audit.compat.keras import adapter_for
from placement_audit.compat.layers import children, named_layers
from placement_audit.compat.types import Model, is_a
from placement_audit.report import advice
from placement_audit.report.model import Finding, PlacedOp, Rank, Report, Suggestion
from placement_audit.support.phrases import join_truncated, printable
from placement_audit.targets import Target
from placement_audit.tracing.emulation import optimizer_on

MISPLACED: tuple[Code, ...] = ("colocation-conflict", "device-mismatch", "missing-kernel", "cpu-fallback")


@dataclass(frozen=True)
class Situation:
    """What was audited, what advice asks about it, and the means to audit another model in the same way."""

    model: Any  # None when the subject is not a Keras model
    inputs: tuple[Any, ...]
    batch_size: int | None
    step: str
    target: Target
    reaudit: Callable[[Any], Report]
    rewritten: bool = False  # it was judged as `enable_rewrites()` would run it
    audited: Report | None = None  # the report, where it is at hand

    @cached_property
    def report(self) -> Report:
        return self.audited or self.reaudit(self.model)

    @cached_property
    def layers(self) -> Mapping[str, Any]:
        return named_layers(self.model)

    @cached_property
    def optimizer(self) -> Any:
        """The one that updates the weights on the target."""
        return optimizers.unwrapped(optimizer_on(self.model, self.target))

    def findings(self, *codes: Code) -> list[Finding]:
        return [finding for finding in self.report.findings if finding.code in codes]

    def caused_by(self, *causes: str) -> list[Finding]:
        """The findings with these kinds of cause, or about the defects of these names."""
        return [each for each in self.report.findings if (defect_of(each) or kind_of(each.cause)) in causes]

    def culprits(self, *findings: Finding) -> list[PlacedOp]:
        names = {name for finding in findings for name in finding.ops}
        return [op for op in self.report.op_records if op.name in names]

    def involves_float64(self, finding: Finding) -> bool:
        """Whether one of the finding's ops computes in float64, or casts from it."""
        ops, edges = self.culprits(finding), self.report.edge_records
        casts = {op.name for op in ops if op.op == "Cast"}
        narrows = bool(casts) and any(edge.dtype == "float64" and edge.head in casts for edge in edges)
        return narrows or any(op.dtype == "float64" for op in ops)


@dataclass(frozen=True)
class Proposal:
    """A change that may fix some findings. Its snippet is all there is to it: that text is what gets verified."""

    title: str
    snippet: str
    findings: Sequence[Finding] = ()  # those that it is meant for
    detail: str = ""
    second_snippet: str = ""  # another way to the same end, which verifying tries if the first falls short
    only_ops: frozenset[str] = frozenset()  # op types, where it may fix only a part of a finding
    only_layers: frozenset[str] = frozenset()  # likewise, layers
    is_plain: bool = False  # it amounts to an edit of the user's own `compile`
    keeps_outputs: bool = True  # it claims so: other outputs or gradients get it rejected
    keeps_algorithm: bool = True  # False if training differs by design, whatever four steps show
    may_change_training: str = ""  # how it does on most data, where a verified run may still show that it does not
    keeps_update: bool = True  # False if weights are updated by other code, so that only training can vouch for it
    last_resort: bool = False  # worth trying only when no other rewrite is `same`
    objection: Callable[[Any, Any], str] | None = field(default=None, compare=False)  # given a model and its x
    sets_jit_compile: bool = False  # which Keras 3 does not tell from its default
    equivalents: Sequence[str] = ()  # the equivalent ops that it brings in
    id: str = ""  # of its suggestion

    @property
    def changes_training(self) -> bool:
        return not self.keeps_algorithm or bool(self.may_change_training)

    @property
    def rank(self) -> Rank:
        if self.id == advice.LINE:
            return Rank.LINE
        return Rank.EDIT if self.is_plain and not (self.changes_training or self.rebinds_model) else Rank.REWRITE

    @property
    def rebinds_model(self) -> bool:
        names = (node for node in ast.walk(ast.parse(self.snippet)) if isinstance(node, ast.Name))
        return any(name.id == "model" and isinstance(name.ctx, ast.Store) for name in names)

    def unverified(self) -> Suggestion:
        if not self.changes_training:
            return Suggestion(self.title, self.snippet, detail=self.detail, id=self.id, rank=self.rank)
        how = f": {self.may_change_training}" if self.may_change_training else ""
        detail = f"It changes training{how}. {self.detail}".strip()
        return Suggestion(self.title, self.snippet, effect="changes-training", detail=detail, id=self.id)


def defect_of(finding: Finding) -> str | None:
    """The name of the plugin's defect that the finding reports."""
    return finding.cause.details[0] if finding.cause and finding.cause.kind == "defect" else None


def is_grave(finding: Finding) -> bool:
    """A crash or wrong numbers, whose fix is worth a slower step."""
    is_certain_defect = finding.code == "known-defect" and bool(finding.certain)
    return finding.severity == "error" or finding.consequence == "wrong-numbers" or is_certain_defect


def remains(finding: Finding, report: Report) -> bool:
    return any(
        other.code == finding.code and _meet(other.op_types, finding.op_types) and _meet(other.layers, finding.layers)
        for other in report.findings
    )


def _meet(some_names: tuple[str, ...], other_names: tuple[str, ...]) -> bool:
    return some_names == other_names or not set(some_names).isdisjoint(other_names)


_WIDTH = 100


def literal(value: object) -> str:
    """Python source for a value made of strings, numbers, lists and dicts. Raises `TypeError` for any other."""
    value = value.item() if isinstance(value, np.generic) else value  # NumPy 2 writes np.float64(0.5)
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=not value.isprintable())
    if value is None or isinstance(value, bool | int | float):
        return repr(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(key)}: {literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(literal, value)) + "]"
    raise TypeError(f"{type(value).__name__} has no literal form")


def call(function: str, *arguments: str, **keywords: str) -> str:
    """A call, on one line if it fits and else with an argument on each."""
    parts = [*arguments, *(f"{name}={value}" for name, value in keywords.items())]
    line = f"{function}({', '.join(parts)})"
    if len(line) <= _WIDTH:
        return line
    return f"{function}(\n" + "".join(_folded(part) + ",\n" for part in parts) + ")"


def rewrite_call(function: str, model: Model, *arguments: Any, **keywords: Any) -> str:
    """A snippet that replaces `model` by what a function of this package makes of it."""
    written = {name: literal(value) for name, value in keywords.items()}
    return on_a_copy(model, call(f"model = rewrites.{function}", "model", *map(literal, arguments), **written))


def on_a_copy(model: Model, statement: str) -> str:
    """A statement that rebinds `model` to a copy, with a comment on the references that go stale."""
    inner = [literal(layer.name) for layer in children(model) if is_a(layer, "Model")]
    named = f", such as the inner model {join_truncated(inner, 3)}," if inner else ""
    warning = (
        f"`model` is now a copy. Layers{named} and the optimizer that you hold in other variables belong to the old "
        "one, so changing them (`.trainable = True`) does nothing: get them again with model.get_layer(name)."
    )
    return f"from placement_audit import rewrites\n{statement}\n{comment(warning)}"


def comment(words: str) -> str:
    """A path in it stays whole."""
    wrapper = textwrap.TextWrapper(_WIDTH, "# ", "# ", break_long_words=False, break_on_hyphens=False)
    return wrapper.fill(printable(words))


def import_keras(model: Model) -> str:
    return "import keras" if adapter_for(model).api.__name__ == "keras" else "import tf_keras as keras"


def _folded(argument: str) -> str:
    """A long list of strings is broken between its items. A quote inside a string is escaped, so never matches."""
    lines = [""]
    for piece in argument.replace('", "', '",\0"').split("\0") if '\\"' not in argument else [argument]:
        if lines[-1] and len(lines[-1]) + len(piece) > _WIDTH:
            lines.append("    " + piece)
        else:
            lines[-1] += f" {piece}" if lines[-1] else piece
    return textwrap.indent("\n".join(lines), "    ")

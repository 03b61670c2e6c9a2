"""What every rule is given, and the wording that the rules share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from placement_audit.codes import Cause, Code
from placement_audit.graph.node import Node
from placement_audit.graph.trace import OpSpec, Trace
from placement_audit.predict.roles import Roles
from placement_audit.predict.step_graph import Liveness, StepGraph
from placement_audit.predict.step_time import StepCost
from placement_audit.report import upgrades
from placement_audit.report.model import Finding
from placement_audit.support.iterables import unique
from placement_audit.support.phrases import join_truncated, place
from placement_audit.targets import Target

_CALLERS = {"train": "fit", "test": "evaluate", "predict": "predict", "call": "the call"}


def op_types(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(sorted({node.op for node in nodes}))


def listed(names: Iterable[str], most: int = 4) -> str:
    """Such as "A, B and C"."""
    distinct = unique(names)
    text = join_truncated(distinct, most)
    return " and ".join(text.rsplit(", ", 1)) if len(distinct) <= most + 1 else text


def subject(names: Iterable[str], singular: str, plural: str, *, named: Sequence[str] = ()) -> str:
    """Such as "A and B have". Where they are just those that the headline has `named`, "they have"."""
    distinct = sorted(set(names))
    if distinct == sorted(named):
        return f"it {singular}" if len(distinct) == 1 else f"they {plural}"
    return f"{listed(distinct)} {singular if len(distinct) == 1 else plural}"


def variables_among(nodes: Iterable[Node]) -> list[Node]:
    """The arguments that are variables: a layer's weights before an optimizer's slots."""
    variables = {node: node.variable for node in nodes if node.variable}
    return sorted(variables, key=lambda node: variables[node].layer is None)


def label_of(node: Node) -> str:
    return (node.argument and node.argument.label) or node.name


def _refused_dtypes(target: Target, kind: OpSpec, device: str) -> str:
    """The dtypes that no kernel of the op accepts, or else the combination that none does."""
    table, attrs = target.kernels, kind.attrs
    constrained = unique(name for kernel in table.kernels_for(kind.op) for name in kernel.constraints if name in attrs)
    alone = [name for name in constrained if table.find(kind.op, device, {name: attrs[name]}) is None]
    values = (attrs[name] for name in alone or constrained)
    return "/".join(unique("/".join(value) if isinstance(value, tuple) else str(value) for value in values))


@dataclass
class RuleContext:
    placed: StepGraph  # what TensorFlow's placement log shows, and what a report's ops are
    optimized: StepGraph  # what runs
    liveness: Liveness
    roles: Roles
    cost: StepCost
    # For a plain step on a Metal GPU: its estimated time under `enable_rewrites()`, and the fallbacks then, if known.
    seconds_with_rewrites: float | None = None
    fallbacks_with_rewrites: tuple[Finding, ...] | None = None

    @property
    def trace(self) -> Trace:
        return self.placed.trace

    @property
    def target(self) -> Target:
        return self.placed.target

    @property
    def will_raise(self) -> str:
        """Such as "so fit will raise"."""
        return f"so {_CALLERS[self.trace.step]} will raise"

    def finding(self, code: Code, message: str, nodes: Sequence[Node], *, cause: Cause, **fields: Any) -> Finding:
        """A finding about `nodes`, of either graph. They supply the op types, layers and source, unless given."""
        layers = fields.setdefault("layers", unique(node.origin.layer for node in nodes))
        if "source" not in fields:
            fields["source"] = self.source_of(nodes, layers)
        fields.setdefault("op_types", op_types(nodes))
        fields["notes"] = tuple(fields.get("notes", ()))
        return Finding(code, message, ops=unique(node.placed.full_name for node in nodes), cause=cause, **fields)

    def source_of(self, nodes: Sequence[Node], layers: Sequence[str]) -> str | None:
        """The first line that made one of the nodes, or one of the layers, or else that gave `compile` their loss."""
        of_nodes = (node.origin.source for node in nodes)
        of_layers = (layer.source for layer in self.trace.layers if layer.name in layers)
        found = next(filter(None, of_nodes), None) or next(filter(None, of_layers), None)
        if found is None and any(node.origin.phase in ("loss", "backward", "optimizer", "metric") for node in nodes):
            return self.trace.compile_source
        return found

    def part_of_step(self, nodes: Sequence[Node]) -> str:
        """Such as " in Adam's update", for the ops that no layer stands for. Otherwise empty."""
        trace = self.trace
        if trace.optimizer and nodes[0].origin.phase == "optimizer":
            return f" in {trace.optimizer}'s update"
        if nodes[0].origin.phase == "loss" and not any(node.origin.layer for node in nodes) and trace.step != "call":
            return f' in the loss "{trace.loss}"' if trace.loss else " in the loss"
        return ""

    def kernel_notes(self, nodes: Sequence[Node], device: str, *, named: Sequence[str] = ()) -> list[str]:
        """For those of the ops that lack a kernel on `device`: for which dtypes, and whether a later release has it."""
        target = self.target
        lacking = [kind for kind in unique(n.kind for n in nodes) if device not in self.placed.support(kind).devices]
        by_dtypes: dict[str, list[str]] = defaultdict(list)
        for kind in lacking:
            has_others = target.kernels.find(kind.op, device, {}) is not None
            by_dtypes[f"{_refused_dtypes(target, kind, device)} " if has_others else ""].append(kind.op)
        where = target.description if device == "GPU" else f"TensorFlow {target.tensorflow}"
        notes = [
            f"{subject(ops, 'has', 'have', named=named)} no {dtypes}{device} kernel in {where}"
            for dtypes, ops in by_dtypes.items()
        ]
        if device == "GPU":
            notes += upgrades.later_kernel_notes([(kind.op, kind.attrs) for kind in lacking], target)
        return notes

    def compile_notes(self, source: str | None) -> list[str]:
        """For a finding about the optimizer, where that was chosen, unless the finding's `source` is that line."""
        compiled = self.trace.compile_source
        return [f"the optimizer is given to compile at {place(compiled)}"] if compiled and compiled != source else []

    def discard(self) -> None:
        """Cut every edge. The nodes are then freed at once, which is far quicker than the cycle collector's search."""
        for node in (*self.placed.nodes, *self.optimized.nodes):
            node.inputs.clear()
            node.consumers.clear()
            node.controls = node.waiters = ()

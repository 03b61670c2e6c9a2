"""From a `Trace` to a `Report`, without TensorFlow: lower and place, optimize, analyze, apply the rules."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import itertools
import linecache
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from placement_audit.codes import CODES
from placement_audit.graph.node import Node
from placement_audit.graph.sizes import byte_size
from placement_audit.graph.trace import OpSpec, Trace
from placement_audit.predict import grappler, metal_plugin, rules
from placement_audit.predict.planned_step import roles_under_a_plan, rough_seconds_with_rewrites, with_outlook
from placement_audit.predict.roles import assign_roles
from placement_audit.predict.rules.context import RuleContext
from placement_audit.predict.rules.cpu_work import check_cpu_fallback
from placement_audit.predict.step_graph import Liveness, complete_origins, place_step, use_devices
from placement_audit.predict.step_time import StepCost
from placement_audit.report.model import Edge, Finding, PlacedOp, Report
from placement_audit.support.garbage_collection import collector_paused
from placement_audit.support.phrases import split_source
from placement_audit.targets import Target
from placement_audit.transforms.selection import is_metal

_new_row = tuple.__new__  # a named tuple's own constructor takes twice as long
_DTYPE_ATTRS = ("T", "dtype", "element_dtype", "Tparams", "out_type", "DstT")


@collector_paused()
def predict(
    trace: Trace, target: Target, *, counterpart: Trace | None = None, observed_devices: Mapping[str, str] | None = None
) -> Report:
    """The report on a traced step.

    `counterpart` is the same step rewritten, or plain if this one is rewritten: the report's other times come from it.
    `observed_devices`, by node name, overrule the placer with those of a real run.
    """
    context = analyze(trace, target, counterpart=counterpart, observed_devices=observed_devices)
    report = report_of(context)
    context.discard()
    return report


@collector_paused()
def analyze(
    trace: Trace, target: Target, *, counterpart: Trace | None = None, observed_devices: Mapping[str, str] | None = None
) -> RuleContext:
    """Run every pass and analysis. Nothing changes the result afterwards."""
    context = _analyzed(trace, target, observed_devices)
    if counterpart is not None:
        other = _analyzed(counterpart, target)
        if trace.rewrites is None:
            context.seconds_with_rewrites = other.cost.total
            context.fallbacks_with_rewrites = tuple(check_cpu_fallback(other))
        else:  # with the GPU hidden, nothing is rewritten
            context.cost.total_on_cpu = other.cost.total_on_cpu
        other.discard()
    elif trace.rewrites is None and not trace.eager and is_metal(target) and context.placed.default_device == "GPU":
        context.seconds_with_rewrites = rough_seconds_with_rewrites(context)
    return context


def _analyzed(trace: Trace, target: Target, observed_devices: Mapping[str, str] | None = None) -> RuleContext:
    placed = place_step(trace, target)
    complete_origins(placed)
    if observed_devices is not None:
        use_devices(placed, observed_devices)
    optimized = grappler.optimize(placed)
    metal_plugin.fuse(optimized)
    liveness = Liveness(placed, optimized)
    roles, cost = assign_roles(placed, liveness), StepCost(optimized, liveness)
    if trace.rewrites is not None:
        roles = roles_under_a_plan(roles, placed, optimized, liveness, cost)
    return RuleContext(placed, optimized, liveness, roles, cost)


@collector_paused()
def report_of(context: RuleContext) -> Report:
    trace, target = context.trace, context.target
    findings = run_rules(context)
    not_judged = (sentence for tell in _functions_named("unchecked") for sentence in tell(context))
    names = {node: node.full_name for node in context.placed.nodes}
    return Report(
        target=target.name,
        findings=findings,
        unchecked=(*trace.unchecked, *not_judged, *target.caveats),
        caveats=target.caveats,
        subject=trace.subject,
        op_records=tuple(_ops(context, findings, names)),
        edge_records=(*_edges(context, names), *_colocation_edges(findings, names)),
        layer_records=trace.layers,
        seconds=context.cost.total,
        seconds_on_cpu=context.cost.total_on_cpu,
        seconds_with_rewrites=context.seconds_with_rewrites,
    )


@functools.cache
def _functions_named(prefix: str) -> tuple[Callable[[RuleContext], Iterable[Any]], ...]:
    modules = [
        importlib.import_module(each.name) for each in pkgutil.iter_modules(rules.__path__, f"{rules.__name__}.")
    ]
    return tuple(value for module in modules for name, value in vars(module).items() if name.startswith(prefix))


def run_rules(context: RuleContext) -> tuple[Finding, ...]:
    findings: list[Finding] = [finding for rule in _functions_named("check_") for finding in rule(context)]
    if any(finding.severity == "error" for finding in findings):
        findings = [finding for finding in findings if not CODES[finding.code].about_speed_alone]
    left = context.fallbacks_with_rewrites
    return tuple(with_source_line(with_outlook(_with_refusals(finding, context), left)) for finding in findings)


def _with_refusals(finding: Finding, context: RuleContext) -> Finding:
    """For a step that was rewritten, say why the finding's ops were not."""
    changes = (context.trace.rewrites or ()) if finding.severity != "note" else ()
    notes = [f"{c.op} was not rewritten: {c.reason}" for c in changes if c.reason and c.op in finding.op_types]
    return dataclasses.replace(finding, notes=(*finding.notes, *dict.fromkeys(notes))) if notes else finding


def with_source_line(finding: Finding) -> Finding:
    """The finding with the text of its line, if that can be read. A notebook's cells are in `linecache` too."""
    path, line = split_source(finding.source or "")
    if not line:
        return finding
    linecache.checkcache(path)
    return dataclasses.replace(finding, source_line=linecache.getline(path, line).strip() or None)


def _ops(context: RuleContext, findings: Sequence[Finding], names: dict[Node, str]) -> Iterator[PlacedOp]:
    culprits = {name for finding in findings if finding.severity == "error" for name in finding.ops}
    reasons, seconds = context.roles.host_work_reasons, context.cost.seconds
    copied = {node: sum(each.bytes for each in crossings) for node, crossings in context.cost.crossings.items()}
    dtypes: dict[OpSpec, str | None] = {}
    for node, role in context.roles.by_node.items():
        kind, frame, name = node.kind, node.frame, names[node]
        layer, source, phase = node.origin
        fields = (
            name,
            node.op,
            node.device,
            node.supported,
            "conflict" if name in culprits else role,
            layer,
            source,
            node.group,
            "input" if phase is None and reasons.get(node) == "input" else phase,
            dtypes[kind] if kind in dtypes else dtypes.setdefault(kind, _dtype_of(node)),
            node.on_host,
            0 if role == "plumbing" else copied.get(node, 0),
            None if frame.in_dataset_loop else frame.repeats,
            frame.function,
            None,
            seconds.get(node, 0.0),
        )
        yield _new_row(PlacedOp, fields)


def _dtype_of(node: Node) -> str | None:
    attrs = node.kind.attrs
    named = next((attrs[name] for name in _DTYPE_ATTRS if isinstance(attrs.get(name), str)), None)
    return named or (node.outputs[0].dtype if node.outputs else None)


def _edges(context: RuleContext, names: dict[Node, str]) -> Iterator[Edge]:
    batch_size = context.trace.batch_size
    by_tensor: dict[int, tuple[str, int]] = {}  # by identity: nodes share their types, and a shape is slow to hash
    for node, head in names.items():
        for producer, port in node.inputs:
            dtype, shape = tensor = producer.outputs[port]
            if (known := by_tensor.get(id(tensor))) is None:
                kind = "resource" if dtype == "resource" else "data"
                known = by_tensor[id(tensor)] = kind, byte_size(tensor, batch_size)
            yield _new_row(Edge, (names[producer], head, known[0], dtype, shape, known[1]))
        for control in node.controls:
            yield _new_row(Edge, (names[control], head, "control", None, None, 0))
    for body in context.placed.bodies:
        if body.caller is not None:
            yield from (Edge(names[body.caller], names[node], "control") for node in body.nodes if node.op == "_Arg")


def _colocation_edges(findings: Sequence[Finding], names: dict[Node, str]) -> Iterator[Edge]:
    """The links of a conflict's chain that are no edge of the graph, but a shared `_class` label."""
    links = {link for finding in findings for link in itertools.pairwise(finding.chain)}
    linked = {name for link in links for name in link}
    resource_edges = {
        frozenset((names[producer], name))
        for node, name in (names.items() if links else ())
        if name in linked
        for producer, port in node.inputs
        if producer.outputs[port].dtype == "resource"
    }
    return (Edge(*link, "colocation") for link in sorted(links) if frozenset(link) not in resource_edges)

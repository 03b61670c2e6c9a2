"""Report what this release of the plugin computes wrongly, refuses, or may crash on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from placement_audit.codes import Cause
from placement_audit.graph.node import Node, source_of
from placement_audit.graph.trace import Shape
from placement_audit.predict.grappler.constant_folding import number
from placement_audit.predict.metal_plugin import UNCERTAIN, find_updates, orphaned_updates
from placement_audit.predict.rules.context import RuleContext, listed
from placement_audit.report import advice
from placement_audit.report.model import Finding, Suggestion
from placement_audit.support.iterables import unique
from placement_audit.targets import Target, releases
from placement_audit.targets.defects import Defect, OpCall, defects_of
from placement_audit.targets.defects.graph_pass import MIXED_PRECISION_CACHE, RMSPROP_MOMENTUM, SECOND_ADAM_GRAPH
from placement_audit.targets.defects.record import EMULATED, span
from placement_audit.transforms import selection

_KEEP_VALUES = frozenset({"Identity", "Cast", "Switch", "Enter"})
_PRODUCT_FLAGS = ("transpose_a", "transpose_b", "adj_x", "adj_y")
_FAILURES = {"wrong": "computes wrong numbers", "raises": "raises", "aborts": "aborts the process", "hangs": "hangs"}


class _Site(NamedTuple):
    node: Node  # of the optimized graph
    certain: bool = True


def across_steps(contexts: Sequence[RuleContext]) -> Iterator[tuple[int, Finding]]:
    """What the steps of one process, in the order in which they first run, do to each other.

    Each finding comes with the index of the step that suffers, and supersedes any of that step's own findings that has
    the same `cause`.
    """
    yield from _later_adam_graphs(contexts)
    for index in range(1, len(contexts)):
        for finding in check_confused_precisions(contexts[index], contexts[:index]):
            yield index, finding


def unchecked(context: RuleContext) -> Iterator[str]:
    target = context.target
    if target.tensorflow == releases.FAULTY_COPIES and target.has_pluggable_device:
        yield releases.FAULTY_COPIES_NOTE
    if target.plugin and target.plugin not in EMULATED and context.trace.has_gpu and not target.measurements.defects:
        yield (
            f"The kernels of {target.description} were not read for defects, as those of {span(EMULATED)} were. "
            "`placement-audit selftest`, on the Mac, tries each known one."
        )


def _gpu_nodes(context: RuleContext, ops: Iterable[str]) -> list[Node]:
    """The nodes of these types for which one of the GPU's kernels runs."""
    wanted = frozenset(ops)
    found = [node for node in context.optimized.nodes if node.op in wanted]
    return [n for n in found if n.device == "GPU" and not (n.frame.compiled or n.frame.is_rnn_fallback_branch)]


def check_single_nodes(context: RuleContext) -> Iterator[Finding]:
    defects = [each for each in defects_of(context.target) if not each.across_nodes and each.consequence != "rounding"]
    calls = {node: _call(node) for node in _gpu_nodes(context, (op for defect in defects for op in defect.ops))}
    for defect in defects:
        sites = []
        for node, call in calls.items():
            applies = defect.applies(call)
            # Where a gradient's node cannot tell, its forward node does.
            if applies or (applies is None and "Backprop" not in node.op):
                sites.append(_Site(node, bool(applies) and not node.kind.attrs.get(UNCERTAIN)))
        if sites:
            yield _finding(context, defect, sites)


def _call(node: Node) -> OpCall:
    sources = [source_of(endpoint, _KEEP_VALUES) for endpoint in node.inputs]
    return OpCall(
        node.op,
        node.kind.attrs,
        tuple(tensor.shape for tensor in node.input_types),
        tuple(producer.placed.op for producer, _ in sources),  # as it was before any folding
        tuple(map(number, sources)),
        tuple(tensor.shape for tensor in node.outputs),
    )


def check_fused_updates(context: RuleContext) -> Iterator[Finding]:
    updates = list(find_updates(context.optimized))
    # Whether another graph comes before or after this one, a single step does not tell.
    adam = [_Site(update.node, certain=False) for update in updates if update.op in SECOND_ADAM_GRAPH.ops]
    rmsprop = [_Site(update.node) for update in orphaned_updates(updates)]
    for defect, sites in ((SECOND_ADAM_GRAPH, adam), (RMSPROP_MOMENTUM, rmsprop)):
        if sites and defect in defects_of(context.target):
            yield _optimizer_finding(context, defect, sites)


def _later_adam_graphs(contexts: Sequence[RuleContext]) -> Iterator[tuple[int, Finding]]:
    first_graphs: dict[str, list[str]] = {}  # Adam and AMSGrad each keep their own positions
    for index, context in enumerate(contexts):
        updates = [update for update in find_updates(context.optimized) if update.op in SECOND_ADAM_GRAPH.ops]
        if updates and SECOND_ADAM_GRAPH in defects_of(context.target):
            # A graph with the same ops in the same order has the kept nodes at the same positions.
            ops = [node.op for node in updates[0].body.nodes]
            if first_graphs.setdefault(updates[0].op, ops) != ops:
                yield index, _optimizer_finding(context, SECOND_ADAM_GRAPH, [_Site(each.node) for each in updates])


def check_confused_precisions(last: RuleContext, earlier: Sequence[RuleContext] = ()) -> Iterator[Finding]:
    """The finding for the last step, if one of its fused products has the shapes of one in another dtype."""
    defect = MIXED_PRECISION_CACHE
    if defect in defects_of(last.target) and (own := set(_gpu_nodes(last, defect.ops))):
        nodes = (node for context in (*earlier, last) for node in _gpu_nodes(context, defect.ops))
        if sites := [site for site in _confused_products(nodes) if site.node in own]:
            yield _finding(last, defect, sites)


def _confused_products(nodes: Iterable[Node]) -> list[_Site]:
    """The fused products that have the same key in the plugin's cache as one of another dtype, or may have."""
    by_weights: dict[Hashable, dict[tuple[str, Shape], list[Node]]] = defaultdict(lambda: defaultdict(list))
    for node in nodes:
        attrs, (rows, weights, _) = node.kind.attrs, node.input_types
        by_weights[node.op, weights.shape, tuple(map(attrs.get, _PRODUCT_FLAGS))][attrs["T"], rows.shape].append(node)
    sites = []
    for groups in by_weights.values():
        for (dtype, shape), alike in groups.items():
            others = [other for other_dtype, other in groups if other_dtype != dtype]
            if any(_may_be_equal(shape, other) for other in others):
                is_same = shape is not None and None not in shape and shape in others
                sites += [_Site(node, is_same and not node.kind.attrs.get(UNCERTAIN)) for node in alike]
    return sites


def _may_be_equal(left: Shape, right: Shape) -> bool:
    if left is None or right is None:
        return True
    return len(left) == len(right) and all(None in pair or pair[0] == pair[1] for pair in zip(left, right, strict=True))


def check_measured_kernels(context: RuleContext) -> Iterator[Finding]:
    """The ops whose kernels failed `selftest`'s comparison with the CPU."""
    target = context.target
    for result in target.measurements.failed_kernels:
        nodes = _gpu_nodes(context, [result.op])
        if nodes := [node for node in nodes if node.kind.attrs.get("T", result.dtype) == result.dtype]:
            yield context.finding(
                "known-defect",
                f"The GPU's {result.dtype} kernel for {result.op} {_FAILURES[result.outcome]}",
                nodes,
                cause=Cause("measured-kernel", (result.op, result.dtype)),
                consequence="wrong-numbers" if result.outcome == "wrong" else "crash",
                certain=True,
                notes=(
                    f"{_measured_on(target)}, on `placement-audit selftest`'s own inputs"
                    + (f": {result.detail}" if result.detail else ""),
                    "`placement-audit compare`, on that machine, shows whether this model's numbers differ",
                ),
                suggestions=(advice.HIDE_GPU,),
            )


def _optimizer_finding(context: RuleContext, defect: Defect, sites: Sequence[_Site]) -> Finding:
    """A finding that points at the optimizer, not at each layer whose weights it updates."""
    source = context.trace.compile_source or context.source_of([site.node for site in sites], ())
    return _finding(context, defect, sites, op_types=defect.ops[:1], layers=(), source=source)


def _finding(context: RuleContext, defect: Defect, sites: Sequence[_Site], **fields: Any) -> Finding:
    target = context.target
    certain = unique(site.node.origin.layer for site in sites if site.certain)
    possible = [layer for layer in unique(site.node.origin.layer for site in sites) if layer not in certain]
    notes = [defect.effect, *_evidence(defect, target)]
    if not any(site.certain for site in sites):
        headline = defect.possible_title or f"{defect.title}, and this step may meet that case"
    elif defect.layers_become and certain:
        layers = "this layer is" if len(certain) == 1 else f"these {len(certain):,} layers are"
        headline = f"{defect.title}, so {layers} {defect.layers_become}"
    else:
        headline = defect.title
    if certain and possible:
        notes.insert(1, f"it may also happen in {listed(possible)}, depending on shapes known only at run time")
    is_known = target.plugin in defect.evidence.read_in or target.measurements.defect(defect.name) == "present"
    is_certain = is_known and any(site.certain for site in sites)
    return context.finding(
        defect.code if is_certain else "known-defect",  # a refusal is an error only where it is certain
        headline,
        [site.node.placed for site in sorted(sites, key=lambda site: (not site.certain, site.node.position))],
        cause=Cause("defect", (defect.name,)),
        consequence="crash" if defect.consequence == "crash" else "wrong-numbers",
        certain=is_certain,
        notes=notes,
        suggestions=_suggestions(context, defect),
        **fields,
    )


def _measured_on(target: Target) -> str:
    chip = target.measurements.machine.chip
    return f"measured on this machine ({chip})" if chip else "measured on this machine"


def _evidence(defect: Defect, target: Target) -> Iterator[str]:
    is_measured = target.measurements.defect(defect.name) == "present"
    if is_measured:
        yield f"{_measured_on(target)}: `placement-audit selftest` found this defect"
    yield from defect.evidence.lines(target.plugin)
    if not is_measured and defect.probe:
        yield "not measured here: `placement-audit selftest`, on the Mac, tries the defect and each fix"


def _suggestions(context: RuleContext, defect: Defect) -> tuple[Suggestion, ...]:
    """The record's fixes. Those that were measured to work come first, and those measured not to are left out."""
    target, trace = context.target, context.trace
    can_rewrite = trace.rewrites is None and selection.fixes_defect(defect.name, target)
    fixes = [fix for fix in defect.fixes_for(target.plugin, trace.keras) if can_rewrite or not fix.rewrite]
    works = {fix: target.measurements.fix_works(defect.name, fix.name) for fix in fixes}
    ordered = sorted((fix for fix in fixes if works[fix] is not False), key=lambda fix: not works[fix])
    measured = "It removed the defect when measured on this machine."
    return tuple(advice.for_fix(fix, measured if works[fix] else "") for fix in ordered)

"""From a `Trace` to a `Report`, without TensorFlow: lower and place, optimize, analyze, apply the rules."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from placement_audit.analysis.cost import StepCost
from placement_audit.analysis.liveness import Liveness
from placement_audit.analysis.roles import assign_roles
from placement_audit.garbage_collection import collector_paused
from placement_audit.ir.trace import Trace
from placement_audit.passes import grappler, metal_plugin
from placement_audit.passes.origins import complete_origins
from placement_audit.passes.place.step import place_step, with_devices
from placement_audit.passes.step_graph import StepGraph
from placement_audit.pipeline import records
from placement_audit.report.model import Report
from placement_audit.rules.context import RuleContext
from placement_audit.rules.runner import run_rules, unchecked_by_rules
from placement_audit.targets import Target

# The first returns a new graph, so that the placed one is kept. A later one may edit the graph that it is given.
OPTIMIZATION_PASSES: tuple[Callable[[StepGraph], StepGraph], ...] = (grappler.optimize, metal_plugin.fuse)


def predict(trace: Trace, target: Target, *, observed_devices: Mapping[str, str] | None = None) -> Report:
    """The report on a traced step. `observed_devices`, by node name, overrule the placer with those of a real run."""
    with collector_paused():
        context = analyze(trace, target, observed_devices=observed_devices)
        report = report_of(context)
        context.placed.discard()
        context.optimized.discard()
        del context  # while the collector is still paused
        return report


def analyze(trace: Trace, target: Target, *, observed_devices: Mapping[str, str] | None = None) -> RuleContext:
    """Run every pass and analysis. Nothing changes the result afterwards."""
    with collector_paused():
        placed = complete_origins(place_step(trace, target))
        if observed_devices is not None:
            placed = with_devices(placed, observed_devices)
        optimized = placed
        for run in OPTIMIZATION_PASSES:
            optimized = run(optimized)
        liveness = Liveness(placed, optimized)
        return RuleContext(placed, optimized, liveness, assign_roles(placed, liveness), StepCost(optimized, liveness))


def report_of(context: RuleContext) -> Report:
    with collector_paused():
        trace, target = context.trace, context.target
        findings = run_rules(context)
        ops, edges = records.ops_and_edges(context, findings)
        return Report(
            target=target.name,
            findings=findings,
            unchecked=(*trace.unchecked, *unchecked_by_rules(context), *target.caveats),
            caveats=target.caveats,
            subject=trace.subject,
            op_records=ops,
            edge_records=edges,
            layer_records=trace.layers,
        )

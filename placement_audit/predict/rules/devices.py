"""Report ops that are held to a device which cannot serve them, or which is not there."""

from __future__ import annotations

from collections.abc import Iterator

from placement_audit.codes import Cause
from placement_audit.graph.node import Node
from placement_audit.predict.colocation import Problem, shortest_chain
from placement_audit.predict.rules.context import RuleContext, label_of, listed, op_types, subject, variables_among
from placement_audit.report.model import Finding, Suggestion
from placement_audit.support.iterables import grouped, unique
from placement_audit.support.phrases import count


def check_colocation_conflict(context: RuleContext) -> Iterator[Finding]:
    conflicts = [problem for problem in context.placed.problems if problem.is_conflict]
    for alike in grouped(conflicts, lambda problem: (op_types(problem.culprits), problem.devices)):
        yield _finding(context, alike)


def _anchors(problem: Problem) -> list[Node]:
    return variables_among(problem.pinned_members) or problem.pinned_members


def _finding(context: RuleContext, problems: list[Problem]) -> Finding:
    first, trace = problems[0], context.trace
    culprits = [node for problem in problems for node in problem.culprits]
    anchors = [found[0] for problem in problems if (found := _anchors(problem))]
    variables = unique(label_of(node) for node in variables_among(anchors))
    starts = anchors[:1] if _anchors(first) else [n for n in first.members if n.requested][:1] or first.culprits[:1]
    chain = shortest_chain(first.members, starts, set(first.culprits) - set(starts))
    layers = unique(node.origin.layer for node in (*anchors, *culprits))
    readers = [node for node in first.members if node.origin.layer in layers]
    source = context.source_of([*first.culprits, *readers], layers)
    ops = op_types(culprits)

    if not first.devices:
        cause = Cause("no-common-device")
        message = f"{listed(ops)} must share a device, and no device can run them all"
        notes = [note for d in ("GPU", "CPU") for note in context.kernel_notes(culprits, d)]
    else:
        device = first.devices[0]
        cause = Cause("pinned-group", (device,))
        held = count(len(variables), "variable") if len(variables) > 1 else variables[0] if variables else "ops"
        if variables and trace.optimizer and all(node.origin.phase == "optimizer" for node in culprits):
            message = f"{trace.optimizer} cannot update {held} on the {device}"
            notes = context.kernel_notes(culprits, device)
            notes += context.compile_notes(source)
        else:
            message = f"{listed(ops)} must share the {device} with {held} pinned there, and cannot"
            notes = context.kernel_notes(culprits, device, named=ops)
        if len(variables) > 1:
            notes.append(f"the variables are {listed(variables, 3)}")

    return context.finding(
        "colocation-conflict",
        f"{message}, {context.will_raise}",
        culprits,
        cause=cause,
        layers=layers,
        source=source,
        notes=notes,
        variables=variables,
        chain=tuple(node.full_name for node in chain),
    )


_SAME_SCOPE = Suggestion(
    'build and compile the model under the same tf.device("CPU") as the step, or hide the GPU',
    detail="A variable stays on the device on which it was made.",
    id="same-scope",
)


def check_devices_while_placing(context: RuleContext) -> Iterator[Finding]:
    problems = [p for p in context.placed.problems if p.cause in ("two-devices", "no-such-device")]
    for alike in grouped(problems, lambda problem: (problem.cause, frozenset(problem.devices))):
        nodes = unique(node for problem in alike for node in problem.culprits)
        variables = variables_among(node for problem in alike for node in problem.members)
        devices = tuple(sorted(alike[0].devices))
        notes = _where_they_are(variables)
        if alike[0].cause == "no-such-device":
            message = f"{subject(op_types(nodes), 'asks', 'ask')} for {devices[0]}, which the target does not have"
        else:
            message = f"{subject(op_types(nodes), 'is', 'are')} tied to both {devices[0]} and {devices[1]}"
        if not context.trace.soft_placement:
            notes.append("soft placement is off, so TensorFlow may not overrule a device scope")
        cause, labels = Cause(alike[0].cause, devices), tuple(map(label_of, variables))
        yield context.finding("device-mismatch", message, nodes, cause=cause, notes=notes, variables=labels)


def check_devices_of_compiled_functions(context: RuleContext) -> Iterator[Finding]:
    """A function that XLA compiles runs on one device, and cannot reach a variable on another."""
    running = {body.caller and body.caller.placed for body in context.optimized.bodies}
    elsewhere = [
        (body.caller, node)
        for body in context.placed.bodies
        if body.compiled and body.caller in running and not (body.caller and body.caller.frame.compiled)
        for node in variables_among(body.nodes)
        if node.assigned != node.device and (node.device == "CPU" or context.target.has_xla)
    ]
    for alike in grouped(elsewhere, lambda pair: pair[1].device):
        calls = unique(call for call, _ in alike)
        variables = variables_among(node for _, node in alike)
        device, other = variables[0].device, variables[0].assigned
        layers = unique(node.variable.layer for node in variables if node.variable)
        what = "the step" if context.placed.is_compiled_whole else "a function"
        if calls and all(call.origin.phase == "optimizer" for call in calls):
            what = "the optimizer's update"
        yield context.finding(
            "device-mismatch",
            f"XLA compiles {what} for the {device}, with variables on the {other}, {context.will_raise}",
            calls,
            cause=Cause("compiled-on-other-device", (device,)),
            layers=layers,
            notes=(*_where_they_are(variables), "compiled code can use only the variables of its own device"),
            suggestions=(_SAME_SCOPE,) if device == "CPU" else (),
        )


def _where_they_are(variables: list[Node]) -> list[str]:
    by_device = grouped(variables, lambda node: node.assigned)
    return [f"on the {same[0].assigned}: {listed(map(label_of, same), 3)}" for same in by_device]


def check_no_gpu(context: RuleContext) -> Iterator[Finding]:
    if context.trace.has_gpu:
        return
    if context.target.has_gpu:
        cause, note = "hidden", "the program hides it with tf.config.set_visible_devices"
    else:
        cause = "absent"
        note = 'to predict a Mac from here, use target="metal"; if this machine has a GPU, run `placement-audit doctor`'
    yield Finding("no-gpu", "No GPU is visible, so every op runs on the CPU", notes=(note,), cause=Cause(cause))

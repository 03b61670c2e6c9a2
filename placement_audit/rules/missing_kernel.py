"""Report an op that has no kernel on the device that it is held to, before Grappler or after."""

from __future__ import annotations

from collections.abc import Iterator

from placement_audit import advice
from placement_audit.codes import Cause, Code
from placement_audit.ir.graph import Node, Rewrite
from placement_audit.ir.op_facts import PLUMBING
from placement_audit.passes.grappler import arithmetic, constant_folding
from placement_audit.report.model import Finding
from placement_audit.rules.context import RuleContext
from placement_audit.rules.wording import (
    grouped,
    kernel_notes,
    label_of,
    lacking,
    listed,
    op_types,
    part_of_step,
    subject,
    variables_among,
    will_raise,
)

CODE: Code = "missing-kernel"


def check(context: RuleContext) -> Iterator[Finding]:
    yield from _while_placing(context)
    yield from _while_creating_variables(context)
    yield from _after_grappler(context)


def _while_placing(context: RuleContext) -> Iterator[Finding]:
    target = context.target
    problems = [p for p in context.placed.problems if p.cause in ("no-kernel", "held-to-device") and not p.is_conflict]
    for alike in grouped(problems, lambda problem: (problem.devices, problem.culprits[0].origin.source)):
        nodes, devices = [node for problem in alike for node in problem.culprits], alike[0].devices
        ops, where = op_types(nodes), part_of_step(context.trace, nodes)
        notes = [note for d in devices for note in kernel_notes(target, lacking(nodes, d), d, named=ops)]
        if context.placed.support(nodes[0].kind).ambiguous:
            cause = Cause("ambiguous-kernel")
            message = f"{subject(ops, 'has', 'have')} two kernels with an equal claim"
            notes = [f"{target.description} registers it twice, which TensorFlow treats as an error"]
        elif alike[0].cause == "no-kernel":
            cause = Cause("no-kernel")
            message = f"{listed(ops)}{where} cannot run on any device"
        else:
            cause = Cause("single-device-body" if nodes[0].frame.single_device else "held-to-device", devices)
            message = f"{listed(ops)}{where} must run on the {devices[0]} and cannot"
            if nodes[0].frame.single_device:
                notes.append(f"it is in the body of {nodes[0].frame.function}, which runs whole on one device")
            elif not context.trace.soft_placement:
                notes.append("soft placement is off, so TensorFlow may not choose another device")
        yield context.finding(
            CODE, f"{message}, so {will_raise(context.trace)}", nodes, cause=cause, notes=tuple(notes)
        )


def _while_creating_variables(context: RuleContext) -> Iterator[Finding]:
    """A variable goes wherever its handle can, and its first value is then assigned there."""
    target = context.target
    on_gpu = [node for node in variables_among(context.placed.bodies[0].nodes) if node.assigned == "GPU"]
    for nodes in grouped(on_gpu, lambda node: node.argument and node.argument.dtype):
        dtype = nodes[0].argument.dtype if nodes[0].argument else ""
        if target.kernels.find("AssignVariableOp", "GPU", {"dtype": dtype}) is None:
            yield context.finding(
                CODE,
                f"A {dtype} variable cannot be created on the GPU",
                nodes,
                cause=Cause("variable-dtype", (dtype,)),
                op_types=("AssignVariableOp",),
                variables=tuple(map(label_of, nodes)),
                notes=(f"AssignVariableOp has no {dtype} GPU kernel in {target.description}",),
            )


def _after_grappler(context: RuleContext) -> Iterator[Finding]:
    """The placer gave every op a device that has its kernel, but Grappler's new ops only inherit a device."""
    found = [
        (node, node.rewrite)
        for node in context.optimized.nodes
        if node.rewrite
        and node.rewrite.pass_name in (arithmetic.PASS, constant_folding.PASS)
        and node.op not in PLUMBING
        and node.device not in context.optimized.support(node.kind).devices
        and context.roles[node] != "conflict"
    ]

    def cause(pair: tuple[Node, Rewrite]) -> object:
        node, rewrite = pair
        return node.op, rewrite.pattern, node.device, node.kind.attrs.get("T"), node.origin.source

    for alike in grouped(found, cause):
        (first, rewrite), nodes = alike[0], [node for node, _ in alike]
        yield context.finding(
            CODE,
            f"TensorFlow turns {rewrite.pattern} into {first.op}, which cannot run on the {first.device}, "
            f"so {will_raise(context.trace)}",
            nodes,
            cause=Cause("grappler-rewrite", (first.op, rewrite.pass_name, rewrite.pattern, first.placed.op)),
            notes=(
                *kernel_notes(context.target, [first.kind], first.device, named=(first.op,)),
                f"Grappler does this after placement, so the log shows {first.placed.op} and looks right",
            ),
            suggestions=(advice.turn_off_pass(first.op, rewrite.pass_name),),
        )

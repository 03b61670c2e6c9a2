"""Report ops that lack the kernel or the compiler which they need, or which the table cannot judge."""

from __future__ import annotations

from collections.abc import Iterator

from placement_audit.codes import Cause
from placement_audit.graph.node import Node, Provenance
from placement_audit.graph.op_facts import PLUMBING, needs_xla
from placement_audit.predict.grappler import arithmetic, constant_folding
from placement_audit.predict.lowering import must_compile
from placement_audit.predict.rules.context import RuleContext, label_of, listed, op_types, subject, variables_among
from placement_audit.report import advice
from placement_audit.report.model import Finding
from placement_audit.support.iterables import grouped
from placement_audit.targets.releases import FIRST_MACOS_WITH_BFLOAT16


def check_kernels_while_placing(context: RuleContext) -> Iterator[Finding]:
    target = context.target
    problems = [p for p in context.placed.problems if p.cause in ("no-kernel", "held-to-device") and not p.is_conflict]
    for alike in grouped(problems, lambda problem: (problem.devices, problem.culprits[0].origin.source)):
        nodes, devices = [node for problem in alike for node in problem.culprits], alike[0].devices
        ops, where = op_types(nodes), context.part_of_step(nodes)
        notes = [note for d in devices for note in context.kernel_notes(nodes, d, named=ops)]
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
        yield context.finding("missing-kernel", f"{message}, {context.will_raise}", nodes, cause=cause, notes=notes)


def check_kernels_of_variables(context: RuleContext) -> Iterator[Finding]:
    """A variable goes wherever its handle can, and its first value is then assigned there."""
    target = context.target
    on_gpu = [node for node in variables_among(context.placed.bodies[0].nodes) if node.assigned == "GPU"]
    for nodes in grouped(on_gpu, lambda node: node.argument and node.argument.dtype):
        dtype = nodes[0].argument.dtype if nodes[0].argument else ""
        if target.kernels.find("AssignVariableOp", "GPU", {"dtype": dtype}) is None:
            yield context.finding(
                "missing-kernel",
                f"A {dtype} variable cannot be created on the GPU",
                nodes,
                cause=Cause("variable-dtype", (dtype,)),
                op_types=("AssignVariableOp",),
                variables=tuple(map(label_of, nodes)),
                notes=(f"AssignVariableOp has no {dtype} GPU kernel in {target.description}",),
            )


def check_kernels_after_grappler(context: RuleContext) -> Iterator[Finding]:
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

    def cause(pair: tuple[Node, Provenance]) -> object:
        node, rewrite = pair
        return node.op, rewrite.pattern, node.device, node.kind.attrs.get("T"), node.origin.source

    for alike in grouped(found, cause):
        (first, rewrite), nodes = alike[0], [node for node, _ in alike]
        yield context.finding(
            "missing-kernel",
            f"TensorFlow turns {rewrite.pattern} into {first.op}, which cannot run on the {first.device}, "
            + context.will_raise,
            nodes,
            cause=Cause("grappler-rewrite", (first.op, rewrite.pass_name, rewrite.pattern, first.placed.op)),
            notes=(
                *context.kernel_notes([first], first.device, named=(first.op,)),
                f"Grappler does this after placement, so the log shows {first.placed.op} and looks right",
            ),
            suggestions=(advice.turn_off_pass(first.op, rewrite.pass_name),),
        )


_IDLE = ("_Arg", "Const", "Identity", "NoOp", "ReadVariableOp")


def check_xla_unsupported(context: RuleContext) -> Iterator[Finding]:
    if context.target.has_xla:
        yield from _without_xla_kernel(context)
    elif context.placed.default_device == "GPU" and context.placed.is_compiled_whole:
        source = context.trace.compile_source or context.source_of(context.placed.nodes, ())
        message = f"jit_compile is on, {context.will_raise}"
        yield Finding(
            "xla-unsupported", message, source=source, notes=(_no_compiler(context),), cause=Cause("whole-step")
        )
    else:
        yield from _compiled_functions(context)
        yield from _ops_that_need_xla(context)


def unchecked(context: RuleContext) -> Iterator[str]:
    dtypes_on_gpu = {out.dtype for node in context.optimized.nodes if node.device == "GPU" for out in node.outputs}
    if context.target.plugin and "bfloat16" in dtypes_on_gpu:
        yield f"This step computes in bfloat16 on the GPU, which needs macOS {FIRST_MACOS_WITH_BFLOAT16} or later."
    if not context.target.has_xla:
        return
    if context.placed.is_compiled_whole:
        yield (
            "XLA compiles the whole step into one launch, so no op is placed on its own and none can fall back. "
            "Each op was checked for an XLA kernel; whether XLA accepts their shapes and constants was not."
        )
    elif any(body.compiled for body in context.placed.bodies):
        yield "XLA compiles some functions. Their ops were checked for XLA kernels, not their shapes and constants."


def _no_compiler(context: RuleContext) -> str:
    return f"{context.target.description} has no XLA compiler"


def _compiled_functions(context: RuleContext) -> Iterator[Finding]:
    trace = context.trace
    calls = [
        node
        for node in context.placed.nodes
        if node.kind.callees and must_compile(node) and node.device == "GPU" and context.liveness.worker(node)
    ]
    for alike in grouped(calls, lambda call: call.origin.phase == "optimizer" or call.origin.source):
        notes = [_no_compiler(context)]
        if alike[0].origin.phase == "optimizer":
            cause, what = Cause("compiled-optimizer"), f"{trace.optimizer or 'The optimizer'}'s update"
            notes += context.compile_notes(context.source_of(alike, ()))
        else:
            body = trace.functions[alike[0].kind.callees[0]].nodes
            inside = listed((node.kind.op for node in body if node.kind.op not in _IDLE), 3)
            cause, what = Cause("compiled-function"), f"A function around {inside or 'nothing'}"
        message = f"{what} must be compiled with XLA, {context.will_raise}"
        yield context.finding("xla-unsupported", message, alike, cause=cause, notes=notes)


def _ops_that_need_xla(context: RuleContext) -> Iterator[Finding]:
    nodes = [node for node in context.optimized.nodes if needs_xla(node.op) and node.device == "GPU"]
    for alike in grouped(nodes, _line_or_layer):
        message = f"{subject(op_types(alike), 'runs', 'run')} only through XLA, {context.will_raise}"
        notes = _no_compiler(context), "jit_compile=False does not help: the op's own kernel calls the compiler"
        yield context.finding(
            "xla-unsupported", message, alike, cause=Cause("op-needs-xla", op_types(alike)), notes=notes
        )


def _without_xla_kernel(context: RuleContext) -> Iterator[Finding]:
    table = context.target.kernels
    if table.find("Identity", "XLA_GPU_JIT", {}) is None:
        return  # the table lists no XLA kernels: `unknown-op` says so
    nodes = [
        node
        for body in context.placed.bodies
        if body.compiled
        for node in body.nodes
        if node.device == "GPU"
        and context.roles[node] == "compute"
        and context.liveness.has_lasting_effect(node)
        and table.knows(node.op)
        and table.find(node.op, "XLA_GPU_JIT", node.kind.attrs) is None
    ]
    for alike in grouped(nodes, _line_or_layer):
        message = f"{subject(op_types(alike), 'has', 'have')} no XLA kernel, in a function that XLA must compile"
        notes = ("without jit_compile, each op is placed on its own",)
        yield context.finding(
            "xla-unsupported", message, alike, cause=Cause("no-xla-kernel", op_types(alike)), notes=notes
        )


def _line_or_layer(node: Node) -> str | None:
    return node.origin.source or node.origin.layer


def check_unknown_op(context: RuleContext) -> Iterator[Finding]:
    target = context.target
    for nodes in grouped(context.roles.nodes_with("unknown"), lambda node: node.op):
        op = nodes[0].op
        if op == "EagerPyFunc" and target.kernels.knows(op):
            cause, message = "python-code", "EagerPyFunc runs Python code, whose ops are not in the graph"
            note = "each of them is placed as it runs: `placement-audit run` shows where"
        else:
            cause, message = "not-in-table", f"{op} is not in the kernel table of {target.name}"
            note = f"it is a custom op, or is newer than TensorFlow {target.tensorflow}; its device here is a guess"
        yield context.finding("unknown-op", message, nodes, cause=Cause(cause), notes=(note,))
    compiled = any(body.compiled and body.nodes and body.nodes[0].device == "GPU" for body in context.placed.bodies)
    if compiled and target.has_xla and target.kernels.find("Identity", "XLA_GPU_JIT", {}) is None:
        message = f"XLA compiles part of the step, and {target.name} does not list what XLA supports"
        yield Finding("unknown-op", message, cause=Cause("no-xla-table"))

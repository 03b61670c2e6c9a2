"""The findings for a placement log: what ran on the CPU, and whether it matters."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from itertools import pairwise

from placement_audit.codes import Cause
from placement_audit.report import advice
from placement_audit.report.model import Finding, PlacedOp, Suggestion
from placement_audit.support import phrases
from placement_audit.support.iterables import grouped
from placement_audit.targets.defects.fixes import ACTIVATIONS, BIAS_ADDS, CONTRACTIONS
from placement_audit.targets.defects.graph_pass import LOST_RELU
from placement_audit.troubleshoot.logs import guess_roles, messages
from placement_audit.troubleshoot.logs.loss_curve import CHECK
from placement_audit.troubleshoot.logs.placement_log import MAX_NODES, Executed, Placement, PlacementLog, is_function
from placement_audit.troubleshoot.logs.platform import LogFindings, Platform, no_gpu

_LIMITS = (
    "A placement log has no dtypes or shapes: fallbacks were told from bookkeeping by each op's type and scope, and "
    "are not ranked by size. audit() has both."
)
_LOOP = re.compile(r"/body/_\d+/|(?:^|/)while(?:_\d+)?/")
_HOST_MEMORY_ON_MAC = {"Pack", "ReverseV2"}


def fallback_findings(log: PlacementLog, platform: Platform) -> LogFindings | None:
    """What the placement lines show. Returns None if the text has none."""
    placements = [placement for placement in log.placements if not placement.eager_op]
    ops = _with_unique_names([*_placed_ops(placements, platform), *_eager_ops(log, placements)])
    if not ops and not log.unreadable:
        return None
    if ops and not platform.announced_gpu and all(op.device == "CPU" for op in ops):
        ops = [op._replace(role=guess_roles.role_of(op.op)) for op in ops]
        return LogFindings([no_gpu("every op in the log is on the CPU, and no line shows a GPU")], ops=ops)
    result = LogFindings(ops=ops)
    result.add(*_findings(ops, platform), *_gaps(log, placements, ops))
    # A caller that knows the machine looks for its defects in the graph itself.
    if platform.target is None and (platform.is_metal or platform.may_be_a_mac):
        result.add(*_wrong_numbers([op for op in ops if op.role != "plumbing"], platform))
    result.unchecked.append(_LIMITS)
    hidden = sorted({op.op for op in ops if op.op in _HOST_MEMORY_ON_MAC and op.role == "compute"})
    if hidden and platform.may_be_metal:
        result.unchecked.append(f"On a Mac, {' and '.join(hidden)} may be logged on the GPU yet work in host memory.")
    return result


def _wrong_numbers(ops: Sequence[PlacedOp], platform: Platform) -> Iterator[Finding | str]:
    """The defects that a log hints at. It is written before the plugin's pass, and has no edges."""

    def scopes_with(op_types: Container[str]) -> set[str]:
        return {messages.scope_of(op.name) for op in ops if op.op in op_types and op.device != "CPU"} - {""}

    recurrent = scopes_with({"CudnnRNNV3"})
    if any(op.op == "Sum" and messages.scope_of(op.name) in recurrent for op in ops):  # Keras sums a mask for lengths
        yield "A Mac's GPU ignores the mask that an LSTM or GRU has here, unless `enable_rewrites()` was on."
    dense = scopes_with(CONTRACTIONS.keys() - {"Conv2D"}) & scopes_with(BIAS_ADDS)
    lost = [
        op
        for before, op in pairwise(ops)
        # An activation that is a layer of its own is logged right after the bias.
        if messages.scope_of(before.name if before.op in BIAS_ADDS else op.name) in dense
        if op.op in ACTIVATIONS and op.device != "CPU"
    ]
    if lost and not (platform.is_metal or platform.is_mac):
        yield "A Mac's GPU would skip the ReLU after a Dense layer, and the log does not show which GPU this is."
    elif lost:
        yield Finding(
            "known-defect",
            LOST_RELU.possible_title,
            op_types=tuple(sorted({op.op for op in lost})),
            ops=tuple(op.name for op in lost),
            layers=messages.layers_of(op.name for op in lost),
            notes=(LOST_RELU.effect, *LOST_RELU.evidence.lines(), "the log does not show whether that pass was off"),
            suggestions=(CHECK, *map(advice.for_fix, LOST_RELU.fixes)),
            consequence="wrong-numbers",
            cause=Cause("defect", (LOST_RELU.name,)),
            certain=False,
        )


def _placed_ops(placements: Sequence[Placement], platform: Platform) -> Iterator[PlacedOp]:
    for placement in placements:
        function = guess_roles.PlacedFunction(placement, on_mac=platform.is_metal)
        for node in placement.nodes.values():
            role = function.role(node)
            yield PlacedOp(
                node.name,
                guess_roles.unfused(node.op),
                node.device,
                role=role,
                layer=messages.layer_of(node.name),
                on_host=node.device == "CPU" or role in ("fallback", "unknown"),
                repeats=None if _LOOP.search(node.name) else 1,
                function=placement.function,
                observed=node.device,
            )


def _eager_ops(log: PlacementLog, placements: Sequence[Placement]) -> Iterator[PlacedOp]:
    executions = log.executions or Counter(
        Executed(node.op, node.device) for placement in log.placements if (node := placement.eager_op)
    )
    has_step = any(guess_roles.PlacedFunction(placement).is_keras_step for placement in placements)
    for executed, times in executions.items():
        op, device = guess_roles.unfused(executed.name), executed.device
        role = guess_roles.eager_role(executed, executions, has_step)
        yield PlacedOp(op, op, device, role=role, on_host=device == "CPU", repeats=times, observed=device)


def _with_unique_names(ops: Sequence[PlacedOp]) -> list[PlacedOp]:
    """List a node that several functions share once, and number one that only shares its name."""
    counts = Counter[str]()
    listed = []
    for first, *_ in grouped(ops, lambda op: (op.name, op.op, op.device, op.role)):
        counts[first.name] += 1
        listed.append(first if counts[first.name] == 1 else first._replace(name=f"{first.name}#{counts[first.name]}"))
    return listed


def _findings(ops: Sequence[PlacedOp], platform: Platform) -> Iterator[Finding]:
    on_gpu = {op.op for op in ops if op.device != "CPU"}
    by_cause = grouped((op for op in ops if op.role == "fallback"), lambda op: _cause(op, on_gpu))
    for members in sorted(by_cause, key=len, reverse=True):
        yield _fallback(_cause(members[0], on_gpu), members, platform)
    if expected := [op for op in ops if op.role == "host-work"]:
        op_types = tuple(sorted({op.op for op in expected}))
        yield Finding(
            "host-work",
            "Counters, seeds, metrics, input and set-up stay on the CPU, as expected "
            f"({phrases.join_truncated(op_types, 4)})",
            op_types=op_types,
            ops=tuple(op.name for op in expected),
            cause=Cause("bookkeeping"),
        )


def _cause(op: PlacedOp, on_gpu: set[str]) -> str:
    """The kind of its finding's `Cause` or, for an op without a kernel, what it shares with its gradients."""
    if op.device != "CPU":
        return "host-memory-kernel"
    if op.op.startswith("TensorList") or (op.op == "AddN" and op.repeats is None):
        return "rnn-loop"
    if op.op in on_gpu or guess_roles.is_general(op.op):
        return "dtype-or-scope"
    return op.op.removesuffix("Grad").removesuffix("BackpropInput").removesuffix("BackpropFilter")


def _fallback(cause: str, members: Sequence[PlacedOp], platform: Platform) -> Finding:
    op_types = tuple(sorted({op.op for op in members}))
    listed = phrases.join_truncated(op_types, 4)
    notes: list[str] = []
    supplied: list[Suggestion] = []
    if cause == "rnn-loop":
        message = f"A loop visits the CPU at every iteration ({listed})"
        supplied = platform.rewrite_advice(op_types)
    elif cause == "host-memory-kernel":
        message = f"{listed} is logged on the GPU, but on a Mac it works in host memory"
        supplied = platform.rewrite_advice(op_types)
    elif cause == "dtype-or-scope":
        message = f"{listed} ran on the CPU ({phrases.count(len(members), 'node')}), although a GPU runs such ops"
        notes = ["either their dtype has no GPU kernel, as with float64 on a Mac, or a tf.device scope put them there"]
    else:
        message = f"{listed} ran on the CPU ({phrases.count(len(members), 'node')})"
        cause = "no-gpu-kernel"
        notes, supplied = platform.kernel_advice(op_types, {})
    names = tuple(op.name for op in members)
    forward = [name for name in names if not messages.is_gradient(name)]
    return Finding(
        "cpu-fallback",
        message,
        op_types=op_types,
        ops=names,
        layers=messages.layers_of(forward or names[:1]),
        notes=tuple(notes),
        suggestions=(*supplied, *advice.for_fallback(op_types)),
        cause=Cause(cause),
    )


def _gaps(log: PlacementLog, placements: Sequence[Placement], ops: Sequence[PlacedOp]) -> Iterator[str]:
    """Each reason why this log cannot be called clean."""
    if undecided := [op for op in ops if op.role == "unknown"]:
        op_types = phrases.join_truncated(sorted({op.op for op in undecided}), 6)
        yield (
            f"The log cannot tell whether {op_types} on the CPU ({undecided[0].name.partition('#')[0]}, of "
            f"{phrases.count(len(undecided), 'node')}) handle a model's data or only indices, or lie in a branch that "
            "is never taken."
        )
    if log.unreadable:
        yield f"{phrases.count(log.unreadable, 'line')} of the placement log could not be read."
    if log.overflowed:
        yield f"Only the first {MAX_NODES:,} nodes of the placement log were read."
    if not placements:
        calls = [executed.name for executed in log.executions if is_function(executed.name)]
    else:
        placed = {_family(placement.function or "") for placement in placements}
        steps = (executed.name for executed in log.executions if Placement(function=executed.name).is_step)
        calls = [step for step in steps if _family(step) not in placed]
    if calls:
        yield f"The log does not show the ops inside {calls[0]}: their lines are cut off, or XLA compiled it whole."
    elif placements and _is_cut_off(placements):
        yield "The placement log is cut off in the middle of a function."
    elif ops and not _shows_work(ops):
        yield "The placement log shows only set-up, and ends before any computation."


def _family(function: str) -> str:
    return function.rstrip("0123456789")


def _is_cut_off(placements: Sequence[Placement]) -> bool:
    """Whether the first function lacks its arguments, or the last one its results."""
    first, last = ({node.op for node in placements[at].nodes.values()} for at in (0, -1))
    return (placements[0].is_step and "_Arg" not in first) or (
        not placements[-1].function and "_Arg" in last and "_Retval" not in last and len(last) > 2
    )


def _shows_work(ops: Sequence[PlacedOp]) -> bool:
    creates_variables = any(op.op == "VarHandleOp" for op in ops)
    return any(
        op.role == "fallback"
        or (op.role == "compute" and (op.function or guess_roles.is_computation(op.op) or not creates_variables))
        for op in ops
    )

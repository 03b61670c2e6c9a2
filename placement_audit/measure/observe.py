"""Run an audited step for real, beside its prediction. Where they differ, the run wins and the report says so."""

from __future__ import annotations

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from placement_audit.graph.trace import Trace
from placement_audit.measure import graph_jobs
from placement_audit.measure.packing import pack
from placement_audit.measure.worker import Failure
from placement_audit.predict.pipeline import predict
from placement_audit.report import advice
from placement_audit.report.model import Finding, PlacedOp, Report
from placement_audit.support import phrases
from placement_audit.support.iterables import grouped, unique
from placement_audit.targets import Target, live
from placement_audit.troubleshoot.logs.placement_log import Placement
from placement_audit.troubleshoot.logs.reader import LogReader

_RENAMINGS = re.compile(r"_tfg_inlined_\S{1,500}?_\d+(?=/|$)|/_\d+(?=/|$)")
_RAISED_BY_THE_PLACER = ("colocation-conflict", "device-mismatch")

_NO_GPU = Finding(
    "no-gpu",
    "Nothing was observed, because TensorFlow sees no GPU here",
    notes=("the rest of this report is predicted; leave out observe=True to judge by the prediction alone",),
    suggestions=(advice.DOCTOR,),
)


class Observation(NamedTuple):
    devices: Mapping[str, str]  # by the op's name
    started: bool  # the function was placed, and began to run
    failure: Failure | None
    errors: list[Finding]  # the failure, where it is a matter of placement


def observe(trace: Trace, predicted: Report, inputs: Any) -> Report:
    """Run `trace` once, on copies of its variables. `inputs` is any structure that holds the user's arrays."""
    if not live.has_gpu():
        others = [each for each in predicted.findings if each.code != "no-gpu"]
        return dataclasses.replace(predicted, findings=(*others, _NO_GPU))
    machine = live.read()
    seen = _run(trace, inputs, predicted.op_records, machine)
    moved = [op for op in predicted.op_records if seen.started and seen.devices.get(op.name, op.device) != op.device]
    errors = [finding for finding in predicted.findings if finding.severity == "error"]
    refuted = [error for error in errors if _is_refuted(error, seen)]
    surprises = [error for error in seen.errors if not any(_same_cause(error, each) for each in errors)]

    judged = predict(trace, machine, observed_devices=seen.devices) if moved or refuted else predicted
    of_the_target = judged if machine.name == predicted.target else predicted  # another GPU has other defects
    findings = [
        *(error for error in errors if error not in refuted),
        *(_located(error, predicted.op_records) for error in surprises),
        *(finding for finding in judged.findings if finding.severity != "error" and finding.code != "known-defect"),
        *(finding for finding in of_the_target.findings if finding.code == "known-defect"),
        *_moves(() if refuted else moved, seen.devices),  # the devices of a graph that was to fail were only a guess
        *(_mismatch(f"The real run got past a predicted {error.code}", error) for error in refuted),
        *(_mismatch(f"The real run raised a {error.code} that was not predicted", error) for error in surprises),
    ]
    inconclusive = seen.failure is not None and not seen.errors and (seen.failure.died or not seen.started)
    return dataclasses.replace(
        judged,
        target=predicted.target,
        basis="observed",
        findings=tuple(findings),
        op_records=tuple(op._replace(observed=seen.devices.get(op.name)) for op in judged.op_records),
        unchecked=(*_gaps(predicted, machine, seen, len(errors) - len(refuted)), *judged.unchecked),
        judged=judged.judged and not inconclusive,
    )


def _run(trace: Trace, inputs: Any, ops: Sequence[PlacedOp], machine: Target) -> Observation:
    reader, failure = LogReader(), None
    with graph_jobs.graph_worker(with_gpu=True, log_placement=True) as worker:
        try:
            worker.run(graph_jobs.call, pack(trace, inputs))
        except Failure as raised:
            failure = raised
        reader.feed(f"{worker.log()}\n{failure.message if failure else ''}\n")
    errors = [finding for finding in reader.report(machine).findings if failure and finding.severity == "error"]
    devices = _observed_devices(ops, reader.placements, trace.entry)
    return Observation(devices, trace.entry in reader.executions, failure, errors)


def _observed_devices(ops: Sequence[PlacedOp], placements: Sequence[Placement], entry: str) -> dict[str, str]:
    # The log names only the function that eager code called, and not even that one if placing it fails.
    entries = [each for each in placements if each.function == entry and not each.eager_op]
    unnamed = [each for each in placements if each.function is None and not each.eager_op]
    devices: dict[str, str] = {}
    for members in grouped(ops, lambda op: op.function):
        is_named = members[0].function is None and bool(entries)
        matches = [(_matched(members, each), len(each.nodes)) for each in (entries if is_named else unnamed)]
        # Of two bodies with the same ops, the better fit has fewer besides.
        found, size = max(matches, key=lambda match: (len(match[0]), -match[1]), default=({}, 0))
        if is_named or 2 * len(found) > size:
            devices.update(found)
    return devices


def _matched(ops: Sequence[PlacedOp], placement: Placement) -> dict[str, str]:
    """Grappler works on a body before it is placed, and renames some ops: those are told by what stays of the name."""
    exact = {(node.name, node.op): {node.device} for node in placement.nodes.values()}
    alike: dict[tuple[str, str], set[str]] = defaultdict(set)
    if ops[0].function:
        for node in placement.nodes.values():
            alike[_RENAMINGS.sub("", node.name), node.op].add(node.device)
    found = {}
    for op in ops:
        name = op.name.removeprefix(f"{op.function}/") if op.function else op.name
        devices = alike.get((_RENAMINGS.sub("", name), op.op), set())
        # A counter may have passed to another op of the same type, so it cannot tell them apart.
        if len(devices) != 1 and not (op.function and _RENAMINGS.search(name)):
            devices = exact.get((name, op.op), set())
        if len(devices) == 1:
            found[op.name] = "CPU" if "CPU" in devices else "GPU"
    return found


def _is_refuted(error: Finding, seen: Observation) -> bool:
    if error.code == "incompatible-versions":
        return False
    if seen.failure is None:
        return True
    was_placed = seen.started and bool(error.ops) and all(name in seen.devices for name in error.ops)
    raised = any(_same_cause(each, error) for each in seen.errors)
    return was_placed and error.code in _RAISED_BY_THE_PLACER and not raised


def _same_cause(raised: Finding, predicted: Finding) -> bool:
    if (raised.code, predicted.code) == ("native-crash", "kernel-refusal"):  # some kernels refuse by aborting
        return True
    if raised.code != predicted.code:
        return False
    # These two messages name whichever op met the trouble, and any message may hide its culprit.
    if raised.code in ("xla-unsupported", "device-mismatch") or not raised.op_types:
        return True
    return bool({*raised.op_types} & {*predicted.op_types})


def _located(finding: Finding, ops: Sequence[PlacedOp]) -> Finding:
    """With the layers and the line of its ops. A log knows neither the layers' labels nor the user's lines."""
    names = set(finding.ops)
    layers = unique(op.layer for op in ops if op.name in names)
    source = next((op.source for op in ops if op.source and op.name in names), finding.source)
    return dataclasses.replace(finding, layers=layers or finding.layers, source=source)


def _moves(moved: Sequence[PlacedOp], devices: Mapping[str, str]) -> Iterator[Finding]:
    for ops in grouped(moved, lambda op: devices[op.name]):
        op_types = tuple(sorted({op.op for op in ops}))
        message = (
            f"{phrases.count(len(ops), 'op')} ran on the {devices[ops[0].name]}, "
            f"not on the {ops[0].device} as predicted ({phrases.join_truncated(op_types, 4)})"
        )
        yield _located(Finding("prediction-mismatch", message, op_types, tuple(op.name for op in ops)), ops)


def _mismatch(message: str, error: Finding) -> Finding:
    return Finding(
        "prediction-mismatch", message, error.op_types, error.ops, error.layers, error.source, notes=(error.message,)
    )


def _gaps(predicted: Report, machine: Target, seen: Observation, errors: int) -> Iterator[str]:
    if predicted.target != machine.name:
        yield f"The real run was on {machine.name}; the prediction is for {predicted.target}."
    if seen.failure and not seen.errors:
        stage = "was placed, but did not finish" if seen.started else "could not be run"
        yield f"In a process of its own, the step {stage}: {seen.failure}."
    if seen.errors and errors > 1:
        yield "TensorFlow stops at its first error, so the real run confirms one error at most."
    if seen.started and (unseen := sum(op.name not in seen.devices for op in predicted.op_records)):
        yield (
            f"The log does not show {phrases.count(unseen, 'op')}, whose devices are predicted: it leaves out what "
            "XLA compiles, and what Grappler removes from the body of a call, or is never reached there."
        )
    if seen.started:
        yield "The real run shows where ops ran, and did not check their numbers; `compare` does."

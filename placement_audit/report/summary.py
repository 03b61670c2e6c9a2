"""The lines that sum a report up: its verdict, what to do next, and where its ops are. Every format shares them."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from placement_audit.report.phrases import count

if TYPE_CHECKING:
    from placement_audit.report.model import Finding, Report

_BASES = {
    "predicted": "predicted",
    "observed": "observed in a real run",
    "log": "read from a log",
    "environment": "read from the environment",
}


def title(report: Report) -> str:
    return " on ".join(filter(None, (report.subject, report.target)))


def basis(report: Report) -> str:
    return _BASES[report.basis]


def verdict(report: Report) -> str:
    """The verdict speaks of placement alone, so wrong numbers are always named beside it."""
    if not report.wrong_numbers:
        return report.verdict
    return f"{report.verdict}, {'but' if report.verdict == 'clean' else 'and'} wrong numbers"


def outcome(report: Report) -> str:
    """What the verdict means, in a few words."""
    codes = Counter(finding.code for finding in report.findings)
    wrong = len(report.wrong_numbers)
    errors = sum(finding.severity == "error" for finding in report.findings)
    parts = [
        wrong and f"{count(wrong, 'cause')} of wrong numbers",
        errors and count(errors, "error"),
        codes["cpu-fallback"] and count(codes["cpu-fallback"], "CPU fallback"),
        codes["unknown-op"] and f"{count(codes['unknown-op'], 'finding')} that could not be judged",
        codes["no-gpu"] and "no GPU is visible",
        not report.judged and report.verdict == "unknown" and "too little is known to call it clean",
    ]
    if report.verdict == "clean":
        whole_step = report.basis in ("predicted", "observed")
        parts.append("no conflict and no CPU fallback" if whole_step else "nothing found that stops the GPU")
    said = ", ".join(part for part in parts if isinstance(part, str))
    accepted = sum(bool(finding.accepted) for finding in report.findings)
    every = report.passes and all(finding.accepted for finding in report.wrong_numbers)
    return f"{said} ({'all' if every else accepted} accepted)" if accepted else said


def headline(report: Report) -> str:
    return f"{verdict(report)}: {outcome(report)}"


def next_step(report: Report) -> str:
    """The one thing to do now: the worst finding's first help, or one of its others that serves more findings."""
    worst = next((f for f in report.findings if f.severity != "note" and not f.accepted), None)
    if worst is None:
        return "" if report.judged else "see what could not be checked, below"
    if not worst.suggestions:
        return f"read `placement-audit explain {worst.code}`"
    # An audit's help has the added line first or second. In a log, the second may be to give up the GPU.
    depth = 2 if report.basis in ("predicted", "observed") else 1
    served = Counter(each for f in report.findings if f is not worst for each in f.suggestions[:depth])
    best = worst.suggestions[0]
    shared = (each for each in worst.suggestions if served[each] > served[best])
    best = next((each for each in shared if each.effect != "changes-training"), best)
    return f"{best.title} (this changes training)" if best.effect == "changes-training" else best.title


def one_for_each_cause(findings: Sequence[Finding]) -> list[Finding]:
    """Show a layer's lost fused kernel inside the fallback that it causes. A report keeps both, for `allow`."""
    causes = {f.cause.details: f for f in findings if f.code == "slow-recurrent" and f.cause and f.cause.details}
    shown, explained = [], set()
    for finding in findings:
        reason = causes.get(finding.cause.details) if finding.cause and finding.cause.kind == "rnn-loop" else None
        if reason is not None and set(reason.layers) <= set(finding.layers):
            explained.add(reason)
            notes = (f"the cause (slow-recurrent): {reason.message}", *finding.notes)
            suggestions = tuple(dict.fromkeys((*finding.suggestions, *reason.suggestions)))
            finding = dataclasses.replace(finding, notes=notes, suggestions=suggestions)
        shown.append(finding)
    return [finding for finding in shown if finding.code != "slow-recurrent" or finding not in explained]


def never_runs(report: Report) -> bool:
    """Whether the step raises, so that its ops have no device, cost or time to show."""
    return report.verdict == "fails" and report.basis == "predicted"


def op_totals(report: Report) -> str:
    """Such as "412 ops: 400 on the GPU, 2 falling back, 10 others on the CPU". The table of layers counts alike."""
    total = count(len(report.op_records), "op")
    if not report.op_records or never_runs(report):
        return total if report.op_records else ""
    places = Counter("fallback" if op.role == "fallback" else op.device for op in report.op_records)
    fallbacks, on_cpu = places.pop("fallback", 0), places.pop("CPU", 0)
    shares = [
        *(f"{number:,} on the {device}" for device, number in sorted(places.items()) if device),
        fallbacks and f"{fallbacks:,} falling back",
        on_cpu and f"{count(on_cpu, 'other') if fallbacks else f'{on_cpu:,}'} on the CPU",
    ]
    return f"{total}: {', '.join(share for share in shares if isinstance(share, str))}".rstrip(": ")

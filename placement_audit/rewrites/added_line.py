"""Propose `enable_rewrites()`, once, for all the findings that it fixes."""

from __future__ import annotations

from placement_audit import advice
from placement_audit.op_rewrites import coverage
from placement_audit.op_rewrites.families.loops import MAX_STEPS
from placement_audit.op_rewrites.families.spectral import SPLIT_OPS
from placement_audit.report.model import Finding, Report
from placement_audit.rewrites.rewrite import Case, Rewrite, culprits, involves_float64

_BY_CAUSE = {"forced-xla", "grappler-exponentials", "constant-masks", "single-device-loops"}  # and not op by op


def propose(report: Report, case: Case) -> Rewrite | None:
    findings = () if case.rewritten else tuple(f for f in report.findings if rewrites_for(report, f, case))
    if not findings:
        return None
    records = dict.fromkeys(record for finding in findings for record in coverage.rewrites_for(finding, case.target))
    # What only infinities and NaN show is left to the manual.
    caveats = dict.fromkeys(r.differs for r in records if r.differs and not getattr(r, "finite_only", False))
    differences = [f"With it, {'; '.join(caveats)}."] if caveats else []
    what = f"fixes {len(findings)} of these findings" if len(findings) > 1 else "replaces these ops"
    return Rewrite(
        f"add one line, `enable_rewrites()`, which {what} as the program runs",
        advice.ADDED_LINE,
        findings,
        " ".join(["The model, and what it saves, stay as they are. `--rewrite` shows the result.", *differences]),
        keeps_update=not any(op.phase == "optimizer" for finding in findings for op in culprits(report, finding)),
    )


def rewrites_for(report: Report, finding: Finding, case: Case) -> set[str]:
    """The names of the rewrites that together fix the whole finding. Empty if any part would be left."""
    names = {record.name for record in coverage.rewrites_for(finding, case.target)}
    if finding.code in ("known-defect", "kernel-refusal"):
        return names
    if not names or involves_float64(report, finding):
        return set()
    if names & _BY_CAUSE:
        return names
    ops = culprits(report, finding)
    if "loops" in names:
        if any(op.repeats is None or op.repeats > MAX_STEPS for op in ops):
            return set()
        # These go with the loop: its lists, and the work on shapes and masks that it repeats.
        ops = [op for op in ops if op.dtype not in ("variant", "int32", "bool") and "TensorList" not in op.op]
    if "complex-numbers" in names:
        ops = [op for op in ops if not (op.op in SPLIT_OPS and (op.dtype == "complex64" or op.op == "Cast"))]
    left = {op.op for op in ops}.intersection(finding.op_types)
    return names if len(coverage.fixable(left, case.target)) == len(left) else set()

"""A report as versioned JSON, and back."""

from __future__ import annotations

import dataclasses
import json
import os
from typing import Any, get_type_hints

from placement_audit.codes import CODES
from placement_audit.errors import AuditError
from placement_audit.graph.trace import LayerInfo
from placement_audit.report import summary
from placement_audit.report.records import AnyReport, Edge, FindingRecord, PlacedOp, ReportRecord, portable, with_paths
from placement_audit.support import phrases, versioned_json
from placement_audit.version import __version__

VERSION = 1
MAX_BYTES = 10**9  # about two million ops

# The key of each table, the field of `Report` that it fills, and its rows. Any other field has its own name as its key.
_TABLES = {"layers": ("layer_records", LayerInfo), "ops": ("op_records", PlacedOp), "edges": ("edge_records", Edge)}
# Without one of these, a report could pass for clean. The tables may be dropped to save space.
_REQUIRED = ("target", "subject", "basis", "judged", "unchecked", "findings")


def dumps(report: ReportRecord) -> str:
    """The summary is indented for people; each layer, op and edge takes one line, for grep and diff."""
    original, report = report, portable(report)
    head = {
        "format": "placement-audit-report",
        "version": VERSION,
        "written_by": __version__,
        "verdict": report.verdict,
        "passes": report.passes,
        "wrong_numbers": len(summary.wrong_numbers(report)),
        "target": report.target,
        "subject": report.subject,
        "basis": report.basis,
        "relative_paths": _sources(report) != _sources(original),
        "judged": report.judged,
        **summary.times(report),
        "advice": [dataclasses.asdict(suggestion) for suggestion in report.advice],
        "unchecked": report.unchecked,
        "caveats": report.caveats,
        "steps": [dataclasses.asdict(step) for step in report.steps],
        "findings": [_finding(finding) for finding in report.findings],
    }
    parts = [json.dumps(head, indent=2, default=_plain_number).removesuffix("\n}")]
    encode = json.JSONEncoder(default=_plain_number, check_circular=False).encode
    for key, (field, _) in _TABLES.items():
        rows = ",\n    ".join(encode(row._asdict()) for row in getattr(report, field))
        parts.append(f'  "{key}": [\n    {rows}\n  ]' if rows else f'  "{key}": []')
    return ",\n".join(parts) + "\n}"


def loads(source: str | bytes | os.PathLike[str], report_class: type[AnyReport]) -> AnyReport:
    document, name = versioned_json.read_document(source, kind="report", version=VERSION, max_bytes=MAX_BYTES)
    problem = f"{name} is not a valid report"
    _refuse_unknown_codes(document.get("findings"), name)
    if missing := [key for key in _REQUIRED if key not in document]:
        raise AuditError(f'{problem}: it lacks "{missing[0]}".')
    values: dict[str, Any] = {}
    for key, (field, row) in _TABLES.items():
        values[field] = versioned_json.convert_rows(row, document.get(key, []), key=key, problem=problem)
    for field, hint in get_type_hints(report_class).items():
        if field in document and field not in values:
            values[field] = versioned_json.convert(hint, document[field], key=field, problem=problem)
    report = report_class(**values)
    report = with_paths(report, _from_here) if document.get("relative_paths") else report
    # A step's stored verdict may be from a release in which wrong numbers left it alone.
    wrong = {step for finding in summary.wrong_numbers(report) for step in finding.steps}
    steps = (
        dataclasses.replace(step, verdict="wrong-numbers") if step.name in wrong and step.verdict != "fails" else step
        for step in report.steps
    )
    return dataclasses.replace(report, steps=tuple(steps))


def _sources(report: ReportRecord) -> set[str | None]:
    tables = report.findings, report.steps, report.layer_records, report.op_records
    return {row.source for table in tables for row in table}


def _from_here(path: str) -> str:
    """In memory a path is absolute, so that it outlives a change of the working directory."""
    return os.path.abspath(os.path.expanduser(path)) if phrases.is_file(path) else path  # noqa: PTH100, PTH111


def _refuse_unknown_codes(findings: object, name: str) -> None:
    for finding in findings if isinstance(findings, list) else ():
        code = finding.get("code") if isinstance(finding, dict) else None
        if isinstance(code, str) and code not in CODES:
            raise AuditError(f"{name} has the code {code!r}, unknown to this release: upgrade placement-audit.")


def _finding(finding: FindingRecord) -> dict[str, Any]:
    derived = {"code": finding.code, "severity": finding.severity, "layer": finding.layer}
    return {**derived, **dataclasses.asdict(finding), "strict": finding.blocking and finding.verdict == "wrong-numbers"}


def _plain_number(value: object) -> Any:
    """Sizes worked out from tensor shapes can be NumPy scalars."""
    if hasattr(value, "item"):
        return value.item()
    raise TypeError(f"A report cannot hold a {type(value).__name__}")

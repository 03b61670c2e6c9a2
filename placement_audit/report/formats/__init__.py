"""Every form in which a report can be written, by name."""

from __future__ import annotations

from collections.abc import Callable

from placement_audit.report import html
from placement_audit.report.formats import code_review, graphs, json_report, text
from placement_audit.report.records import ReportRecord

_WRITERS: dict[str, Callable[[ReportRecord], str]] = {
    "json": json_report.dumps,
    "html": html.report_page,
    "markdown": code_review.to_markdown,
    "sarif": code_review.to_sarif,
    "github": code_review.to_annotations,
    "graphml": graphs.to_graphml,
    "dot": graphs.to_dot,
}
NAMES = ("text", *_WRITERS)
_SHORT_SUFFIXES = {".htm": "html", ".gv": "dot", ".md": "markdown"}
BY_SUFFIX = {f".{name}": name for name in ("json", "html", "sarif", "graphml", "dot")} | _SHORT_SUFFIXES


def render(report: ReportRecord, name: str, *, verbose: bool = False) -> str:
    return text.plain(text.report_lines(report, verbose=verbose)) if name == "text" else _WRITERS[name](report)

"""Reports as HTML, for a notebook's cell or as one file. No script, nothing fetched, and all text escaped."""

from __future__ import annotations

import functools
import os
import re
from collections import Counter
from collections.abc import Mapping
from importlib import resources
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from markupsafe import Markup

from placement_audit.report import summary
from placement_audit.report.html import layout
from placement_audit.report.records import FindingRecord, PlacedOp, ReportRecord, portable
from placement_audit.support import files, phrases

if TYPE_CHECKING:
    import jinja2

# A notebook stores every output, so a view's size is bounded whatever the model's.
MAX_FINDINGS = 30
MAX_LISTED = 200
MAX_OPEN_ROWS = 16
MAX_ROWS = 500
MAX_TIME_ROWS = 6
MAX_LINKS = 5
MAX_TYPES = 8


def fragment(template: str, **values: object) -> str:
    """A template's output with the styles, for a notebook."""
    sheet = resources.files(__name__).joinpath("templates/style.css").read_text(encoding="utf-8")
    body = _environment().get_template(template).render(values)
    # The other two classes keep MathJax from reading a name with dollar signs as a formula.
    return f'<div class="pa-root tex2jax_ignore mathjax_ignore"><style>{" ".join(sheet.split())}</style>\n{body}</div>'


def page(title: str, content: str, path: str | os.PathLike[str] | None = None) -> str:
    """A fragment as a page that stands alone. With `path`, it is also written there."""
    whole = _environment().get_template("page.html").render(title=title, content=Markup(content))
    if path is not None:
        files.write_text(path, whole + "\n")
    return whole


def report_page(report: ReportRecord, path: str | os.PathLike[str] | None = None) -> str:
    return page(f"{report.verdict}: {summary.title(portable(report))}", report_fragment(report), path)


def report_fragment(report: ReportRecord) -> str:
    report = portable(report)
    # An input layer, or a model that only holds others, has nothing to show.
    rows = [row for row in summary.layer_rows(report) if row.ops or row.codes]
    if not any(row.ops for row in rows):
        rows = []  # a log may name a layer, and tell nothing more of it
    in_full, accepted, host_work = summary.by_prominence(report)
    flagged = sorted((row for row in rows if row.status != "clean"), key=lambda row: summary.STATUSES.index(row.status))
    times = summary.time_rows(report)
    is_folded = len(rows) > MAX_OPEN_ROWS
    return fragment(
        "report.html",
        report=report,
        names=summary.Names(report),
        findings=in_full[:MAX_FINDINGS],
        times=times[:MAX_TIME_ROWS],
        rest_of_time=sum(row.share for row in times[MAX_TIME_ROWS:]),
        folds={
            "More findings": in_full[MAX_FINDINGS:],
            "Accepted findings": accepted,
            "Expected or cheap work on the CPU": host_work,
        },
        max_listed=MAX_LISTED,
        # A log lists ops, but not how they connect.
        drawing=layout.Drawing(report, rows) if report.op_records and (report.edge_records or rows) else None,
        open_rows=flagged[:MAX_OPEN_ROWS] if is_folded else rows,
        folded_rows=rows[:MAX_ROWS] if is_folded else [],
        layer_count=len(rows),
        flagged_count=len(flagged),
    )


@functools.cache
def _environment() -> jinja2.Environment:
    import jinja2  # it is slow to import

    result = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__),
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    result.globals.update(phrases=phrases, summary=summary, group_of=_group_of)
    result.filters["prose"] = _prose
    return result


def _prose(sentence: str) -> Markup:
    """Escaped, with what stands in backticks set as code."""
    pieces = re.split(r"`([^`]+)`", phrases.printable(sentence))
    return Markup().join(Markup("<code>{}</code>").format(piece) if n % 2 else piece for n, piece in enumerate(pieces))


def _printable(value: object) -> Any:
    return phrases.printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


class ShownMember(NamedTuple):
    part: Literal["pinned", "link", "culprit"]
    label: str
    caption: str = ""
    tooltip: str = ""


class ShownGroup(NamedTuple):
    size: int  # 0 where the report has no ops, as when it was read from a log
    members: list[ShownMember]  # the chain from what is pinned to a culprit, and then the other culprits
    bystanders: str


def _group_of(finding: FindingRecord, ops: Mapping[str, PlacedOp]) -> ShownGroup | None:
    """A conflict's colocation group."""
    if finding.code != "colocation-conflict" or not finding.op_types:
        return None
    nodes = [ops[name] for name in (*finding.chain[::-1], *finding.ops) if name in ops]
    group = [op for op in ops.values() if op.group == nodes[0].group] if nodes and nodes[0].group is not None else []
    if not (group or finding.chain or finding.variables):
        return None  # only the culprits are known, and the message names those
    members = _chain(finding, ops)
    # The type at the chain's end comes first.
    for op_type in sorted(finding.op_types, key=lambda op_type: not nodes or op_type != nodes[0].op)[:MAX_TYPES]:
        node = next((op for op in nodes if op.op == op_type), None)
        caption, tooltip = (f"culprit: {_kernels(node)}", node.name) if node else ("culprit", "")
        members.append(ShownMember("culprit", op_type, caption, tooltip))
    shown = {*finding.chain, *finding.ops}
    others = Counter(op.op for op in group if op.name not in shown and op.op not in finding.op_types).most_common()
    bystanders = phrases.join_truncated([f"{op} ×{n:,}" if n > 1 else op for op, n in others], MAX_TYPES)
    return ShownGroup(len(group), members, bystanders)


def _chain(finding: FindingRecord, ops: Mapping[str, PlacedOp]) -> list[ShownMember]:
    """What is pinned, and the ops between that and the culprit."""
    links = [
        ShownMember("link", ops[name].op, _kernels(ops[name]), name) if name in ops else ShownMember("link", name)
        for name in finding.chain[1:-1]
    ]
    if len(links) > MAX_LINKS:
        links[2:-2] = [ShownMember("link", "…", f"{len(links) - 4:,} more ops")]
    if not (pinned := finding.variables or finding.chain[:-1][:1]):
        return links
    node = ops.get(finding.chain[0]) if finding.chain else None
    where = f"pinned to the {node.device}" if node else "pinned"
    more = f"; {len(pinned) - 1:,} more like it" if len(pinned) > 1 else ""
    caption = f"{'variable, ' if finding.variables else ''}{where}{more}"
    return [ShownMember("pinned", pinned[0], caption, pinned[0]), *links]


def _kernels(op: PlacedOp) -> str:
    return f"{op.supported[0]} only" if len(op.supported) == 1 else " or ".join(op.supported) or "no kernel"

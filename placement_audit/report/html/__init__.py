"""Reports as HTML, for a notebook's cell or as one file. No script, nothing fetched, and all text escaped."""

from __future__ import annotations

import functools
import re
from importlib import resources
from typing import TYPE_CHECKING, Any

import jinja2
from markupsafe import Markup

from placement_audit.report import phrases, summary, tables
from placement_audit.report.formats import text
from placement_audit.report.html import conflict_chain, layout

if TYPE_CHECKING:
    from placement_audit.report.model import Finding, Report, Suggestion

# A notebook stores every output, so a view's size is bounded whatever the model's.
MAX_FINDINGS = 30
MAX_LISTED = 200
MAX_OPEN_ROWS = 16
MAX_ROWS = 500
MAX_TIME_ROWS = 6


def report_page(report: Report) -> str:
    return page(f"{summary.verdict(report)}: {summary.title(report)}", _report_body(report))


def report_fragment(report: Report) -> str:
    return fragment(_report_body(report))


def finding_fragment(finding: Finding) -> str:
    return fragment(_macros().finding_card(finding, text.Names(), conflict_chain.Groups()))


def suggestion_fragment(suggestion: Suggestion) -> str:
    return fragment(_macros().suggestion_box(suggestion))


def fragment(body: Markup) -> str:
    """`body` with the styles, for a notebook."""
    # The other two classes keep MathJax from reading a name with dollar signs as a formula.
    wrapper = Markup('<div class="pa-root tex2jax_ignore mathjax_ignore"><style>{}</style>\n{}</div>')
    return str(wrapper.format(_styles(), body))


def page(title: str, body: Markup) -> str:
    """`body` as a file that stands alone."""
    return environment().get_template("page.html").render(title=title, content=Markup(fragment(body)))


@functools.cache
def environment() -> jinja2.Environment:
    result = jinja2.Environment(
        loader=jinja2.PackageLoader("placement_audit.report.html"),
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    result.globals.update(phrases=phrases, summary=summary)
    result.filters["prose"] = _prose
    return result


def _prose(sentence: str) -> Markup:
    """Escaped, with what stands in backticks set as code."""
    pieces = re.split(r"`([^`]+)`", phrases.printable(sentence))
    return Markup().join(Markup("<code>{}</code>").format(piece) if n % 2 else piece for n, piece in enumerate(pieces))


def _printable(value: object) -> Any:
    return phrases.printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@functools.cache
def _styles() -> Markup:
    sheet = resources.files("placement_audit.report.html").joinpath("templates/style.css").read_text(encoding="utf-8")
    return Markup(" ".join(sheet.split()))


def _macros() -> Any:
    return environment().get_template("finding.html").module


def _report_body(report: Report) -> Markup:
    # An input layer, or a model that only holds others, has nothing to show.
    rows = [row for row in tables.layer_rows(report) if row.ops or row.codes]
    if not any(row.ops for row in rows):
        rows = []  # a log may name a layer, and tell nothing more of it
    quiet = [finding for finding in report.findings if finding.code == "host-work" or finding.accepted]
    loud = [finding for finding in report.findings if finding.code != "host-work" and not finding.accepted]
    loud = summary.one_for_each_cause(loud)
    flagged = sorted((row for row in rows if row.status != "clean"), key=lambda row: tables.STATUSES.index(row.status))
    times = tables.time_rows(report)
    folded = len(rows) > MAX_OPEN_ROWS
    body = (
        environment()
        .get_template("report.html")
        .render(
            report=report,
            names=text.Names(report),
            groups=conflict_chain.Groups(report),
            findings=[finding for finding in loud[:MAX_FINDINGS] if finding.severity != "note"],
            notes=[finding for finding in loud[:MAX_FINDINGS] if finding.severity == "note"],
            times=times[:MAX_TIME_ROWS],
            rest_of_time=sum(row.share for row in times[MAX_TIME_ROWS:]),
            folds={
                "More findings": loud[MAX_FINDINGS:],
                "Accepted findings": [finding for finding in quiet if finding.accepted],
                "Expected or cheap work on the CPU": [finding for finding in quiet if not finding.accepted],
            },
            max_listed=MAX_LISTED,
            drawing=layout.draw(report, rows),
            open_rows=flagged[:MAX_OPEN_ROWS] if folded else rows,
            folded_rows=rows[:MAX_ROWS] if folded else [],
            layer_count=len(rows),
            flagged_count=len(flagged),
        )
    )
    return Markup(body)

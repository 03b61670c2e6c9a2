"""A report for pull requests and code scanning: GitHub annotations, SARIF and Markdown."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from placement_audit.codes import CODES, Code
from placement_audit.report import baseline, summary
from placement_audit.report.formats import text
from placement_audit.report.records import FindingRecord, ReportRecord, portable
from placement_audit.report.summary import Names
from placement_audit.support import phrases
from placement_audit.support.iterables import unique
from placement_audit.version import __version__


def _position(finding: FindingRecord, report: ReportRecord) -> tuple[str | None, int | None]:
    """The finding's file and line, or else its layer's, or else its step's: the first that is in the repository."""
    sources = (
        finding.source,
        *(layer.source for layer in report.layer_records if layer.name == finding.layer),
        *(step.source for step in report.steps if step.name in finding.steps),
    )
    # Code hosts resolve paths from the top of the repository, whichever directory the job ran in.
    here = Path.cwd()
    repository = next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), None)
    root = repository or os.environ.get("GITHUB_WORKSPACE") or here
    for path, line in (phrases.file_position(source) for source in sources if source):
        if phrases.is_file(path) and (inside := phrases.relative(path, root)):
            return inside, line
    return None, None


def _body(finding: FindingRecord, names: Names) -> str:
    """A finding without its severity and code, which these formats carry apart."""
    headline, *rest = text.finding_lines(finding, names)
    return text.plain([headline._replace(label=""), *rest])


_MESSAGE_ESCAPES = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_PROPERTY_ESCAPES = _MESSAGE_ESCAPES | str.maketrans({":": "%3A", ",": "%2C"})


def to_annotations(report: ReportRecord) -> str:
    """Host work and accepted findings are left out: GitHub shows only ten annotations of each level for a step."""
    report, lines = portable(report), []
    names = Names(report)
    for finding in report.findings:
        if not finding.accepted and finding.code != "host-work":
            (file, line), steps = _position(finding, report), names.steps_of(finding)
            title = f"{finding.code}{f' in {steps}' if steps else ''} on {report.target}"
            # Whatever turns the job red is an error there, so that it is the first thing shown.
            level = "error" if finding.blocking else {"warning": "warning", "note": "notice"}[finding.severity]
            lines.append(_command(level, _body(finding, names), file=file, line=line, title=title))
    if not report.judged:
        reasons = "\n".join(map(phrases.printable, (summary.outcome(report), *report.unchecked)))
        lines.append(_command("error", reasons, title=f"unknown on {report.target}"))
    for each in report.advice:
        lines.append(_command("notice", text.plain(text.suggestion_lines(each)), title=f"speed on {report.target}"))
    last = summary.headline(report), summary.title(report), summary.estimate(report)
    return "\n".join([*lines, phrases.inert("; ".join(filter(None, last)))])


def _command(level: str, message: str, **properties: object) -> str:
    listed = (f"{k}={phrases.printable(str(v)).translate(_PROPERTY_ESCAPES)}" for k, v in properties.items() if v)
    return f"::{level} {','.join(listed)}::{message.translate(_MESSAGE_ESCAPES)}"


_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_ROOT = "%SRCROOT%"


def to_sarif(report: ReportRecord) -> str:
    """Host work and accepted findings are left out: GitHub opens an alert even for a result that is suppressed."""
    report = portable(report)
    findings = [finding for finding in report.findings if finding.code != "host-work"]
    codes = unique(finding.code for finding in findings if not finding.accepted)
    driver = {"name": "placement-audit", "version": __version__, "rules": [_rule(code) for code in codes]}
    level = "note" if report.judged else "error"
    notices = [{"level": level, "message": _message(phrases.printable(f"unchecked: {u}"))} for u in report.unchecked]
    run = {
        "tool": {"driver": driver},
        # To a reader of SARIF, no results from a successful run means clean.
        "invocations": [{"executionSuccessful": report.judged, "toolExecutionNotifications": notices}],
        "originalUriBaseIds": {_ROOT: {"description": {"text": "The top of the repository"}}},
        "results": list(_results(report, findings, codes)),
        "properties": {
            "verdict": report.verdict,
            "summary": summary.headline(report),
            "target": report.target,
            "subject": report.subject,
            "accepted": sum(bool(finding.accepted) for finding in findings),
            "time": summary.estimate(report),
        },
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2)


def _rule(code: Code) -> dict[str, Any]:
    return {
        "id": code,
        "name": code.title().replace("-", ""),
        "shortDescription": {"text": CODES[code].summary},
        "fullDescription": {"text": f"{CODES[code].summary}."},
        "help": {"text": f"Run `placement-audit explain {code}` for the causes and what to change."},
        "defaultConfiguration": {"level": CODES[code].severity},
    }


def _results(report: ReportRecord, findings: list[FindingRecord], codes: Sequence[Code]) -> Iterator[dict[str, Any]]:
    names = Names(report)
    seen: Counter[str] = Counter()
    for finding in findings:
        # Like a baseline's entry, it outlives a moved line and a renumbered layer, so that an alert keeps its history.
        layer = baseline.stable_name(finding.layer, names)
        identity = hashlib.sha256(json.dumps([finding.code, finding.op_types, layer]).encode()).hexdigest()[:32]
        seen[identity] += 1
        if finding.accepted:  # counted all the same, so that accepting it renumbers no other alert
            continue
        yield {
            "ruleId": finding.code,
            "ruleIndex": codes.index(finding.code),
            "level": "error" if finding.verdict == "wrong-numbers" else finding.severity,
            "message": _message(_body(finding, names)),
            "locations": [_location(finding, report)],
            # GitHub reads the second key alone.
            "partialFingerprints": dict.fromkeys(
                ("placementCause/v1", "primaryLocationLineHash"), f"{identity}:{seen[identity]}"
            ),
            "properties": {
                "opTypes": finding.op_types,
                "layers": finding.layers,
                "bytes": int(finding.bytes),
                "consequence": finding.consequence,
                "share": finding.share,
                "steps": finding.steps,
            },
        }


def _message(words: str) -> dict[str, str]:
    """Braces would make a placeholder (SARIF 3.11.5), and `[text](target)` a link (3.11.6)."""
    return {"text": words.replace("{", "{{").replace("}", "}}").replace("](", "] (")}


def _location(finding: FindingRecord, report: ReportRecord) -> dict[str, Any]:
    """GitHub refuses a whole file for one result with no physical location, so that falls back on the repository."""
    file, line = _position(finding, report)
    artifact = {"uri": quote(file or "."), "uriBaseId": _ROOT}
    location: dict[str, Any] = {"physicalLocation": {"artifactLocation": artifact, "region": {"startLine": line or 1}}}
    if finding.layers:
        location["logicalLocations"] = [{"name": name, "kind": "object"} for name in dict.fromkeys(finding.layers)]
    return location


# Besides Markdown's own, what GitHub turns into a mention, a reference, an emoji or a formula.
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~#$!@]|:(?=[\w+-]+:)")


def to_markdown(report: ReportRecord) -> str:
    return "\n\n".join(_blocks(portable(report)))


def sections_markdown(heading: str, sections: Iterable[text.Section]) -> str:
    blocks = [f"## {_escaped(heading)}"]
    for section in sections:
        blocks += [f"### {section.title}", _escaped(section.summary)]
        if section.table and section.table.rows:
            blocks.append(_table(section.table))
        if section.code:
            blocks.append(_code_block(section.code))
    return "\n\n".join(blocks)


def _escaped(words: str) -> str:
    return _MARKUP.sub(lambda match: f"\\{match[0]}", phrases.inert(words))


def _code_block(code: str) -> str:
    """Fenced by more backticks than the code holds in a row."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", code))])
    return "\n".join([f"{fence}text", *map(phrases.inert, code.split("\n")), fence])


def _table(table: text.Table) -> str:
    rows = ([_escaped(cell.strip()) for cell in row] for row in table.rows)
    lines = [[cell.capitalize() for cell in table.header], ["---"] * len(table.header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _blocks(report: ReportRecord) -> Iterator[str]:
    yield f"## {_escaped(summary.headline(report))}"
    facts = (f"{summary.title(report)} ({summary.basis(report)})", summary.op_totals(report))
    yield f"placement-audit {__version__}: {_escaped('; '.join(filter(None, facts)))}"
    for label, words in (("Next", summary.next_step(report)), ("Time", summary.estimate(report))):
        if words:
            yield f"**{label}:** {_escaped(words)}"
    for suggestion in summary.further_advice(report):
        yield _code_block(text.plain(text.suggestion_lines(suggestion)))
    if len(report.steps) > 1:
        yield _table(text.Table(("step", "line", "verdict", "time"), list(map(summary.step_row, report.steps)), 4))
    names = Names(report)
    findings = summary.one_for_each_cause([finding for finding in report.findings if finding.code != "host-work"])
    for finding in findings[: text.MAX_FINDINGS]:
        yield f"### {summary.label_of(finding)}, `{finding.code}`: {_escaped(summary.message_of(finding))}"
        if details := text.finding_lines(finding, names)[1:]:
            yield _code_block(text.plain(line._replace(label=line.label.removeprefix("  ")) for line in details))
    if rest := findings[text.MAX_FINDINGS :]:
        yield f"And {phrases.count(len(rest), 'more finding')}."
    if report.unchecked:
        yield "\n".join(f"- Unchecked: {_escaped(item)}" for item in report.unchecked)

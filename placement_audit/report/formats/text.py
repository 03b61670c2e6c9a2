"""Results as text. A report reads like a compiler's messages: a headline, the user's line, notes, then help."""

from __future__ import annotations

import sys
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from placement_audit.report import summary
from placement_audit.report.records import FindingRecord, ReportRecord, SuggestionRecord, portable
from placement_audit.report.summary import Names
from placement_audit.support import phrases
from placement_audit.support.iterables import unique

if TYPE_CHECKING:
    import rich.text


_STYLES = {"wrong numbers": "bold red", "error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
_COLOURS = {"fails": "red", "wrong-numbers": "red", "falls-back": "yellow", "unknown": "magenta", "clean": "green"}

# How much the short form shows.
MAX_FINDINGS = 20
MAX_NAMES = 3
MAX_SUGGESTIONS = 3
MAX_UNCHECKED = 5
MAX_STEPS = 10
MAX_QUOTE = 160  # characters of the user's line
MAX_COLUMN_WIDTH = 60


class Line(NamedTuple):
    label: str = ""
    body: str = ""
    label_style: str = ""
    body_style: str = ""
    wraps: bool = True  # code and tables are never re-wrapped


class Table(NamedTuple):
    header: tuple[str, ...]
    rows: Sequence[Sequence[str]]
    words: int  # how many columns hold words; the others hold numbers


class Section(NamedTuple):
    """A part of a measured result, which `compare` and `selftest` lay out once for every format."""

    title: str
    summary: str
    table: Table | None = None
    code: str = ""
    style: str = ""  # a terminal's, for the title
    continues: bool = False  # it belongs with the section before it


def section_lines(heading: str, sections: Iterable[Section]) -> Iterator[Line]:
    yield Line("", heading, body_style="bold")
    for section in sections:
        label = f"{section.title.lower()}: "
        if not section.continues:
            yield Line()
        yield Line(label, section.summary, f"bold {section.style}".strip())
        if section.table and section.table.rows:
            yield from _table_lines(section.table, "  ", "dim")
        yield from _code_lines(section.code, label)


def _code_lines(code: str, under: str) -> list[Line]:
    return [Line(" " * len(under), line, body_style="green", wraps=False) for line in phrases.printable_lines(code)]


def _table_lines(table: Table, indent: str, header_style: str) -> Iterator[Line]:
    rows = [table.header, *table.rows] if table.header else table.rows
    cells = [[phrases.printable(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), MAX_COLUMN_WIDTH) for column in zip(*cells, strict=True)]
    for number, row in enumerate(cells):
        line = "  ".join(f"{cell:{'<' if at < table.words else '>'}{widths[at]}}" for at, cell in enumerate(row))
        yield Line(indent, line.rstrip(), body_style="" if number else header_style, wraps=False)


def plain(lines: Iterable[Line]) -> str:
    return "\n".join(phrases.inert(line.label + line.body).rstrip() for line in lines)


def styled(lines: Iterable[Line], width: int | None = None) -> rich.text.Text:
    """Built from spans, never from markup, so that a name such as `[red]` stays text."""
    from rich.text import Text

    result = Text()
    for line in lines:
        body = phrases.inert(line.body)
        if width and line.wraps and len(line.label) + len(body) > width:
            first, later = " " * len(line.label), " " * min(len(line.label), 8)
            wrapper = textwrap.TextWrapper(width, first, later, break_long_words=False, break_on_hyphens=False)
            body = wrapper.fill(body).removeprefix(first)
        result.append(line.label, line.label_style).append(body, line.body_style).append("\n")
    result.rstrip()
    return result


def for_stdout(lines: Iterable[Line]) -> str:
    """Coloured and wrapped where standard output is a terminal; plain anywhere else."""
    if not _on_terminal():
        return plain(lines)
    from rich.console import Console

    console = Console(file=sys.stdout, force_jupyter=False)
    with console.capture() as capture:
        console.print(styled(lines, max(console.width, 40)), soft_wrap=True, end="")
    return capture.get()


def _on_terminal() -> bool:
    try:
        return sys.stdout.isatty()
    except (AttributeError, ValueError):  # no standard output, or a closed one
        return False


def report_lines(report: ReportRecord, *, verbose: bool) -> Iterator[Line]:
    report = portable(report)
    label, style = f"{report.verdict}: ", f"bold {_COLOURS[report.verdict]}"
    yield Line(label, summary.outcome(report), style, "bold")
    yield Line("  for: ", f"{summary.title(report)} ({summary.basis(report)})", "bold")
    if action := summary.next_step(report):
        yield Line("  next: ", action, "bold green")
    if estimate := summary.estimate(report):
        yield Line("  time: ", estimate, "bold")
    yield Line()
    in_full, accepted, host_work = (list(report.findings), [], []) if verbose else summary.by_prominence(report)
    yield from findings_lines(in_full, Names(report), verbose=verbose)
    for suggestion in summary.further_advice(report):
        yield from (*suggestion_lines(suggestion), Line())
    if len(report.steps) > 1:
        yield from (*_step_lines(report, verbose=verbose), Line())
    closing = [Line("accepted: ", f"[{f.code}] {summary.message_of(f)}", "dim", "dim") for f in accepted]
    if host_work:
        several = f"{len(host_work):,} kinds of expected or cheap work stay on the CPU; -v lists them"
        closing.append(Line("note[host-work]: ", several if host_work[1:] else host_work[0].message, _STYLES["note"]))
    closing += unchecked_lines(report, verbose=verbose)
    if codes := unique(finding.code for finding in in_full if finding.severity != "note"):
        others = f"; likewise for {', '.join(codes[1:])}" if codes[1:] else ""
        closing.append(Line("more: ", f"`placement-audit explain {codes[0]}`{others}", "dim", "dim"))
    if closing:
        yield from (*closing, Line())
    if verbose and report.layer_records:
        yield from (*_table_lines(_layer_table(report), "", "bold"), Line())
    last = summary.outcome(report), summary.op_totals(report), summary.how_to_confirm(report)
    yield Line(label, "; ".join(filter(None, last)), style)


def findings_lines(findings: Sequence[FindingRecord], names: Names, *, verbose: bool) -> Iterator[Line]:
    """Each finding with a blank line after it. Code that helps several is shown once."""
    shown = findings if verbose else findings[:MAX_FINDINGS]
    helped: set[tuple[SuggestionRecord, ...]] = set()
    for finding in shown:
        yield from finding_lines(finding, names, verbose=verbose, with_code=finding.suggestions[:1] not in helped)
        yield Line()
        helped.add(finding.suggestions[:1])
    if rest := Counter(finding.code for finding in findings[len(shown) :]):
        yield Line("", f"and {', '.join(f'{n:,} more {code}' for code, n in rest.items())}; -v shows them", "", "dim")
        yield Line()


def finding_lines(finding: FindingRecord, names: Names, *, verbose: bool = False, with_code: bool = True) -> list[Line]:
    headline = ("wrong numbers: " if finding.consequence == "wrong-numbers" else "") + summary.message_of(finding)
    lines = [Line(f"{finding.severity}[{finding.code}]: ", headline, _STYLES[summary.label_of(finding)], "bold")]
    layers = summary.layers_of(finding, names.kinds, None if verbose else MAX_NAMES)
    if where := "  ".join(filter(None, (finding.source and phrases.place(finding.source), layers))):
        lines.append(Line("  --> ", where, "blue"))
    if finding.source_line:
        quote = finding.source_line.strip().expandtabs(4)
        quote = quote if verbose or len(quote) <= MAX_QUOTE else f"{quote[:MAX_QUOTE]}…"
        lines.append(Line("   |  ", quote, "blue", wraps=False))
    if steps := names.steps_of(finding):
        lines.append(Line("  in: ", ", ".join(finding.steps) if verbose else steps, "bold"))
    lines += [Line("  note: ", note, "bold") for note in names.notes_of(finding)]
    for label, items in (("variables", finding.variables), ("nodes", finding.ops)):
        if verbose and items:
            lines.append(Line(f"  {label}: ", ", ".join(items), "bold", "dim"))
    for rank, suggestion in enumerate(finding.suggestions[: None if verbose else MAX_SUGGESTIONS]):
        in_full = suggestion_lines(suggestion, "    or: " if rank and not verbose else "  help: ")
        lines += in_full if verbose or (with_code and not rank) else in_full[:1]
    return lines


def suggestion_lines(suggestion: SuggestionRecord, label: str = "help: ") -> list[Line]:
    standing = summary.verification_label(suggestion)
    title = Line(label, suggestion.title + (f" ({standing})" if standing else ""), "bold green")
    detail = [Line(" " * len(label), suggestion.detail, body_style="dim")] if suggestion.detail else []
    return [title, *_code_lines(suggestion.snippet, label), *detail]


def unchecked_lines(report: ReportRecord, *, verbose: bool) -> Iterator[Line]:
    """The report's own gaps, then the target's caveats, of which the short form shows the first."""
    own = [item for item in report.unchecked if verbose or item not in report.caveats]
    fold = not verbose and len(own) > MAX_UNCHECKED + 1
    for item in own[: MAX_UNCHECKED if fold else None]:
        yield Line("unchecked: ", item, "dim", "dim")
    if fold:
        yield Line("unchecked: ", f"{len(own) - MAX_UNCHECKED:,} more; -v shows them", "dim", "dim")
    if report.caveats and not verbose:
        more = f" (-v shows {len(report.caveats) - 1} more)" if report.caveats[1:] else ""
        yield Line("assumed: ", report.caveats[0] + more, "dim", "dim")


def _step_lines(report: ReportRecord, *, verbose: bool) -> Iterator[Line]:
    steps = report.steps if verbose or len(report.steps) <= MAX_STEPS + 1 else report.steps[:MAX_STEPS]
    yield Line("steps:", label_style="bold")
    yield from _table_lines(Table((), list(map(summary.step_row, steps)), words=4), "  ", "")
    if hidden := len(report.steps) - len(steps):
        yield Line("  ", f"and {hidden:,} more; -v shows them", body_style="dim")


def _layer_table(report: ReportRecord) -> Table:
    header = "layer", "class", "device", "status", "ops", "falling back", "others on CPU", "copied", "est. time"
    rows = [(row.name, row.kind, row.device, row.status, *row.figures) for row in summary.layer_rows(report)]
    return Table(header, [[cell or "-" for cell in row] for row in rows], words=4)

"""What every audit, diagnosis and check returns: the records, with their views."""

from __future__ import annotations

import dataclasses
import numbers
import os
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any

from placement_audit.errors import AuditError
from placement_audit.report import html, summary
from placement_audit.report.formats import graphs, json_report, text
from placement_audit.report.records import (
    Edge,
    Effect,
    FindingRecord,
    PlacedOp,
    ProgramStep,
    Rank,
    ReportRecord,
    SuggestionRecord,
)

if TYPE_CHECKING:
    import networkx
    import pandas
    import rich.text

# All that a report is made of. Only this package imports `records`.
__all__ = ["Edge", "Effect", "Finding", "PlacedOp", "Policy", "ProgramStep", "Rank", "Report", "Suggestion"]


class ShownAsText:
    """Makes IPython show `str()` rather than `repr()`."""

    def __init_subclass__(cls) -> None:
        # IPython prefers a class's own `__repr__` to a `_repr_pretty_` that it inherits.
        cls._repr_pretty_ = cls._repr_pretty_  # type: ignore[method-assign]

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """IPython's text form, for its console and for tuples of these, which have no HTML form."""
        first, *rest = str(self).split("\n")
        printer.text(first)
        for line in rest:
            printer.break_()
            printer.text(line)


@dataclass(frozen=True)
class Suggestion(SuggestionRecord, ShownAsText):
    """A change that would fix a finding, or make the step faster."""

    def __str__(self) -> str:
        return text.for_stdout(text.suggestion_lines(self))

    def _repr_html_(self) -> str:
        return html.fragment("finding.html", suggestion=self)


@dataclass(frozen=True)
class Finding(FindingRecord, ShownAsText):
    """One cause: what is wrong, where, and what to change."""

    suggestions: tuple[Suggestion, ...] = ()

    def __str__(self) -> str:
        return text.for_stdout(text.finding_lines(self, summary.Names()))

    def _repr_html_(self) -> str:
        return html.fragment("finding.html", finding=self)


@dataclass(frozen=True, repr=False)
class Report(ReportRecord, ShownAsText):
    """Where a step's ops run on a target, and everything found wrong with that."""

    findings: tuple[Finding, ...] = ()
    advice: tuple[Suggestion, ...] = ()

    @property
    def conflicts(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.code == "colocation-conflict")

    @property
    def fallbacks(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.code == "cpu-fallback")

    @property
    def wrong_numbers(self) -> tuple[Finding, ...]:
        """The findings under which the step runs, and computes something else than on the CPU."""
        return tuple(finding for finding in self.findings if finding.consequence == "wrong-numbers")

    @property
    def suggestions(self) -> tuple[Suggestion, ...]:
        """What gains most for the whole step, then each finding's help. With `verify`, what was checked stays first."""
        for_step = {each.id for each in self.advice}
        helps = [s for f in self.findings if f.severity != "note" for s in f.suggestions]
        notes = [s for f in self.findings if f.severity == "note" for s in f.suggestions if s.id not in for_step]
        every = [*helps, *self.advice, *notes]
        first = [] if helps and helps[0].verified else [each for each in every if each.rank == Rank.FIRST]
        return tuple(dict.fromkeys((*first, *every)))

    @cached_property
    def graph(self) -> networkx.MultiDiGraph[str]:
        """The placed ops, by name, and the edges between them."""
        return graphs.to_networkx(self)

    @cached_property
    def ops(self) -> pandas.DataFrame:
        """One row for each op."""
        import pandas

        frame = pandas.DataFrame(list(self.op_records), columns=list(PlacedOp._fields))
        return frame.astype({"group": "Int64", "repeats": "Int64", "on_host": bool, "seconds": float})

    @cached_property
    def layers(self) -> pandas.DataFrame:
        """One row for each layer, in the model's order."""
        import pandas

        frame = pandas.DataFrame(summary.layer_rows(self), columns=list(summary.LayerRow._fields))
        return frame.astype({"seconds": float})

    def to_text(self, *, verbose: bool = False) -> str:
        """Plain text, never coloured. With `verbose`, nothing is folded."""
        return text.plain(text.report_lines(self, verbose=verbose))

    def to_json(self) -> str:
        """Everything in the report, in a versioned form that `from_json` reads without TensorFlow."""
        return json_report.dumps(self)

    @classmethod
    def from_json(cls, source: str | bytes | os.PathLike[str]) -> Report:
        """Read what `to_json` wrote. A `str` is the JSON itself; a file is an `os.PathLike`."""
        return json_report.loads(source, cls)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """The notebook's view as a page that stands alone. With `path`, it is also written there."""
        return html.report_page(self, path)

    def _repr_html_(self) -> str:
        return html.report_fragment(self)

    def __str__(self) -> str:
        return text.for_stdout(text.report_lines(self, verbose=False))

    def __rich__(self) -> rich.text.Text:
        return text.styled(text.report_lines(self, verbose=False))

    def __repr__(self) -> str:
        counts = f"findings: {len(self.findings)}, ops: {len(self.op_records)}"
        return f"<Report {self.verdict}: {summary.title(self)}; {counts}>"

    def __getstate__(self) -> dict[str, Any]:
        # Without the cached views, a pickle stays small and loads without pandas.
        return {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass(frozen=True)
class Policy:
    strict: bool = True  # False accepts wrong numbers
    min_share: float | None = None  # fallbacks that cost less of the step's time than this are accepted

    def __post_init__(self) -> None:
        share: object = self.min_share
        if share is None:
            return
        if isinstance(share, bool) or not isinstance(share, numbers.Real) or not 0 <= float(share) <= 1:
            raise AuditError(f"The minimum share is a number from 0 to 1, such as 0.01 for 1%, not {share!r}.")

    def apply(self, report: Report) -> Report:
        """Mark the findings. The verdict stays as it was; `passes` follows the marks."""
        return dataclasses.replace(report, findings=tuple(map(self._marked, report.findings)))

    def _marked(self, finding: Finding) -> Finding:
        if finding.verdict == "wrong-numbers" and not self.strict:
            return dataclasses.replace(finding, accepted="no-strict")
        # A fallback with no estimate, such as one read from a log, is not known to be small.
        is_small = finding.share is not None and finding.share < (self.min_share or 0)
        if finding.code == "cpu-fallback" and is_small and not finding.accepted:
            return dataclasses.replace(finding, accepted="min-share")
        return finding

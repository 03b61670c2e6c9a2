"""`assert_no_cpu_fallbacks`, for pytest and unittest alike."""

from __future__ import annotations

import dataclasses
import difflib
import re
import sys
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from placement_audit.errors import AuditError
from placement_audit.report import summary
from placement_audit.report.formats import text
from placement_audit.report.model import Finding, Policy, Report
from placement_audit.report.summary import layers_of
from placement_audit.support import phrases

__unittest = True  # unittest leaves this module's frames out of a failure's traceback

MAX_FINDINGS = 3

# Whoever allows Elu means EluGrad too: the one cannot be trained without the other.
_GRADIENT_SUFFIX = re.compile(r"(?<=.)(Grad|Backprop)(Grad|Input|Filter|V\d)*$")


def allow_entries(allow: str | Iterable[str]) -> tuple[str, ...]:
    listed = tuple(allow) if isinstance(allow, Iterable) and not isinstance(allow, str | bytes) else (allow,)
    for entry in listed:
        if not isinstance(entry, str):
            raise AuditError(
                "allow takes op types, layer names, codes and globs as strings, "
                f'such as allow=["Elu", "attention*"], not {type(entry).__name__}.'
            )
    return tuple(dict.fromkeys(map(str, listed)))


def accept(report: Report, allow: Collection[str]) -> tuple[Report, set[str]]:
    """`report` with the allowed findings marked as accepted, and the entries that matched a blocking finding."""
    names = _names(report)
    parents = {layer.name: layer.parent for layer in report.layer_records}
    used: set[str] = set()

    def allowed(*aliases: str, around: Collection[str] = ()) -> bool:
        # An entry that is some name to the letter, such as "[red]", is not also read as a glob. Nor does a glob
        # reach the layers around: "dense*" is not meant to excuse the whole of a "densenet121".
        matching = {
            entry
            for entry in allow
            if entry in aliases
            or entry in around
            or (entry not in names and any(fnmatchcase(alias, entry) for alias in aliases))
        }
        used.update(matching)
        return bool(matching)

    def review(finding: Finding) -> Finding:
        ops = [op for op in finding.op_types if not allowed(op, _GRADIENT_SUFFIX.sub("", op))]
        layers = [layer for layer in finding.layers if not allowed(*_aliases(layer), around=_around(layer, parents))]
        if allowed(finding.code) or (finding.op_types and not ops) or (finding.layers and not layers):
            return dataclasses.replace(finding, accepted="allow")
        if len(ops) < len(finding.op_types) or len(layers) < len(finding.layers):
            left = " in ".join(
                filter(None, (phrases.join_truncated(ops, 3), phrases.join_truncated([f'"{n}"' for n in layers], 3)))
            )
            return dataclasses.replace(finding, notes=(*finding.notes, f"allow covers part of this, but not {left}"))
        return finding

    findings = tuple(review(finding) if finding.blocking else finding for finding in report.findings)
    return dataclasses.replace(report, findings=findings), used


def _complaint_about(entry: str, reports: Collection[Report]) -> str:
    """What to say of an entry that matched nothing."""
    names = sorted(name for report in reports for name in _names(report))
    close = difflib.get_close_matches(entry.lower(), [name.lower() for name in names], n=1, cutoff=0.8)
    meant = next((name for name in names if [name.lower()] == close), None)
    targets = " or ".join(report.target for report in reports)
    advice = f"did you mean {meant!r}?" if meant else "remove it"
    return f"allow entry {entry!r} matches nothing that would fail on {targets}; {advice}"


def _aliases(layer: str) -> tuple[str, str]:
    """A layer that goes by its path also answers to its own name."""
    return layer, layer.rpartition("/")[2]


def _around(layer: str, parents: Mapping[str, str | None]) -> set[str]:
    """The names of the layers that hold `layer`, at any depth."""
    parts = layer.split("/")
    outer = {"/".join(parts[:depth]) for depth in range(1, len(parts))}
    seen = {layer}
    while (layer := parents.get(layer) or "") and layer not in seen:
        seen.add(layer)
        outer.add(layer)
    return {alias for name in outer for alias in _aliases(name)}


def _names(report: Report) -> set[str]:
    return {
        name
        for finding in report.findings
        if finding.blocking
        for name in (finding.code, *finding.op_types, *(alias for layer in finding.layers for alias in _aliases(layer)))
    }


def message(report: Report, *, verbose: bool | None) -> str:
    """`verbose` is None where there is no `-v` to ask for more with, as under unittest."""
    blocking = [finding for finding in report.findings if finding.blocking]
    besides = [finding for finding in report.wrong_numbers if finding.accepted == "no-strict"]
    headline = text.Line("", _headline(report, blocking))
    if verbose:
        return text.plain([headline, text.Line(), *text.report_lines(report, verbose=True)])
    shown = blocking if verbose is None else blocking[:MAX_FINDINGS]
    lines = [headline, text.Line(), *text.findings_lines(shown, summary.Names(report), verbose=False)]
    lines += [text.Line("also, wrong numbers: ", finding.message) for finding in besides]
    if not report.judged:
        lines += text.unchecked_lines(report, verbose=False)
    if len(blocking) > len(shown):
        lines.append(text.Line("", f"and {len(blocking) - len(shown):,} more; -v shows the whole report"))
    return text.plain(lines).rstrip()


def wrong_numbers(report: Report) -> str:
    """One line on the wrong numbers of a report that passed, if it has any: an `allow` may be wider than was meant."""
    causes = "; ".join(f"{finding.message} ({summary.acceptance(finding)})" for finding in report.wrong_numbers)
    return causes and phrases.inert(f"wrong numbers on {report.target}: {causes}")


def _headline(report: Report, blocking: list[Finding]) -> str:
    """It stands alone in pytest's summary, which is cut at the terminal's width: the culprit comes early."""
    if not blocking:
        return f"{report.verdict} on {report.target}: {summary.outcome(report)}"
    worst = blocking[0]
    what = " in ".join(filter(None, (phrases.join_truncated(worst.op_types, 2), layers_of(worst, {}, 1))))
    what = "" if worst.consequence == "wrong-numbers" else what  # the op's name would say little
    more = f", and {phrases.count(len(blocking) - 1, 'more finding')}" if len(blocking) > 1 else ""
    return f"{report.verdict} on {report.target}: {what or worst.message}{more}"


class SuiteRunner:
    """What a test runner adds to the assertion. This is plain unittest's; the pytest plugin puts in its own."""

    targets: Sequence[Any] = ()
    verbose: bool | None = None
    strict = True

    def review(self, report: Report) -> Report:
        """Accept whichever further findings the runner knows of."""
        return report

    def passed_with_wrong_numbers(self, line: str) -> None:
        """Keep a passing test from hiding them. This is no warning, which `-W error` would make a failure."""
        print(line, file=sys.stderr)

    def unused(self, complaints: Mapping[str, str | None]) -> list[str]:
        """What to tell the user now, given each `allow` entry and the complaint about it, if any."""
        return [complaint for complaint in complaints.values() if complaint]


runner = SuiteRunner()


def assert_no_cpu_fallbacks(
    subject: object,
    *inputs: Any,
    allow: str | Iterable[str] = (),
    strict: bool | None = None,
    min_share: float | None = None,
    **audit_options: Any,
) -> Report:
    """Audit `subject`, and raise `AssertionError` unless its verdict is `clean`. Host work passes.

    `allow` accepts findings by op type, layer name, code, or a glob of any of these; an entry that matches nothing
    gives a warning. `strict=False` accepts wrong numbers. Fallbacks that cost less than `min_share` of the step's
    time are accepted. The other arguments are `audit`'s. Under pytest, the plugin's settings and baseline apply too.
    Returns the report, or that for the first target where there are several.
    """
    from placement_audit.api import audit  # every run of pytest loads this module, and few need that one

    __tracebackhide__ = True
    entries = allow_entries(allow)
    policy = Policy(runner.strict if strict is None else strict, min_share)
    given = audit_options.pop("target", None)
    reports = []
    used: set[str] = set()
    for target in (runner.targets or [None]) if given is None else [given]:
        try:
            report = audit(subject, *inputs, target=target, **audit_options)
        except AuditError as error:
            raise error.with_traceback(None) from error.__cause__  # its message says all; our frames would bury it
        report, matched = accept(policy.apply(report), entries)
        used |= matched
        reports.append(runner.review(report))
    complaints = runner.unused({e: None if e in used else _complaint_about(e, reports) for e in entries})
    if failures := [message(report, verbose=runner.verbose) for report in reports if not report.passes]:
        raise AssertionError("\n\n".join([*failures, *complaints]))
    for complaint in complaints:
        warnings.warn(complaint, stacklevel=2)
    for line in filter(None, map(wrong_numbers, reports)):
        runner.passed_with_wrong_numbers(line)
    return reports[0]

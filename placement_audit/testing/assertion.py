"""`assert_no_cpu_fallbacks`, for pytest and unittest alike."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import placement_audit
from placement_audit.errors import AuditError
from placement_audit.report.model import Report
from placement_audit.report.policy import Policy
from placement_audit.testing import allow as allow_list
from placement_audit.testing import failure

__unittest = True  # unittest leaves this module's frames out of a failure's traceback


class Runner:
    """What a test runner adds to the assertion. This is plain unittest's; the pytest plugin puts in its own."""

    targets: Sequence[Any] = ()
    verbose: bool | None = None
    strict = False

    def review(self, report: Report) -> Report:
        """Accept whichever further findings the runner knows of."""
        return report

    def passed_with_wrong_numbers(self, line: str) -> None:
        """Keep a passing test from hiding them. This is no warning, which `-W error` would make a failure."""
        print(line, file=sys.stderr)

    def unused(self, complaints: Mapping[str, str | None]) -> list[str]:
        """What to tell the user now, given each `allow` entry and the complaint about it, if any."""
        return [complaint for complaint in complaints.values() if complaint]


runner = Runner()


def assert_no_cpu_fallbacks(
    subject: object,
    *inputs: Any,
    allow: str | Iterable[str] = (),
    strict: bool | None = None,
    min_share: float | None = None,
    **audit_options: Any,
) -> Report:
    """Audit `subject`, and raise `AssertionError` if it fails, falls back or cannot be judged. Host work passes.

    `allow` accepts findings by op type, layer name, code, or a glob of any of these; an entry that matches nothing
    gives a warning. With `strict`, wrong numbers fail too. Fallbacks that cost less than `min_share` of the step's
    time are accepted. The other arguments are `audit`'s. Under pytest, the plugin's settings and baseline apply too.
    Returns the report, or that for the first target where there are several.
    """
    __tracebackhide__ = True
    entries = allow_list.entries(allow)
    policy = Policy(runner.strict if strict is None else strict, min_share)
    given = audit_options.pop("target", None)
    reports = []
    used: set[str] = set()
    for target in (runner.targets or [None]) if given is None else [given]:
        try:
            report = placement_audit.audit(subject, *inputs, target=target, **audit_options)
        except AuditError as error:
            raise error.with_traceback(None) from error.__cause__  # its message says all; our frames would bury it
        report, matched = allow_list.accept(policy.apply(report), entries)
        used |= matched
        reports.append(runner.review(report))
    complaints = runner.unused({e: None if e in used else allow_list.complaint(e, reports) for e in entries})
    if failures := [failure.message(report, verbose=runner.verbose) for report in reports if not report.passes]:
        raise AssertionError("\n\n".join([*failures, *complaints]))
    for complaint in complaints:
        warnings.warn(complaint, stacklevel=2)
    for line in filter(None, map(failure.wrong_numbers, reports)):
        runner.passed_with_wrong_numbers(line)
    return reports[0]

"""Find the rules, and apply them.

A rule is a function of this package named `check_...`, which only reads. One named `unchecked` yields a sentence on
each thing that its module could not judge.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import linecache
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any

from placement_audit.codes import CODES
from placement_audit.predict import rules
from placement_audit.predict.rules.context import RuleContext
from placement_audit.report.model import Finding
from placement_audit.support.phrases import split_source


@functools.cache
def _functions_named(prefix: str) -> tuple[Callable[[RuleContext], Iterable[Any]], ...]:
    modules = [
        importlib.import_module(each.name) for each in pkgutil.iter_modules(rules.__path__, f"{rules.__name__}.")
    ]
    return tuple(value for module in modules for name, value in vars(module).items() if name.startswith(prefix))


def run_rules(context: RuleContext) -> tuple[Finding, ...]:
    findings: list[Finding] = [finding for rule in _functions_named("check_") for finding in rule(context)]
    if any(finding.severity == "error" for finding in findings):
        findings = [finding for finding in findings if not CODES[finding.code].about_speed_alone]
    return tuple(with_source_line(_with_refusals(finding, context)) for finding in findings)


def _with_refusals(finding: Finding, context: RuleContext) -> Finding:
    """For a step that was rewritten, say why the finding's ops were not."""
    changes = (context.trace.rewrites or ()) if finding.severity != "note" else ()
    notes = [f"{c.op} was not rewritten: {c.reason}" for c in changes if c.reason and c.op in finding.op_types]
    return dataclasses.replace(finding, notes=(*finding.notes, *dict.fromkeys(notes))) if notes else finding


def not_judged(context: RuleContext) -> list[str]:
    return [sentence for tell in _functions_named("unchecked") for sentence in tell(context)]


def with_source_line(finding: Finding) -> Finding:
    """The finding with the text of its line, if that can be read. A notebook's cells are in `linecache` too."""
    path, line = split_source(finding.source or "")
    if not line:
        return finding
    linecache.checkcache(path)
    return dataclasses.replace(finding, source_line=linecache.getline(path, line).strip() or None)

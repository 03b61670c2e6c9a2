"""What the measurements come to: a verdict, the next steps, and a section for each part."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from placement_audit.graph.cost import Costs
from placement_audit.measure.selftest.beliefs import SANDBOX
from placement_audit.report.advice import HIDE_GPU, LINE, for_fix
from placement_audit.report.formats.text import Section, Table
from placement_audit.report.model import Suggestion
from placement_audit.support import phrases
from placement_audit.support.iterables import unique
from placement_audit.targets import Target, releases
from placement_audit.targets.defects import Defect, Fix, by_name
from placement_audit.targets.measurements import DefectResult, Machine, Measurements, RewriteResult, is_failure
from placement_audit.version import __version__

MAX_NAMES = 6

_UNTRIED = {"untried": "could not be tried"}
_FIX_OUTCOMES = {"absent": "works", "present": "does not help"}

Row = tuple[str, str, str]  # what was tried, its outcome, and more about it


def why_tolerated(defect: Defect) -> str:
    """Why a defect does not count against the GPU that has it; empty for one that does."""
    if defect.on_any_gpu:
        return "TensorFlow does this on any GPU"
    return "only rounding" if defect.consequence == "rounding" else ""


def applicable_fixes(defect: Defect, plugin: str | None, machine: Machine) -> tuple[Fix, ...]:
    """Those for the machine's releases of the plugin and of Keras."""
    return defect.fixes_for(plugin, next(iter(releases.order(machine.keras)), None))


class Faults:
    """All that the GPU was not seen to compute rightly."""

    def __init__(self, found: Measurements) -> None:
        self.defects = [r for r in found.defects if r.outcome == "present" and not why_tolerated(by_name(r.name))]
        self.kernels = unique(result.op for result in found.failed_kernels)
        self.rewrites = [result.name for result in found.rewrites if is_failure(result.outcome)]
        self.probes = [result.name for result in found.defects if result.stopped and result.outcome != "present"]
        self.untried = unique(result.op for result in found.kernels if result.outcome == "untried")
        kinds = (
            (len(self.defects), "known defect", "present"),
            (len(self.kernels), "kernel", "faulty"),
            (len(self.rewrites), "rewrite", "faulty"),
            (len(self.probes), "probe", "aborted or hung"),
            (len(self.untried), "kernel", "left untried"),
        )
        self.summary = ", ".join(f"{phrases.count(number, noun)} {state}" for number, noun, state in kinds if number)


def surprises(target: Target) -> list[str]:
    """The names of all that contradicts what the library believes of this machine."""
    found, faults = target.measurements, Faults(target.measurements)
    names = [difference.op for difference in found.differences]
    names += [result.name for result in found.beliefs if result.outcome == "refuted"]
    for result in faults.defects:
        if target.plugin not in by_name(result.name).plugins or (result.fixes and not _working_fixes(result)):
            names.append(result.name)
    return [*names, *faults.kernels, *faults.untried, *faults.rewrites, *faults.probes]


def verdict(found: Measurements) -> Section:
    if faults := Faults(found).summary:
        return Section("Verdict", f"This GPU did not compute everything rightly: {faults}.", style="red")
    untried = sum(result.outcome == "untried" for result in found.defects)
    gaps = f" {phrases.count(untried, 'probe')} could not be tried." if untried else ""
    return Section("Verdict", f"This GPU computed rightly everything that was tried.{gaps}", style="green")


def next_steps(target: Target, snapshot: str | None) -> Iterator[Suggestion]:
    """The most pressing first. `snapshot` is the name of the file that the measurements were saved to, if any."""
    faults, file = Faults(target.measurements), snapshot or "mac.json"
    yield from _defect_steps(faults.defects, target)
    if ops := phrases.join_truncated(faults.kernels, MAX_NAMES):
        how = "An audit for this machine names the layers that are affected: put those under a CPU scope"
        yield replace(HIDE_GPU, title=f"Keep {ops} off this GPU. {how}, or hide the GPU.")
    if defects := phrases.join_truncated(faults.probes, MAX_NAMES):
        title = f"Take {defects} to be present, and run `placement-audit compare` on your model."
        yield Suggestion(title, id="measure")
    if rewrites := phrases.join_truncated(faults.rewrites, MAX_NAMES):
        title = f"Give the rewrites this machine's measurements, so that they skip {rewrites}:"
        yield Suggestion(title, f"placement_audit.enable_rewrites({file!r})", id=LINE)
    if surprises(target):
        title = "Please report what was unexpected: `placement-audit selftest --format markdown` gives a summary."
        yield Suggestion(title, id="report-surprises")
    lead = "Audit" if faults.summary else "Nothing needs fixing. Audit"
    saving = "" if snapshot else f"placement-audit selftest -o {file}\n"
    command = f"{saving}placement-audit check train.py --target {shlex.quote(file)}"
    yield Suggestion(f"{lead} your own model for this machine, here or in CI:", command, id="audit")


def _defect_steps(left: Sequence[DefectResult], target: Target) -> Iterator[Suggestion]:
    """Few fixes that between them removed every defect: each time, the one that removed most of those left."""
    while counts := Counter(fix for result in left for fix in _working_fixes(result)):
        fix = counts.most_common(1)[0][0]
        names = [result.name for result in left if fix in _working_fixes(result)]
        yield replace(for_fix(fix), title=f"For {', '.join(names)}: {fix.title}. That worked here.")
        left = [result for result in left if result.name not in names]
    for result in left:
        failed = {tried.name for tried in result.fixes if tried.outcome == "present"}
        fixes = applicable_fixes(by_name(result.name), target.plugin, target.measurements.machine)
        if others := [fix for fix in fixes if fix.name not in failed]:
            yield replace(for_fix(others[0]), title=f"For {result.name}: {others[0].title}. That was not tried here.")
        else:
            yield replace(HIDE_GPU, title=f"For {result.name}, no fix worked. If it affects your model:")


def _working_fixes(result: DefectResult) -> list[Fix]:
    worked = {tried.name for tried in result.fixes if tried.outcome == "absent"}
    return [fix for fix in by_name(result.name).fixes if fix.name in worked]


def heading(target: Target) -> str:
    machine = target.measurements.machine
    parts = (
        machine.chip,
        f"GPU {machine.gpu}" if machine.gpu else "",
        machine.system,
        f"Python {machine.python}",
        f"TensorFlow {machine.tensorflow}",
        f"Keras {machine.keras}" if machine.keras else "",
        f"tensorflow-metal {target.plugin}" if target.plugin else "",
        f"placement-audit {__version__}",
    )
    return ", ".join(filter(None, parts))


def sections(target: Target, snapshot: str | None, *, verbose: bool) -> Iterator[Section]:
    """The short form lists only what is wrong or unexpected, and every defect."""
    found = target.measurements
    if placed := [result for result in found.beliefs if result.name != SANDBOX]:
        yield _tables(found)
        rows = [(r.name, str(r.outcome), r.detail) for r in placed if verbose or r.outcome != "confirmed"]
        yield _section("Placement", _tally(result.outcome for result in placed), rows)
    for result in found.beliefs:
        if result.name == SANDBOX:
            yield Section("Sandbox", result.detail or "a program under `check` cannot write to your files")
    if found.defects:
        rows = [row for result in found.defects for row in _defect_rows(result, verbose)]
        yield _section("Defects", _tally(result.outcome for result in found.defects), rows)
    if found.kernels:
        rows = [(f"{r.op} in {r.dtype}", r.outcome, r.detail) for r in found.kernels if verbose or r.outcome != "same"]
        yield _section("Kernels", f"against the CPU, {_tally(result.outcome for result in found.kernels)}", rows)
    if found.rewrites:
        yield _rewrites(found.rewrites, verbose)
    if found.costs:
        yield _costs(found.costs)
    if found.costs_failure:
        yield Section("Costs", f"could not be measured ({found.costs_failure})")
    yield verdict(found)
    for step in next_steps(target, snapshot):
        yield Section("Next", step.title, code=step.snippet, continues=True)


def _section(title: str, summary: str, rows: Iterable[Row]) -> Section:
    worded = [(what, _UNTRIED.get(outcome, outcome), detail) for what, outcome, detail in rows]
    return Section(title, summary, Table(("what", "result", "detail"), worded, words=3))


def _tally(outcomes: Iterable[str]) -> str:
    return ", ".join(f"{n:,} {_UNTRIED.get(outcome, outcome)}" for outcome, n in Counter(outcomes).most_common())


def _tables(found: Measurements) -> Section:
    if found.table is None:
        return Section("Tables", "none is shipped for this GPU, so placement is checked against its own registry")
    rows = [
        (difference.op, label, signature)
        for difference in found.differences
        for label, signatures in (("missing here", difference.missing), ("only here", difference.added))
        for signature in signatures
    ]
    if not rows:
        return Section("Tables", f"the registered kernels are those of {found.table}")
    ops = phrases.count(len(found.differences), "op")
    return _section("Tables", f"the registered kernels differ from those of {found.table} in {ops}", rows)


def _defect_rows(result: DefectResult, verbose: bool) -> Iterator[Row]:
    defect = by_name(result.name)
    title = defect.title if verbose or result.outcome == "present" else ""
    tolerated = why_tolerated(defect) if result.outcome == "present" else ""
    details = "; ".join(filter(None, (tolerated, result.detail)))
    yield result.name, result.outcome, f"{title} ({details})" if title and details else title or details
    for tried in result.fixes:
        fix = next(fix for fix in defect.fixes if fix.name == tried.name)
        yield f"  with {tried.name}", _FIX_OUTCOMES.get(tried.outcome, tried.outcome), tried.detail or fix.title


def _rewrites(results: Sequence[RewriteResult], verbose: bool) -> Section:
    ratios = [result.time_ratio for result in results if result.time_ratio is not None]
    slower, faster = sum(result.is_slower for result in results), sum(ratio < 1 for ratio in ratios)
    summary = f"against the original op, {_tally(result.outcome for result in results)}"
    if ratios:
        summary += f"; of {len(ratios):,} timed, {faster:,} faster and {slower:,} clearly slower"
        summary += "" if verbose else " (-v lists them)"
    rows = [
        (r.name, r.outcome, r.detail if r.time_ratio is None else f"takes {r.time_ratio:.3g} times as long")
        for r in results
        if verbose or is_failure(r.outcome)
    ]
    return _section("Rewrites", summary, rows)


def _costs(costs: Costs) -> Section:
    rows = [
        ("matrix product", f"{costs.gpu_flops / 1e9:,.0f} GFLOP/s", f"CPU: {costs.cpu_flops / 1e9:,.0f} GFLOP/s"),
        ("elementwise op", f"{phrases.size(costs.gpu_bandwidth)}/s", f"CPU: {phrases.size(costs.cpu_bandwidth)}/s"),
        ("launch", phrases.duration(costs.gpu_launch), f"CPU: {phrases.duration(costs.cpu_launch)}"),
        ("crossing", phrases.duration(costs.crossing_latency), f"and then {phrases.size(costs.crossing_bandwidth)}/s"),
    ]
    return _section("Costs", "on the GPU", rows)

"""`placement-audit selftest`: measure this machine's GPU against everything that the library believes about it."""

from __future__ import annotations

import sys

import click

from placement_audit.cli.output import Output, output_path, say, write, write_lines
from placement_audit.errors import AuditError
from placement_audit.measure.selftest import render, selftest
from placement_audit.program.api import sandbox_problem
from placement_audit.report.formats import code_review, text
from placement_audit.targets import snapshots
from placement_audit.targets.measurements import keep_costs

_SUMMARY_BY_SUFFIX = {".md": "markdown", ".txt": "text"}
MAX_TIMEOUT = 86_400


@click.command()
@click.option("--format", "format_name", type=click.Choice(["text", "markdown", "json"]), help="[default: text]")
@click.option("-o", "--output", metavar="FILE", help="Save a snapshot with the results, for use as --target.")
@click.option(
    "--timeout",
    type=click.IntRange(1, MAX_TIMEOUT),
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="How long one probe may take.",
)
@click.option("-v", "--verbose", is_flag=True, help="List every kernel and rewrite, not only the faulty ones.")
def selftest_command(format_name: str | None, output: str | None, timeout: int, verbose: bool) -> None:
    """Test this machine's GPU: its kernels, the known defects and their fixes, the rewrites, and what work costs.

    It also tries the sandbox of `check`, and keeps the costs for later audits and plans on this machine.

    The summary goes to standard output. --format markdown words it for a bug report, and --format json gives the
    snapshot in its place. A FILE that ends in .md or .txt gets the summary, not a snapshot.

    Exit status: 0 the GPU computes rightly; 1 something does not, or a kernel could not be tried; 2 there is no
    GPU, or could not do the job.
    """
    path = output_path(output)
    summary_format = _SUMMARY_BY_SUFFIX.get(path.suffix.lower()) if path else None
    shown_format = format_name or summary_format or ("json" if output == "-" else "text")
    shown, snapshot_path = Output(shown_format, path if summary_format else None), None if summary_format else path
    target = selftest(timeout, sandbox_problem())
    found = target.measurements
    try:
        if snapshot_path:
            write(snapshots.dumps(target), Output("json", snapshot_path))
    finally:  # minutes of measuring are not lost to a full disk
        summary = render.heading(target), render.sections(target, output if snapshot_path else None, verbose=verbose)
        if shown.format == "text":
            write_lines(text.section_lines(*summary), shown)
        else:
            write(snapshots.dumps(target) if shown.format == "json" else code_review.sections_markdown(*summary), shown)
    if path:
        say(f"Wrote {output}.")
    try:
        if found.costs and (kept := keep_costs(found.costs, found.machine, target.plugin)):
            say(f"Audits and enable_rewrites() on this machine now use the measured costs. To undo that, delete {kept}")
    except AuditError as error:
        say(f"The costs were not kept. {error}")
    sys.exit(1 if render.Faults(found).summary else 0)

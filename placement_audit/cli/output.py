"""The options and the exit status shared by every command that prints a report."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import click

from placement_audit.errors import AuditError
from placement_audit.report import baseline, formats, summary
from placement_audit.report.formats import text
from placement_audit.report.model import Policy, Report
from placement_audit.support import files, phrases

_Command = Callable[..., Any]


@dataclass(frozen=True)
class Output:
    """How and where to write the report."""

    format: str = "text"
    path: Path | None = None
    verbose: bool = False

    @property
    def needs_stdout(self) -> bool:
        """Whether a program will parse standard output, so that nothing else may be printed there."""
        return self.path is None and self.format not in ("text", "github")


@dataclass(frozen=True)
class Baseline:
    """What decides which findings fail the command: the policy, then the baseline file, if any."""

    path: Path | None = None
    update: bool = False
    policy: Policy = field(default_factory=Policy)

    def apply(self, report: Report, name: str) -> Report:
        """Mark what the baseline accepts. `name` is what the user asked to check, such as `model.py:build`."""
        report = self.policy.apply(report)
        if self.path is None:
            return report
        # Named from the baseline's directory, so that the command may be run from anywhere.
        key = baseline.Key.of(report, "check", phrases.relative(name, self.path.parent) or Path(name).name)
        if self.update and report.judged:
            entries = baseline.entries_of(report)
            baseline.update(self.path, {key: entries})
            say(f"Wrote {phrases.count(len(entries), 'entry', 'entries')} to {self.path}.")
            for finding in (finding for finding in report.wrong_numbers if finding.blocking):
                say(f"The baseline now accepts wrong numbers: {finding.message}.")
        elif self.update:
            say(f"Left {self.path} as it was: too little was judged.")
        report, stale = baseline.accept(report, baseline.read(self.path), key)
        for entry in stale:
            say(f"Stale entry in {self.path}: {entry}. --update-baseline removes it.")
        return report


def output_path(name: str | None) -> Path | None:
    """None for standard output."""
    return None if name is None or name == "-" else files.writable_path(name)


def report_options(command: _Command) -> _Command:
    """Add `--format`, `--output` and `-v`. The command receives them as `output: Output`."""

    @click.option(
        "--format",
        "format_name",
        type=click.Choice(formats.NAMES),
        help="The report's form.  [default: by the suffix of --output, else text]",
    )
    @click.option("-o", "--output", metavar="FILE", help="Write the report to FILE instead of standard output.")
    @click.option("-v", "--verbose", is_flag=True, help="Fold nothing: show every finding, layer and suggestion.")
    @functools.wraps(command)
    def with_output(*args: Any, format_name: str | None, output: str | None, verbose: bool, **kwargs: Any) -> Any:
        path = output_path(output)
        if path:
            _refuse_to_replace_input(path)
        chosen = format_name or formats.BY_SUFFIX.get(path.suffix.lower() if path else "", "text")
        return command(*args, output=Output(chosen, path, verbose), **kwargs)

    return with_output


strict_option = click.option(
    "--strict/--no-strict", default=True, help="Fail on wrong numbers, as by default, or accept them."
)


def baseline_options(command: _Command) -> _Command:
    """Add `--strict`, `--min-share` and the baseline's options. The command receives them as `baseline: Baseline`."""

    @strict_option
    @click.option("--min-share", type=float, metavar="SHARE", help="Accept fallbacks that cost less, such as 0.01.")
    @click.option("--baseline", "baseline_file", metavar="FILE", help="Accept the findings in FILE; fail on new ones.")
    @click.option("--update-baseline", is_flag=True, help="Write today's findings to the baseline, and accept them.")
    @functools.wraps(command)
    def with_baseline(*args: Any, baseline_file: str | None, update_baseline: bool, **kwargs: Any) -> Any:
        policy = Policy(kwargs.pop("strict"), kwargs.pop("min_share"))
        if baseline_file is None:
            if update_baseline:
                raise click.UsageError("--update-baseline needs --baseline FILE.")
            return command(*args, baseline=Baseline(policy=policy), **kwargs)
        path = files.writable_path(baseline_file) if update_baseline else Path(baseline_file).absolute()
        if path.exists():
            baseline.read(path)  # a damaged file is refused now, not after the audit
        elif not update_baseline:
            raise AuditError(f"The baseline {baseline_file} does not exist; add --update-baseline to create it.")
        return command(*args, baseline=Baseline(path, update_baseline, policy), **kwargs)

    return with_baseline


def emit(report: Report, output: Output) -> NoReturn:
    """Write the report, then exit: 0 if it is clean or all its findings are accepted, else 1."""
    if output.format == "text":
        write_lines(text.report_lines(report, verbose=output.verbose), output)
    else:
        write(formats.render(report, output.format), output)
    if output.path:
        say(f"{summary.headline(report)}. Wrote {output.path}.")
    sys.exit(0 if report.passes else 1)


def say(sentence: str) -> None:
    """Tell the user something beside the report, on standard error. Names in it stay text."""
    click.echo(phrases.inert(sentence), err=True)


def write_lines(lines: Iterable[text.Line], output: Output) -> None:
    write(text.plain(lines) if output.path else text.for_stdout(lines), output)


def write(document: str, output: Output) -> None:
    """Write a finished document where the user asked."""
    if output.path:
        files.write_text(output.path, document + "\n")
        return
    try:
        click.echo(_encodable(document) if output.format == "text" else document.encode())
    except OSError as error:
        with contextlib.suppress(OSError):  # or Python would fail again, flushing on its way out
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # after `| head`, the exit status is still the verdict's
            raise AuditError(f"Cannot write to standard output: {error.strerror or error}.") from error


def _encodable(document: str) -> str:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    if not "→".encode(encoding, "ignore"):
        document = document.replace("→", "->")
    return document.encode(encoding, "backslashreplace").decode(encoding)


def _refuse_to_replace_input(path: Path) -> None:
    """A slip such as `check train.py -o train.py` must not cost the user their script, model or baseline."""
    parameters = click.get_current_context().params
    for key, given in parameters.items():
        values = given if isinstance(given, tuple) else (given,)
        names = [str(value) for value in values if key != "output" and isinstance(value, str | Path)]
        for name in (*names, *(name.rpartition(":")[0] for name in names)):
            with contextlib.suppress(OSError, ValueError):
                about_to_exist = key == "baseline_file" and path.resolve() == Path(name).resolve()
                if about_to_exist or (path.is_file() and path.samefile(name)):
                    raise AuditError(f"--output would overwrite {name}, which this command reads.")

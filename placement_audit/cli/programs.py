"""The commands that run a user's program: `check`, `compare` and `run`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from placement_audit.cli.output import (
    Baseline,
    Output,
    baseline_options,
    emit,
    report_options,
    say,
    strict_option,
    write,
    write_lines,
)
from placement_audit.fixes.model_files import check_destination
from placement_audit.measure.compare import checked_batch_sizes
from placement_audit.measure.compare import result as views
from placement_audit.program import api
from placement_audit.program.jobs import DEFAULT_TIMEOUT, Check, Compare, FixJob, Run
from placement_audit.program.merge import ProgramReport
from placement_audit.program.source import Program, identify, plain_script
from placement_audit.report.model import Policy, Report
from placement_audit.targets import resolve

MAX_TIMEOUT = 10**7  # seconds; a larger one means the same, and overflows the system's timer

_Command = Callable[..., Any]

module_option = click.option(
    "-m", "is_module", is_flag=True, help="Take the subject for a module, as `python -m` does."
)
rewrite_option = click.option("--rewrite", is_flag=True, help="As if the program began with enable_rewrites().")


def program_options(command: _Command) -> _Command:
    """Add SUBJECT and the options on how to run it. The command receives them as fields of a `GuardedJob`."""

    @click.argument("subject")
    @click.argument("script_args", nargs=-1, type=click.UNPROCESSED)
    @module_option
    @rewrite_option
    @click.option(
        "--timeout",
        metavar="SECONDS",
        type=click.FloatRange(min=0, min_open=True),
        default=DEFAULT_TIMEOUT,
        show_default=True,
        help="End the program after this long.",
    )
    @click.option("--import", "modules", metavar="MODULE", multiple=True, help="A module or file with custom layers.")
    @click.option("--unsafe", is_flag=True, help="Load a saved model outside Keras's safe mode, running its code.")
    @click.option(
        "--unconfined",
        is_flag=True,
        envvar="PLACEMENT_AUDIT_UNCONFINED",
        help="Run without the system's sandbox, so that native code can change files and connect.",
    )
    @functools.wraps(command)
    def with_program(subject: str, script_args: tuple[str, ...], is_module: bool, timeout: float, **kwargs: Any) -> Any:
        if math.isnan(timeout):
            raise click.BadParameter("give a number of seconds.", param_hint="--timeout")
        program = identify(subject, script_args, is_module=is_module)
        if script_args and program.kind == "saved model":
            raise click.UsageError(f"Unexpected argument {script_args[0]!r}: only a script takes arguments.")
        return command(program=program, timeout=min(timeout, MAX_TIMEOUT), **kwargs)

    return with_program


@click.command()
@click.option("--target", help='Such as "metal", "metal-1.1.0", "cuda", "live", or a snapshot\'s path.')
@click.option("--step", type=click.Choice(["train", "test", "predict"]), help="Audit only steps of this kind.")
@click.option("--batch-size", type=click.IntRange(min=1), help="Default: the script's own, or 32.")
@click.option("--observe", is_flag=True, help="Also run each step on this machine's GPU.")
@click.option("--verify", is_flag=True, help="Check each suggestion on a copy of the model.")
@click.option("--fix", "fixed_path", metavar="OUT.keras", help="Save a copy with the verified rewrites applied.")
@click.option("--allow-changes", is_flag=True, help="Let --fix apply rewrites that change training.")
@program_options
@report_options
@baseline_options
def check_command(
    observe: bool,
    verify: bool,
    fixed_path: str | None,
    allow_changes: bool,
    output: Output,
    baseline: Baseline,
    **fields: Any,
) -> None:
    """Predict where a program's ops will run, on any machine.

    SUBJECT is a script, a notebook or (with -m) a module: it is executed, without training and without changing any
    file, and each of its steps is audited. Its own arguments follow `--`. SUBJECT can also be a saved model (.keras,
    .h5 or a SavedModel), or file.py:function, for a function that returns a model or (model, x, y).
    """
    if allow_changes and fixed_path is None:
        raise click.UsageError("--allow-changes goes with --fix.")
    program: Program = fields["program"]
    fields.update(target=_checked_target(fields["target"]), outputs=_absolute(output.path, fixed_path))
    if fixed_path is None:
        result = api.check(Check(**fields, observe=observe, verify=verify), verbose=output.verbose)
    else:
        check_destination(fixed_path, program.name)
        if output.path and output.path.resolve() == Path(fixed_path).resolve():
            raise click.UsageError("--fix and --output name the same file.")
        result = _fixed(FixJob(**fields, allow_changes=allow_changes), Path(fixed_path).absolute(), output)
    emit(_accepted(result, baseline, program), output)


def _absolute(*paths: str | Path | None) -> tuple[str, ...]:
    return tuple(str(Path(path).absolute()) for path in paths if path)


def _checked_target(target: str | None) -> str | None:
    """Refuse a wrong name before anything runs. A snapshot gets its full path, since a script may change folder."""
    if target is None or target.strip().lower() == "live":
        return target
    return str(Path(target).absolute()) if resolve(target).kind == "snapshot" else target


def _fixed(job: FixJob, destination: Path, output: Output) -> ProgramReport:
    fixed = api.fix(job, destination, verbose=output.verbose)
    how = "; this Keras loads it only with compile=False" if fixed.loads_uncompiled else ""
    click.echo(fixed.summary, err=True)
    say(f"Saved {destination}{how}. What follows is the audit of that model.")
    click.echo(err=True)
    return api.alone(fixed.report, job)


def _accepted(result: ProgramReport, baseline: Baseline, program: Program) -> Report:
    """A baseline keeps a program under its first `fit`, whichever step the report shows."""
    name = f"{program.name}:{program.function}" if program.function else program.name
    keyed = dataclasses.replace(result.report, subject=result.first_fit, layer_records=result.layers)
    return dataclasses.replace(result.report, findings=baseline.apply(keyed, name).findings)


def _whole_numbers(context: click.Context, option: click.Parameter, value: str | None) -> list[int] | None:
    try:
        return None if value is None else [int(size) for size in value.split(",")]
    except ValueError:
        raise click.BadParameter("give whole numbers with commas between them, such as 32,128.") from None


@click.command()
@click.option("--batch-sizes", metavar="N,N", callback=_whole_numbers, help="[default: 8,32,128,512,2048]")
@program_options
@report_options
def compare_command(batch_sizes: list[int] | None, output: Output, **fields: Any) -> None:
    """Run a model on this machine's CPU and GPU, and compare their numbers and their speed.

    SUBJECT is a .keras or .h5 file; or file.py:function, for a function that returns a model or (model, x, y); or a
    script, notebook or module, which is executed up to its first fit. Its own arguments follow `--`.

    The formats are text, json and html. Exit status: 0 the GPU agrees with the CPU; 1 it diverges or fails; 2 could
    not do the job.
    """
    if output.format not in ("text", "json", "html"):
        raise click.UsageError(f"A comparison has no {output.format} form: choose text, json or html.")
    sizes = None if batch_sizes is None else checked_batch_sizes(batch_sizes)
    job = Compare(**fields, target="live", batch_sizes=sizes, outputs=_absolute(output.path))
    comparison = api.compare(job, verbose=output.verbose)
    if output.format == "text":
        write_lines(views.lines(comparison, verbose=output.verbose), output)
    else:
        write(comparison.to_json() if output.format == "json" else comparison.to_html(), output)
    if output.path:
        say(f"{comparison.advice.splitlines()[0]} Wrote {output.path}.")
    sys.exit(0 if comparison.agrees else 1)


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@click.option("--steps", type=click.IntRange(min=1), metavar="N", help="Stop the script after N training steps.")
@module_option
@rewrite_option
@strict_option
@report_options
def run_command(
    script: str,
    arguments: tuple[str, ...],
    steps: int | None,
    is_module: bool,
    rewrite: bool,
    strict: bool,
    output: Output,
) -> None:
    """Run SCRIPT with TensorFlow's placement log on, and report where its ops really ran.

    Options go before SCRIPT; whatever follows it is the script's. The script keeps its own output, and the exit
    status is the script's. If that is 0 and the GPU computed wrong numbers, it is 1.
    """
    program = identify(script, arguments, is_module=True) if is_module else plain_script(script, arguments)
    report, status = api.run_for_real(Run(program, steps, rewrite), stdout=2 if output.needs_stdout else 1)
    if output.path is None and output.format == "text":
        click.echo(err=True)  # the script may have stopped in the middle of a line
    with contextlib.suppress(SystemExit):
        emit(Policy(strict).apply(report), output)
    sys.exit(status or int(strict and bool(report.wrong_numbers)))

"""The commands that explain a log, an install or a code: `diagnose`, `doctor` and `explain`."""

from __future__ import annotations

import json
import re
import shutil
import textwrap
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from placement_audit.cli.output import Output, emit, report_options, write
from placement_audit.codes import CODES, Code
from placement_audit.report.explain import Explanation, explain
from placement_audit.troubleshoot.environment import doctor, setup_report
from placement_audit.troubleshoot.logs import report_on
from placement_audit.troubleshoot.sources import Source


@click.command("diagnose")
@click.argument("file", default="-")
@report_options
def diagnose_command(file: str, output: Output) -> None:
    """Explain an error or a log of TensorFlow's, or of its installer's. It need not be installed.

    FILE is a log, a crash report or a saved notebook, gzipped or not.
    Without it, or with -, the text is read from standard input:

    \b
        pbpaste | placement-audit diagnose
        python train.py 2>&1 | placement-audit diagnose
    """
    emit(report_on(_source(file)), output)


@click.command("doctor")
@click.argument("file", required=False)
@report_options
def doctor_command(file: str | None, output: Output) -> None:
    """Check that TensorFlow, the plugin, Keras, Python and the machine go together.

    Without FILE, this Python is examined; TensorFlow is imported only in a child process. FILE is a
    pyproject.toml, setup.py, Pipfile, environment.yml, requirements or lock file, or the output of `pip freeze`,
    `pip list` or `conda list`; - is standard input:

    \b
        pip freeze | placement-audit doctor -
    """
    emit(doctor() if file is None else setup_report.examine_listing(_source(file)), output)


def _source(file: str) -> Source:
    return Source(None if file == "-" else Path(file))


MAX_WIDTH = 100


@click.command()
@click.argument("code", required=False)
@click.option("--format", "format_name", type=click.Choice(["text", "json"]), default="text", show_default=True)
def explain_command(code: str | None, format_name: str) -> None:
    """Explain a finding's CODE, with an example and its fix. With no CODE, list them."""
    data: dict[str, Any]
    if code is None:
        text, data = _listing(), {"codes": [_summary(known) for known in CODES]}
    else:
        explanation = explain(code)
        text, data = "\n\n".join(_blocks(explanation)), {**_summary(explanation.code), **asdict(explanation)}
    document = {"format": "placement-audit-explain", "version": 1, **data}
    write(json.dumps(document, indent=1) if format_name == "json" else text, Output(format_name))


def _summary(code: Code) -> dict[str, str]:
    return {"code": code, "severity": CODES[code].severity, "meaning": CODES[code].summary}


def _listing() -> str:
    width = max(map(len, CODES))
    rows = [f"{code:{width}}  {record.severity:7}  {record.summary}" for code, record in CODES.items()]
    return "\n".join([*rows, "", "`placement-audit explain CODE` says more."])


def _blocks(explanation: Explanation) -> Iterator[str]:
    yield f"{CODES[explanation.code].severity}[{explanation.code}]: {explanation.consequence}"
    yield from map(_filled, explanation.text.split("\n\n"))
    for label, example in (("Example", explanation.failing), ("Fix", explanation.cured)):
        yield _filled(f"{label}: {example.introduction}")
        yield textwrap.indent(example.code, "    ")


def _filled(paragraph: str) -> str:
    """A paragraph or a list, at the terminal's width."""
    width = max(40, min(shutil.get_terminal_size((MAX_WIDTH, 0)).columns, MAX_WIDTH))
    indent = "  " if paragraph.startswith("- ") else ""
    wrapper = textwrap.TextWrapper(width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
    return "\n".join(
        wrapper.fill(" ".join(item.split())) for item in re.split(r"\n(?=- )", paragraph.replace("**", ""))
    )

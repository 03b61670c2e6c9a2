"""The options that every reporting command shares, on a command made for the test."""

import os
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from placement_audit import AuditError, Report
from placement_audit.cli.output import baseline_options, emit, report_options
from placement_audit.report import formats
from tests.report import samples


@click.command()
@click.argument("subject")
@click.argument("sample")
@report_options
@baseline_options
def command(subject, sample, output, baseline):
    emit(baseline.apply(getattr(samples, sample)(), subject), output)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words: CliRunner().invoke(command, ["model.py:build", *words], catch_exceptions=False)


@pytest.mark.parametrize("name", formats.NAMES)
@pytest.mark.parametrize(("sample", "status"), [("clean", 0), ("falls_back", 1), ("conflict", 1)])
def test_the_exit_status_follows_the_verdict_in_every_format(run, name, sample, status):
    result = run(sample, "--format", name)
    assert (result.exit_code, result.stdout) == (status, formats.render(getattr(samples, sample)(), name) + "\n")


def test_the_suffix_chooses_the_format_unless_one_is_given(run, tmp_path):
    assert run("conflict", "-o", "report.html").stdout == ""
    samples.conflict().to_html(tmp_path / "same.html")
    assert (tmp_path / "report.html").read_bytes() == (tmp_path / "same.html").read_bytes()
    run("conflict", "-o", "report.html", "--format", "json")
    assert Report.from_json(tmp_path / "report.html") == samples.conflict()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", "no/such/report.json"], "there is no directory"),
        (["-o", "."], "names a directory"),
        (["-o", "new/"], "names a directory"),
        (["-o", "x" * 300], "too long"),
        (["-o", "model.py"], "would overwrite model.py"),
        (["-o", "new.json", "--baseline", "new.json", "--update-baseline"], "would overwrite new.json"),
        (["--baseline", "missing.json"], "add --update-baseline"),
        (["--baseline", "model.py", "--update-baseline"], "is not a baseline"),
    ],
)
def test_a_bad_file_is_refused_before_the_work_starts(run, tmp_path, options, message):
    (tmp_path / "model.py").write_text("precious")
    with pytest.raises(AuditError, match=message):
        run("no such sample, so the work would crash", *options)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("model.py", "precious")]


def test_a_baseline_from_first_use_to_stale(run):
    use = ("--baseline", "baseline.json")
    assert run("falls_back", "--update-baseline").exit_code == 2
    assert run("falls_back", *use, "--update-baseline").exit_code == 0
    accepted = run("falls_back", *use)
    assert accepted.exit_code == 0
    assert "falls-back: 1 CPU fallback (all accepted)" in accepted.stdout
    assert run("conflict", *use).exit_code == 1
    mended = run("clean", *use, "--format", "json")
    assert Report.from_json(mended.stdout).passes
    assert 'cpu-fallback Elu in layer "dense". --update-baseline removes it' in mended.stderr


def test_a_report_that_judged_too_little_says_that_it_leaves_the_baseline_alone(run, tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "clean", lambda: Report("metal", judged=False))
    result = run("clean", "--baseline", "baseline.json", "--update-baseline")
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [])
    assert "as it was: too little was judged" in result.stderr


def in_a_process(pytestconfig, *words, **options):
    script = "from tests.report.test_output import command; command()"
    arguments = [sys.executable, "-c", script, "model.py", *words]
    return subprocess.run(arguments, cwd=pytestconfig.rootpath, stderr=subprocess.PIPE, **options)


def test_a_console_without_arrows_still_gets_the_report(pytestconfig):
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = in_a_process(pytestconfig, "conflict", stdout=subprocess.PIPE, env=environment)
    assert b"embeddings -> Resource" in done.stdout


def test_a_closed_pipe_leaves_the_exit_status_alone(pytestconfig):
    reading, writing = os.pipe()
    os.close(reading)
    done = in_a_process(pytestconfig, "clean", stdout=writing)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_pipe_can_be_the_output(pytestconfig):
    done = in_a_process(pytestconfig, "clean", "--format=json", "-o", "/dev/stdout", stdout=subprocess.PIPE)
    assert Report.from_json(done.stdout) == samples.clean()

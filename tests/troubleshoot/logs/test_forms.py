"""Text as people paste or save it gives what clean text gives."""

import dataclasses
import gzip
import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from placement_audit import AuditError, Report, diagnose
from placement_audit.cli import main
from placement_audit.troubleshoot import sources as notebook
from tests.troubleshoot.logs import texts
from tests.troubleshoot.logs.texts import CONFLICT, DECORATIONS, LAYOUTS

FALLBACK = texts.STARTUP + texts.step("net/attend/einsum/Einsum Einsum CPU", "adam/Add AddV2 CPU")


def content(report):
    return dataclasses.replace(report, subject="")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("text", [CONFLICT, FALLBACK], ids=["conflict", "fallback"])
def test_layouts(text, layout):
    assert diagnose(LAYOUTS[layout](text)) == diagnose(text)


@pytest.mark.parametrize("layout", ["as it was", "newlines to spaces", "JSON", "notebook"])
@pytest.mark.parametrize("decoration", DECORATIONS)
def test_decorations(decoration, layout):
    assert diagnose(LAYOUTS[layout](DECORATIONS[decoration](CONFLICT))) == diagnose(CONFLICT)
    assert diagnose(LAYOUTS[layout](DECORATIONS[decoration](FALLBACK))).findings == diagnose(FALLBACK).findings


def test_underscores_taken_for_italics():
    text = CONFLICT.replace("_=", "=").replace("_Arg:", "Arg:")
    assert diagnose(text) == diagnose(CONFLICT)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be", "cp1252"])
@pytest.mark.parametrize("layout", ["CRLF", "notebook"])
def test_encodings(tmp_path, encoding, layout):
    (tmp_path / "log").write_bytes(LAYOUTS[layout](f"Époque 1\n{CONFLICT}").encode(encoding))
    assert content(diagnose(tmp_path / "log")) == content(diagnose(CONFLICT))


def test_gzip(tmp_path):
    (tmp_path / "log.gz").write_bytes(gzip.compress(CONFLICT.encode()))
    assert content(diagnose(tmp_path / "log.gz")) == content(diagnose(CONFLICT))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_text_beyond_ascii_is_kept(tmp_path, encoding):
    text = "Epoch 1 ━━━━ 训练开始了上\b\b\r\n" * 50 + CONFLICT.replace("/tagger/train", "/模型/train")
    (tmp_path / "log").write_bytes(text.encode(encoding))
    assert content(diagnose(tmp_path / "log")) == content(diagnose(text))
    assert diagnose(text).conflicts[0].source == "/Users/me/模型/train.py:31"


def piped(data):
    return Report.from_json(CliRunner().invoke(main, ["diagnose", "--format", "json"], input=data).output)


LONG = "".join(f"step {at} loss {at * at}\n" for at in range(40_000))


def test_gzip_is_read_from_a_pipe_in_several_members():
    data = b"".join(gzip.compress(part.encode("utf-16-le")) for part in ("a", LONG, CONFLICT)) + bytes(512)
    assert content(piped(data)) == content(diagnose(CONFLICT))


@pytest.mark.parametrize("padding", ["", LONG], ids=["short", "long"])
@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-8], lambda data: data[:-8] + bytes(8), lambda data: data + b"Bus error: 10"],
    ids=["cut off", "wrong checksum", "followed by text"],
)
def test_a_damaged_gzip_gives_what_it_can(damage, padding):
    broken, sound = (piped(damage(gzip.compress((padding + text).encode()))) for text in (CONFLICT, texts.step()))
    assert broken.findings == diagnose(CONFLICT).findings
    assert sound.verdict == "unknown"
    assert "compressed data" in sound.unchecked[0]


@pytest.mark.parametrize(
    ("added", "verdict"),
    [(CONFLICT.encode("utf-16"), "fails"), (b"one stray \0 byte\n", "clean")],
    ids=["UTF-16", "a zero"],
)
def test_zero_bytes_in_a_log_hide_nothing(added, verdict):
    assert piped(texts.step().encode() * 20 + added).verdict == verdict


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("added", [CONFLICT, "Killed\n", "Killed\r\n", "Bus error: 10"], ids=range(4))
def test_single_byte_text_in_a_wide_log_is_not_passed_over(encoding, added):
    log = (texts.step() + "训练开始了上\n").encode(encoding)
    assert piped(log).verdict == "clean"
    for mixed in (log * 30 + added.encode(), log * 900 + f"{added}\n".encode() + log):
        report = piped(mixed)
        assert report.verdict == "unknown"
        assert f"Single-byte text was added to this {encoding[:6].upper()} file" in report.unchecked[0]


def test_wide_text_is_found_in_the_middle_of_a_long_log():
    assert piped(f"{texts.step()}{LONG}".encode() + f"Bus error: 10\n{LONG}".encode("utf-16")).verdict == "fails"


def test_a_log_that_was_truncated_while_open_starts_with_zeros():
    assert content(piped(bytes(4001) + CONFLICT.encode())) == content(diagnose(CONFLICT))


def test_a_notebook_with_too_many_values_is_read_as_text(monkeypatch):
    cell = {"source": ["# zsh: bus error"], "outputs": []}
    text = json.dumps({"cells": [cell] * 50_000})
    assert not diagnose(text).findings
    monkeypatch.setattr(notebook, "MAX_VALUES", 100_000)
    assert [finding.code for finding in diagnose(text).findings] == ["native-crash"]


def test_a_notebooks_errors_are_read_and_its_code_is_not():
    error = {"output_type": "error", "ename": "InvalidArgumentError", "evalue": CONFLICT, "traceback": ["\x1b[0;31m-"]}
    cell = {"cell_type": "code", "source": ["# zsh: illegal hardware instruction"], "outputs": [error]}
    assert diagnose(json.dumps({"nbformat": 4, "cells": [cell]})).findings == diagnose(CONFLICT).findings


def test_an_exception_is_read_with_its_cause():
    with pytest.raises(RuntimeError) as caught:
        raise RuntimeError("training failed") from ValueError(texts.HEADLINE + texts.debug_info())
    assert diagnose(caught.value).conflicts[0].op_types == ("Unique", "UnsortedSegmentSum")


def test_a_str_is_never_a_path(tmp_path):
    (tmp_path / "log").write_text(CONFLICT)
    assert diagnose(str(tmp_path / "log")).verdict == "unknown"


def test_other_types_are_refused():
    with pytest.raises(AuditError, match="not bytes"):
        diagnose(b"text")


@pytest.mark.parametrize(("text", "status"), [(CONFLICT, 1), (FALLBACK, 1), ("hello", 1), (texts.step(), 0)])
def test_the_command_reads_standard_input(text, status):
    result = CliRunner().invoke(main, ["diagnose", "--format", "json"], input=text.encode("utf-16"))
    assert result.exit_code == status
    assert content(Report.from_json(result.output)) == content(diagnose(text))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"PK\x03\x04model", "a saved model"),
        (bytes(range(256)) * 9, "binary data"),
        (gzip.compress(CONFLICT.encode())[:12], "cut off"),
    ],
    ids=["missing", "empty", "model", "binary", "only a gzip header"],
)
def test_a_bad_file_gets_one_sentence(tmp_path, data, cause):
    if data is not None:
        (tmp_path / "log").write_bytes(data)
    result = CliRunner().invoke(main, ["diagnose", str(tmp_path / "log")])
    assert (result.exit_code, result.output.count("\n")) == (2, 1)
    assert cause in result.output


def test_nothing_heavy_is_imported():
    code = (
        "import sys, placement_audit as p; print(p.diagnose(sys.stdin.read()).verdict, p.doctor('tensorflow').verdict,"
        "*sorted({'tensorflow', 'yaml', 'numpy', 'pandas', 'networkx'} & sys.modules.keys()))"
    )
    child = subprocess.run([sys.executable, "-c", code], input=CONFLICT, capture_output=True, text=True, check=True)
    assert child.stdout.split() == ["fails", "unknown"]

import dataclasses
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from placement_audit import AuditError, Report
from placement_audit.report import baseline, formats
from placement_audit.report.formats import json_report
from tests.report import samples

STORED = Path(__file__).parent / "data" / "report-v1.json"

ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=5), inner, max_size=2),
    max_leaves=4,
)


@pytest.mark.parametrize("report", [samples.conflict(), samples.falls_back(), Report("metal", judged=False)])
def test_a_report_round_trips(report):
    assert Report.from_json(report.to_json()) == report


def test_version_1_is_still_read():
    report = Report.from_json(STORED)
    assert (report.verdict, report.conflicts[0].op_types) == ("fails", ("ResourceSparseApplyAdagradV2",))
    assert (report.op_records[2].repeats, report.edge_records[2].shape) == (None, (32, None))
    assert report.suggestions[0].verified


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    return len(whole) == len(part) and all(map(holds, whole, part)) if isinstance(part, list) else whole == part


def test_the_first_releases_report_opens_whole():
    stored, written = json.loads(STORED.read_text()), json.loads(Report.from_json(STORED).to_json())
    assert [key for key in stored if key != "written_by" and not holds(written[key], stored[key])] == []


def test_a_report_from_before_the_verdict_wrong_numbers_opens_whole_and_has_it():
    path = STORED.with_name("report-v1-wrong-numbers.json")
    report, stored = Report.from_json(path), json.loads(path.read_text())
    assert [stored["verdict"], *(step["verdict"] for step in stored["steps"])] == ["falls-back", "falls-back", "clean"]
    assert [report.verdict, *(step.verdict for step in report.steps)] == ["wrong-numbers", "wrong-numbers", "clean"]
    del stored["findings"][0]["strict"]
    written = json.loads(report.to_json())
    assert [key for key in stored if key != "written_by" and not holds(written[key], stored[key])] == [
        "verdict",
        "steps",
    ]


def test_the_baseline_that_was_written_with_that_report_still_accepts_it():
    report = Report.from_json(STORED.with_name("report-v1-wrong-numbers.json"))
    report = dataclasses.replace(report, findings=[dataclasses.replace(f, accepted=None) for f in report.findings])
    sections = baseline.read(STORED.with_name("baseline-v1-wrong-numbers.json"))
    accepted, stale = baseline.accept(report, sections, baseline.Key.of(report, "check", "train.py"))
    assert (report.passes, accepted.passes, stale) == (False, True, ())


def test_a_script_finds_verdict_and_severity_without_this_package():
    document = json.loads(samples.falls_back().to_json())
    assert (document["version"], document["verdict"], document["passes"]) == (1, "falls-back", False)
    assert (document["findings"][0]["severity"], document["findings"][0]["layer"]) == ("warning", "dense_1")


def test_reading_and_rendering_import_neither_tensorflow_nor_pandas():
    script = (
        "import pathlib, sys; from placement_audit import Report; from placement_audit.report import formats\n"
        "report = Report.from_json(pathlib.Path(sys.argv[1]))\n"
        "[formats.render(report, name) for name in formats.NAMES]\n"
        "print({'tensorflow', 'pandas', 'networkx'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, STORED], text=True).strip() == "set()"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_redirected_by_powershell_is_read(tmp_path, encoding):
    (tmp_path / "report.json").write_text(samples.conflict().to_json(), encoding=encoding, newline="\r\n")
    assert Report.from_json(tmp_path / "report.json") == samples.conflict()


def test_keys_from_a_later_release_are_passed_over():
    document = json.loads(samples.conflict().to_json())
    document["new"] = document["ops"][0]["new"] = document["findings"][0]["new"] = 1
    assert Report.from_json(json.dumps(document)) == samples.conflict()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d.update(version=2), "version 2 report.*upgrade"),
        (lambda d: d.update(format="other"), "is not a report"),
        (lambda d: d.pop("findings"), 'lacks "findings"'),
        (lambda d: d.update(judged="no"), "got `str`, at judged"),
        (lambda d: d["ops"][2].update(role="boss"), r"'boss', at ops\[2\].role"),
        (lambda d: d["ops"][2].update(role="\ud800"), "not a valid report"),
        (lambda d: d["findings"][0].update(code="new-code"), "'new-code', unknown to this release"),
        (lambda d: d["findings"][0]["suggestions"][1].pop("title"), r"`title`, at findings\[0\].suggestions\[1\]"),
    ],
)
def test_a_damaged_report_is_refused_with_the_place(edit, message):
    document = json.loads(samples.conflict().to_json())
    edit(document)
    with pytest.raises(AuditError, match=message):
        Report.from_json(json.dumps(document))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "it is empty"),
        ('{"format": ', "breaks at line 1"),
        ("report.json", "pass a file as a pathlib.Path"),
        (b"\x89PNG\xff", "not JSON text"),
        (Path("no/such.json"), "Cannot read"),
        (Path(), "Cannot read"),
        ({}, "not dict"),
    ],
)
def test_what_is_not_json_is_refused(source, message):
    with pytest.raises(AuditError, match=message):
        Report.from_json(source)


def test_endless_nesting_is_refused():
    with pytest.raises(AuditError, match="nested too deeply"):
        Report.from_json("[" * 10**6)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(json_report.MAX_BYTES + 1)
    with pytest.raises(AuditError, match="larger than 1,000 MB"):
        Report.from_json(tmp_path / "huge.json")


@settings(max_examples=150, deadline=None)
@given(st.data(), ANY_JSON)
def test_whatever_is_read_can_be_rendered(data, value):
    document = holder = json.loads(samples.conflict().to_json())
    while True:
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not (isinstance(holder[key], dict | list) and holder[key] and data.draw(st.integers(0, 4))):
            break
        holder = holder[key]
    holder[key] = value
    try:
        report = Report.from_json(json.dumps(document))
    except AuditError:
        return
    assert all(formats.render(report, name) for name in formats.NAMES)


def test_a_pickle_leaves_the_cached_views_behind():
    report = samples.conflict()
    before = pickle.dumps(report)
    assert len(report.graph) == len(report.ops)
    assert pickle.dumps(report) == before
    assert pickle.loads(before) == report

"""Long logs and hostile text: flat memory, nothing lost, no crash."""

import random
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from placement_audit import Report, diagnose
from placement_audit.troubleshoot.logs import messages as errors
from placement_audit.troubleshoot.logs.reader import BLOCK, PHRASES, LogReader, PhraseSearch
from tests.troubleshoot.logs import test_errors, texts
from tests.troubleshoot.logs.texts import CONFLICT, CPU, GPU, executed

OPS = ["MatMul", "Conv2D", "AddV2", "ReadVariableOp", "Relu"]
PLACEMENTS = "".join(executed(OPS[at % 5]).replace("131415", f"{at:06}") for at in range(5000))
PROGRESS = "".join(f"{at}/9999 [====>....] - ETA: {at % 60}s - loss: 0.{at}\n" for at in range(9999))
SAMPLES = [CONFLICT, texts.STARTUP, texts.step("a/Elu Elu CPU"), *(case[0] for case in test_errors.CASES.values())]


def write_log(path, unit, megabytes):
    with path.open("w") as file:
        file.writelines([unit] * (megabytes * 10**6 // len(unit)))
    return path


@pytest.mark.parametrize("noise", [PLACEMENTS, PROGRESS], ids=["placements", "progress"])
@pytest.mark.parametrize("shift", [0, 900, 1700, BLOCK // 2])
def test_an_error_deep_in_a_log_is_read_whole(noise, shift):
    before = (noise * 4)[: 12 * BLOCK - shift].rpartition("\n")[0]
    assert diagnose(f"{before}\n{CONFLICT}{noise}").conflicts == diagnose(CONFLICT).conflicts


def test_repeats_are_counted_and_one_new_line_among_them_is_seen():
    reader = LogReader()
    reader.feed(PLACEMENTS * 4 + executed("Einsum", CPU) + PLACEMENTS * 4)
    assert [finding.op_types for finding in reader.report().fallbacks] == [("Einsum",)]
    assert reader.executions == {**dict.fromkeys(OPS, 8000), "Einsum": 1}


def test_a_long_log_without_newlines_loses_no_node():
    log = texts.step(*(f"net/dense_{at}/Relu Relu" for at in range(4000)))
    assert diagnose(log.replace("\n", " ")) == diagnose(log)


def test_too_many_messages_are_not_passed_over_in_silence(monkeypatch):
    monkeypatch.setattr(errors, "MAX_MESSAGES", 3)
    report = diagnose("".join(f"Unable to find any devices for spec /device:GPU:{at}\n" for at in range(1, 9)))
    assert len(report.findings) == 3
    assert "Only the first 3" in report.unchecked[-1]


def test_memory_is_flat(tmp_path):
    peaks = []
    for megabytes in (3, 24):
        path = write_log(tmp_path / "log", PLACEMENTS + PROGRESS, megabytes)
        tracemalloc.start()
        diagnose(path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


HOSTILE = [
    *("a", " ", "\\", "\x1b[", "> ", "(", ": (A", "/job:", "C:\\a", 'File "', "[[", "x (Const) ", "Unique: CPU "),
    *("Cannot assign a device for operation ", "Executing op ", "Registered kernels: ", f"a: (B): {GPU} "),
    *("failed assertion ", "a.cc:1: ", "Check failed: ", "Error: ", "metal_plugin::", "libmetal_plugin.dylib "),
]


@pytest.mark.parametrize("unit", HOSTILE)
def test_a_long_run_of_one_fragment_is_read(unit):
    text = texts.HEADLINE + texts.old_debug_info({}) + unit * (100_000 // len(unit))
    assert diagnose(text).verdict == "fails"


@pytest.mark.parametrize("offset", range(8))
def test_the_hashed_search_agrees_with_a_plain_one(offset):
    chance = random.Random(offset)
    search = PhraseSearch([*PHRASES, b"tiny"])
    search.found_in(bytes(3 << 20))
    for _ in range(20):
        first, middle, last, cut = chance.sample([*sorted(PHRASES), b"tiny"], 4)
        data = first + chance.randbytes(3000 + offset) + middle + cut[:-1] + chance.randbytes(offset) + last
        assert search.found_in(data) == {phrase for phrase in (*PHRASES, b"tiny") if phrase in data}


def damaged(seed):
    """Pieces of real messages, cut, shuffled and mangled."""
    chance = random.Random(seed)
    pieces = []
    for sample in chance.choices(SAMPLES, k=chance.randint(1, 4)):
        for _ in range(chance.randint(0, 3)):
            start, end = sorted(chance.choices(range(len(sample) + 1), k=2))
            sample = chance.choice(
                [sample[start:], sample[:end], sample[:start] + chance.choice(HOSTILE) + sample[end:]]
            )
        pieces.append(sample)
    mangle = chance.choice([*texts.DECORATIONS.values(), *texts.LAYOUTS.values()])
    return mangle(chance.choice(["", " ", "\n"]).join(pieces))


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**32).map(damaged), st.text(max_size=20))
def test_any_text_gets_a_sound_report(text, extra):
    report = diagnose(text + extra)
    assert Report.from_json(report.to_json()) == report
    assert all(suggestion.id for suggestion in report.suggestions)
    node_names = [op.name for op in report.op_records]
    assert len(set(node_names)) == len(node_names)
    assert {name for edge in report.edge_records for name in edge[:2]} <= set(node_names)
    assert report.verdict != "clean" or any(op.device != "CPU" for op in report.op_records)

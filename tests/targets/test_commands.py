import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from placement_audit.cli import main
from placement_audit.targets import releases

SAMPLES = Path(__file__).parent / "samples"
SNAPSHOT = str(SAMPLES / "snapshot-v1.json")


def run(*arguments, status=0):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def words(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_an_op_is_shown_by_release():
    lines = words(run("ops", "Einsum", "RngReadAndSkip"))
    assert lines[:2] == ["Einsum", "metal-0.1.1+tf2.5 to 1.2.0+tf2.19 no kernel"]
    assert lines[2].startswith("cuda+tf2.")
    assert "float32" in lines[2]
    assert "metal-0.5.1+tf2.9 to 1.2.0+tf2.19 any dtype (host memory: alg, delta, resource)" in lines
    assert "metal-0.1.1+tf2.5 to 0.5.0+tf2.9 no kernel" in lines


def test_an_op_that_needs_a_newer_macos_says_so():
    assert "only on macOS 13.0 or later" in run("ops", "StatelessRandomUniformV2")


def test_json_has_every_target():
    by_target = json.loads(run("ops", "CudnnRNN", "--format", "json"))["ops"]["CudnnRNN"]
    assert by_target["metal-0.1.1+tf2.5"] == [{"attrs": {"T": ["float32"]}, "host_memory": []}]
    assert len(by_target) == len(releases.PAIRS) + 1
    assert by_target["metal-1.2.0+tf2.18"] == [{"attrs": {"T": ["float16", "bfloat16", "float32"]}, "host_memory": []}]


@pytest.mark.parametrize("name", ["TopKV2", "topkv2", "top_k_v2", "tf.raw_ops.TopKV2"])
def test_other_spellings_of_an_op(name):
    assert words(run("ops", name, "--target", "metal"))[1].startswith("TopKV2 T: float32")


@pytest.mark.parametrize(
    ("name", "hint"),
    [("Einsun", "did you mean Einsum"), ("batchnorm", "FusedBatchNorm"), ("qqq", "lists"), ("", "lists")],
)
def test_an_unknown_op_gets_near_matches(name, hint):
    assert hint in run("ops", name, status=2)


def test_one_targets_ops_are_listed():
    lines = words(run("ops", "--target", SNAPSHOT))
    assert lines[:3] == [
        "3 ops have a GPU kernel in snapshot-v1.json:metal-1.2.0+tf2.18:",
        "Add T: float16, bfloat16, float32",
        "T: int32 (host memory: x, y, z)",
    ]


def test_an_op_from_a_later_release_is_no_typo():
    assert words(run("ops", "Conv", "--target", "metal-0.1.1"))[1] == "Conv no kernel"


def test_a_diff_shows_dtypes_gained_and_lost():
    lines = words(run("ops", "--diff", "metal-1.0.1", "metal-1.1.0+tf2.13"))
    assert lines[:3] == [
        "From metal-1.0.1+tf2.13 to metal-1.1.0+tf2.13, 9 ops differ on the GPU.",
        "- Abs T: int32 (host memory: x, y)",
        "+ Abs T: int32, int64",
    ]
    assert "no op differs" in run("ops", "--diff", "metal-1.1.0+tf2.17", "metal-1.2.0+tf2.17")


@pytest.mark.parametrize(
    ("sample", "arguments"),
    [
        ("ops-v1.json", ["ops", "Add", "--target", SNAPSHOT]),
        ("ops-diff-v1.json", ["ops", "Abs", "--diff", "metal-1.0.1", "metal-1.1.0+tf2.13"]),
    ],
)
def test_the_json_forms_stay_as_they_are(sample, arguments):
    assert json.loads(run(*arguments, "--format", "json")) == json.loads((SAMPLES / sample).read_text())


def test_targets_are_listed():
    lines = words(run("targets"))
    assert lines[1] == "metal-1.2.0 2.16 to 2.19 3.9 to 3.12 12.0 184"
    listed = json.loads(run("targets", "--format", "json"))["targets"]
    assert [entry["name"] for entry in listed] == [f"metal-{one.version}" for one in releases.PLUGINS[::-1]] + ["cuda"]


def test_one_target_is_described():
    assert {"plugin 1.2.0", "is_arm_mac yes", "kind snapshot"} <= set(words(run("targets", SNAPSHOT)))
    assert json.loads(run("targets", "cuda", "--format", "json"))["target"]["has_xla"] is True


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["ops", "--target", "mps"], "There is no target 'mps'"),
        (["ops", "--target", "cuda", "--diff", "metal", "cuda"], "leave out --target"),
        (["targets", "metal-9"], "no table for tensorflow-metal 9"),
        (["snapshot", "no/such/directory/mac.json"], "there is no directory"),
    ],
)
def test_misuse_exits_with_2(arguments, problem):
    assert problem in run(*arguments, status=2)


def test_a_measured_target_is_described_with_its_measurements():
    path = str(Path(__file__).parent / "samples" / "snapshot-v1-measured.json")
    assert "defects present       ignored-mask" in CliRunner().invoke(main, ["targets", path]).output
    described = json.loads(CliRunner().invoke(main, ["targets", path, "--format", "json"]).output)
    assert described["target"]["measurements"]["costs"]["measured"]

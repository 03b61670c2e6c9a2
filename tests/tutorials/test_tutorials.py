"""With `enable_rewrites()`, on the stand-in with the plugin's faults, tutorial-style models train as on the CPU."""

import json

import pytest

from tests.requirements import keras_major
from tests.standin import StandIn
from tests.standin.mac import AS_APPLE_SILICON, ThisMachine
from tests.tutorials.measure import MODELS

pytestmark = pytest.mark.standin
MEASURE = ("-m", "tests.tutorials.measure")
CLEAN_ALREADY = {2: ["video_frames_into_gru"], 3: []}  # Keras 3 stacks the frames' results, and Keras 2 reshapes


def by_name(result):
    assert result.returncode == 0, result.stderr[-4000:]
    rows = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]
    assert [row for row in rows if "error" in row] == []
    return {row["name"]: row for row in rows}


def left_off_the_gpu(names):
    """Check that each model needs the line, is told so, and gets the CPU's losses with it. Returns the unclean ones."""
    # The reference is a Mac without the plugin: there, Keras 2 takes "nadam" for its legacy class, with other numbers.
    plain = by_name(ThisMachine().python(*MEASURE, "plain", *names, env=AS_APPLE_SILICON, timeout=3600))
    rewritten = by_name(StandIn(plugin_faults=True).python(*MEASURE, "rewritten", *names, timeout=3600))
    for name in names:
        assert (plain[name]["verdict"] == "clean") == (name in CLEAN_ALREADY[keras_major()]), name
        tolerance = 0.02 if plain[name]["sixteen_bits"] else 0.001
        assert rewritten[name]["losses"] == pytest.approx(plain[name]["losses"], rel=tolerance), name
        assert not rewritten[name]["wrong_numbers"], name
    fixed = [name for name in names if rewritten[name]["verdict"] == "clean"]
    assert {name: plain[name]["not_offered"] for name in fixed if plain[name]["not_offered"]} == {}
    return {name: row["left"] for name, row in rewritten.items() if row["verdict"] != "clean"}


@pytest.mark.thorough
def test_a_few_models_become_clean_with_the_losses_of_the_cpu():
    assert left_off_the_gpu(["flowers_with_augmentation", "masked_simple_rnn", "keyword_spotting", "ct_scans"]) == {}


@pytest.mark.slow
def test_most_models_become_clean_and_none_gets_other_losses():
    need_the_line = len(MODELS) - len(CLEAN_ALREADY[keras_major()])
    assert need_the_line >= 40
    left = left_off_the_gpu(list(MODELS))
    assert len(left) <= 0.15 * need_the_line, left

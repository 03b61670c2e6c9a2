"""From measurements to an answer, and its forms. No TensorFlow is needed."""

import dataclasses
import itertools
import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from placement_audit import AuditError, compare
from placement_audit.measure.compare.differences import LayerProbe, ToleranceCheck, update_errors
from placement_audit.measure.compare.result import Comparison, DefectMatch, Difference, Divergence, Spread, Timing
from placement_audit.support.numerics import has_signal

SAMPLE = Path(__file__).with_name("comparison-1.json")
OUTPUT, INPUT = LayerProbe("a", "output", ""), LayerProbe("pool", "gradient", "input")
GRADIENT, BIAS = (
    LayerProbe("a", "gradient", "kernel", is_weight=True),
    LayerProbe("b", "gradient", "bias", is_weight=True),
)


def timed(*gpu_times, spread=0.02):
    """The CPU takes 10 ms at each of the batch sizes 8, 32, 128 and so on."""

    def around(time):
        return Spread(time * (1 - spread), time, time * (1 + spread))

    timings = tuple(Timing(8 * 4**index, around(10), around(time)) for index, time in enumerate(gpu_times))
    rows = (Difference("dense", "Dense", 1e-7, 2e-7, True),)
    return Comparison('train step of "net"', "live+tf2.18", difference_records=rows, timing_records=timings)


def diverging(layer="hidden"):
    rows = (Difference("first", "Dense", 0.0, 0.5, False), Difference(layer, "Dense", math.inf, None, False))
    divergence = Divergence(layer, "output", math.inf)
    return dataclasses.replace(timed(40, 5, spread=0.25), difference_records=rows, divergence=divergence)


@pytest.mark.parametrize(
    ("comparison", "threshold", "start", "has_snippet"),
    [
        (timed(40, 10, 5, 2), 128, "Use the GPU from batch size 128 on: it is 5.0 times as fast", True),
        (timed(5, 2), 8, "Use the GPU from batch size 8 on", False),
        (timed(5, 20, 5), 128, "Use the GPU from batch size 128 on", True),
        (timed(5, 20), None, "Stay on the CPU: it is 2.0 times as fast at batch size 32", True),
        (timed(9.5), None, "Stay on the CPU: the GPU is not clearly faster", True),
        (timed(7, spread=0.3), None, "Stay on the CPU: the GPU is not clearly faster", True),
        (diverging(), None, 'Stay on the CPU: the GPU gives other numbers, first in layer "hidden"', True),
        (dataclasses.replace(timed(), failure="No kernel"), None, "Stay on the CPU: the model fails", True),
        (timed(), None, "The numbers agree, but the speed could not be measured", False),
    ],
)
def test_advice(comparison, threshold, start, has_snippet):
    assert comparison.use_gpu_from == threshold
    assert comparison.advice.startswith(start)
    assert ("set_visible_devices" in comparison.advice) == has_snippet
    assert start in str(comparison)
    assert ("<svg" in comparison.to_html()) == bool(comparison.timing_records)


def test_the_tables():
    comparison = timed(40, 5)
    assert comparison.timings[["batch_size", "cpu_ms", "gpu_ms", "speedup", "faster"]].values.tolist() == [
        [8, 10, 40, 0.25, "CPU"],
        [32, 10, 5, 2, "GPU"],
    ]
    assert comparison.differences.values.tolist() == [["dense", "Dense", 1e-7, 2e-7, True]]


def test_json_keeps_its_first_format():
    stored, written = json.loads(SAMPLE.read_text()), json.loads(diverging().to_json())
    for document in (stored, written):
        del document["written_by"], document["advice"]
    assert written == stored


def with_defect(fix="set A=1", snippet='os.environ["A"] = "1"'):
    defect = DefectMatch("lost-relu", "The GPU skips the ReLU", ("use B",), fix, snippet)
    return dataclasses.replace(diverging(), defect=defect, rewritten=True)


def test_json_names_a_defect_and_its_fix():
    stored = json.loads(SAMPLE.with_name("comparison-1-defect.json").read_text())
    assert json.loads(with_defect().to_json()) | {"written_by": stored["written_by"]} == stored


def test_only_a_fix_that_worked_is_advised():
    fixed, unfixed = with_defect(), with_defect(None, "")
    assert fixed.advice.endswith('set A=1.\nos.environ["A"] = "1"')
    assert unfixed.advice == diverging().advice
    for form in (str, Comparison.to_html):
        assert "lost-relu" in form(fixed)
        assert "did not help: use B" in form(unfixed)
        assert "with rewrites" in form(fixed)


def test_the_plot_in_a_browser(tmp_path):
    from tests.report.browser import Browser

    browser = Browser(tmp_path)
    try:
        for theme in ("light", "dark"):
            browser.show(diverging("<b>hidden</b>").to_html(), theme)
            assert {"CPU", "GPU", "8", "32", "batch size"} <= set(browser.texts("svg text"))
            assert "<b>hidden</b>" in browser.texts("td")
            assert browser.worst_contrast()[0] >= 4.5
            assert not browser.collisions()
        tops = browser.driver.execute_script(
            "return [...document.querySelectorAll('circle')].map(circle => circle.getBoundingClientRect().top)"
        )
    finally:
        browser.driver.quit()
    cpu_small, cpu_large, gpu_small, gpu_large = tops
    assert gpu_small < cpu_small == cpu_large < gpu_large  # slower is higher up


@pytest.mark.parametrize(
    ("expected", "found", "diverges"),
    [
        ([1.0, -2.0], [1.00001, -2.0], False),
        ([1.0, 0.0], [1.0, -0.1], True),
        ([1e-9, 2e-9], [1e-9, 4e-9], True),
        ([1.0] * 70_000, [1.0] * 69_999 + [0.0], True),
        ([1.0, math.nan], [1.0, math.nan], False),
        ([1.0, 1.0], [1.0, math.nan], True),
        ([1.0, 1.0], [1.0], True),
        ([], [], False),
        ([1j], [-1j], True),
        ([True], [False], True),
        ([b"ash"], [b"ash"], False),
        ([b"ash"], [b"elm"], True),
        (np.float16([1.0]), np.float16([1.01]), False),
        (np.float32([1.0]), np.float32([1.01]), True),
    ],
)
def test_outputs(expected, found, diverges):
    check = ToleranceCheck({OUTPUT: np.asarray(expected)})
    assert (check.first_to_diverge(check.errors({OUTPUT: np.asarray(found)})) == OUTPUT) == diverges


def test_a_gradient_that_is_all_rounding_does_not_diverge():
    check = ToleranceCheck({GRADIENT: np.ones(4), BIAS: np.full(4, 1e-8)})
    assert check.first_to_diverge(check.errors({GRADIENT: np.ones(4), BIAS: np.full(4, -1e-8)})) is None
    assert check.first_to_diverge(check.errors({GRADIENT: np.ones(4), BIAS: np.full(4, 0.01)})) == BIAS


def test_the_gradient_of_an_input_counts_only_where_a_weight_is_affected():
    check = ToleranceCheck({INPUT: np.array([1.0, 0.0]), GRADIENT: np.ones(4)})
    other_tie = np.array([0.0, 1.0])
    assert check.first_to_diverge(check.errors({INPUT: other_tie, GRADIENT: np.ones(4)})) is None
    assert check.first_to_diverge(check.errors({INPUT: other_tie, GRADIENT: np.zeros(4)})) == INPUT


def test_an_update_is_judged_by_most_of_the_elements_that_moved():
    rows = np.array([0.0] * 90 + [1e-3] * 10)  # an embedding, of which a few rows were used
    one_sign_turned = rows * np.where(np.arange(100) == 99, -1, 1)
    found = [one_sign_turned, 1.9 * rows, 0 * rows, rows * np.nan]
    assert update_errors(found, [rows] * 4) == pytest.approx([0, 0.9, 1, math.inf])


def test_a_step_that_diverges_alone_is_shown_with_its_batch_size():
    comparison = dataclasses.replace(timed(5), divergence=Divergence("dense", "update", 0.9), diverges_at=8)
    assert (comparison.agrees, comparison.use_gpu_from) == (False, None)
    assert 'in a step on 8, the update of layer "dense" diverges by 90.0%' in str(comparison)
    assert "diverges by 90.0%" in comparison.to_html()
    assert json.loads(comparison.to_json())["diverges_at"] == 8


def test_zeros_and_nans_show_nothing():
    assert [has_signal(np.array(values)) for values in ([0.0, math.nan], [0.0, 1.0])] == [False, True]


@pytest.mark.parametrize("sizes", [[], [0], [-1], [1.5], [True], "32", [2**40], itertools.count(1)], ids=repr)
def test_senseless_batch_sizes_are_refused(sizes):
    with pytest.raises(AuditError, match="batch size"):
        compare(None, batch_sizes=sizes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.keras"], "Cannot read missing.keras"),
        (["m.keras", "--batch-sizes", "a,b"], "whole numbers"),
        (["m.keras", "--batch-sizes", "0"], "from 1 to"),
        (["m.keras", "--format", "sarif"], "no sarif form"),
        (["m.keras", "extra"], "only a script takes arguments"),
    ],
)
def test_the_command_refuses_bad_input(tmp_path, arguments, message):
    command = [sys.executable, "-m", "placement_audit", "compare", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 2
    assert message in result.stderr
    assert "Traceback" not in result.stderr

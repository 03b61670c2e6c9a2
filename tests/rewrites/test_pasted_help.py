"""On the stand-in with the plugin's faults, the first suggestion removes its finding and keeps the CPU's numbers."""

import json
import subprocess
import sys

import pytest

from tests.requirements import keras_major
from tests.rewrites.pasted_help import MARK
from tests.standin import StandIn, zoo

pytestmark = [pytest.mark.tensorflow, pytest.mark.standin]

MODULE = "tests.rewrites.pasted_help"
EVERY_MODEL = [str(case) for case in zoo.cases(keras_major())]


def results(process):
    assert process.returncode == 0, process.stderr[-3000:]
    lines = (line.removeprefix(MARK) for line in process.stdout.splitlines() if line.startswith(MARK))
    return {result["name"]: result for result in map(json.loads, lines)}


def complaint(pasted, original):
    if pasted["remains"]:
        return "the finding remains"
    if "raised" in pasted or "raised" in original:  # some models cannot be saved, or evaluated, on the CPU either
        return None if "raised" in original else pasted["raised"]
    tolerance = 0.02 if "float16" in pasted["name"] else 1e-3
    if pasted["effect"] != "changes-training" and pasted["numbers"] != pytest.approx(
        original["numbers"], rel=tolerance
    ):
        return f"{pasted['numbers']} against the CPU's {original['numbers']}"
    return None


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(["attention", "masked_bidirectional_gru"], marks=pytest.mark.once),
        pytest.param(EVERY_MODEL, marks=pytest.mark.slow),
    ],
    ids=["two", "all"],
)
def test_the_first_snippet_is_safe_to_paste(names):
    on_gpu = results(StandIn(plugin_faults=True).python("-m", MODULE, "pasted", *names, timeout=7200))
    pasted = {name: result for name, result in on_gpu.items() if result["pasted"]}
    assert pasted
    on_cpu = results(
        subprocess.run([sys.executable, "-m", MODULE, "original", *pasted], capture_output=True, text=True)
    )
    complaints = {name: (result["help"], complaint(result, on_cpu[name])) for name, result in pasted.items()}
    assert {name: found for name, found in complaints.items() if found[1]} == {}

"""A model is flagged exactly when its numbers on the stand-in GPU, with the plugin's faults, differ from the CPU's."""

import functools
import json

import numpy as np
import pytest

from tests.defects.models import MODELS, built
from tests.requirements import dense_emits_bias_add
from tests.standin import StandIn

pytestmark = [pytest.mark.tensorflow, pytest.mark.standin]

ON_EVERY_RELEASE = ("dense_relu", "rank_3", "masked_gru", "lstm")
TRAINED = ("dense_relu", "relu_6_layer", "mixed_float16", "residual", "rank_3", "batch_norm_between", "last_layer")
TRAINED_RECURRENT = ("masked_lstm", "gru")
SETTINGS = {
    "1": None,
    "true": "lost-relu",  # the switch must be exactly 1
    "use_plugin_optimizers": None,
    "remapping": "lost-relu",
    "disable_meta_optimizer": None,
    "rewrite": None,
}


def row(setting, name, step, defect, *marks):
    return pytest.param((setting, name, step), defect, id="-".join(filter(None, (name, step, setting))), marks=marks)


THOROUGH = pytest.mark.thorough
ROWS = [
    *(row("", name, "predict", MODELS[name][0], *[THOROUGH] * (name not in ON_EVERY_RELEASE)) for name in MODELS),
    *(row("", name, "train", MODELS[name][0], THOROUGH) for name in (*TRAINED, *TRAINED_RECURRENT)),
    *(row(setting, "dense_relu", "predict", defect, THOROUGH) for setting, defect in SETTINGS.items()),
    row("steps_per_execution", "dense_relu", "train", "lost-relu", THOROUGH),
    row("1", "masked_gru", "predict", "ignored-mask", THOROUGH),  # the switch does nothing for a kernel's own defect
    row("rewrite", "masked_lstm", "train", None, THOROUGH),
]


@pytest.fixture(scope="module")
def measured(request):
    """One child process measures every case that is selected."""
    cases = [item.callspec.params["case"] for item in request.session.items if item.module is request.module]
    result = StandIn(plugin_faults=True).python("-m", "tests.defects.measure", json.dumps(cases))
    assert result.returncode == 0, result.stderr[-4000:]
    return dict(zip(cases, json.loads(result.stdout.splitlines()[-1]), strict=True))


@functools.cache
def on_the_cpu(name, step):
    """In this process, which has no GPU. Beside one, a fused RNN would go there even from a CPU scope."""
    model, x = built(name)
    outputs = np.asarray(model(x, training=step == "train")).astype("float32")
    return np.mean((outputs - 1) ** 2) if step == "train" else outputs


def reshapes_its_product(name):
    """Earlier releases of Keras 3 use a batched product for a Dense on sequences, with nothing before the bias."""
    import tensorflow as tf

    model, x = built(name)
    return "BatchMatMulV2" not in {op.type for op in tf.function(model).get_concrete_function(x).graph.get_operations()}


@pytest.mark.parametrize(("case", "defect"), ROWS)
def test_flagged_exactly_when_the_numbers_differ(case, defect, measured):
    (_, name, step), (numbers, flagged) = case, measured[case]
    tolerance = 0.03 if name.endswith("float16") else 1e-4
    differs = not np.allclose(numbers, on_the_cpu(name, step), rtol=tolerance, atol=tolerance)
    if name == "last_layer" and flagged == {"lost-relu": "may"}:  # Grappler folds its shape for this size of batch
        flagged = {"lost-relu": "yes"} if differs else {}
    if name == "rank_3" and not reshapes_its_product(name):
        defect = "lost-relu"
    if defect == "lost-relu" and not dense_emits_bias_add():
        defect = None
    if defect is ...:
        defect = "lost-relu" if differs else None
    assert (differs, flagged) == (defect is not None, {defect: "yes"} if defect else {})

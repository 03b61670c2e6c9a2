"""compare() on the stand-in GPU, healthy and with each of its faults."""

import json

import numpy as np
import pytest

from placement_audit import AuditError, compare
from placement_audit.targets import defects
from placement_audit.targets.defects.fixes import SWITCH_OFF
from tests.measure.machines import on_stand_in, workers_on
from tests.measure.test_observing import conflicting_step
from tests.standin import StandIn
from tests.standin.zoo.parts import ONES, ROWS, SERIES, keras, layers, regressor, sequential, tf

pytestmark = [pytest.mark.tensorflow, pytest.mark.standin]


def recurrent_model_with_faulty_relu():
    keras.utils.set_random_seed(0)
    body = [layers.LSTM(4, return_sequences=True, name="lstm"), layers.GRU(4, name="gru"), layers.Dropout(0.5)]
    model, *data = regressor(SERIES, [*body, layers.Dense(8, "relu", use_bias=False, name="hidden")], "sgd")
    before = model.get_weights()
    with workers_on(faulty_relu=True):
        comparison = compare(model, *data, batch_sizes=[4])
    return comparison, all(map(np.array_equal, before, model.get_weights()))


@pytest.mark.thorough
def test_a_faulty_relu_is_traced_to_its_layer():
    comparison, unchanged = on_stand_in(recurrent_model_with_faulty_relu)
    assert unchanged
    assert not comparison.agrees
    assert comparison.divergence[:2] == ("hidden", "output")
    assert comparison.advice.startswith('Stay on the CPU: the GPU gives other numbers, first in layer "hidden"')
    assert comparison.defect is None  # with no bias before it, no known defect loses this ReLU
    errors = comparison.differences.set_index("layer")["output"]
    assert errors["hidden"] > 0.01
    assert 0 < errors["gru"] < 1e-5  # the fused kernel against the loop: close, and not the same computation
    assert list(comparison.timings["batch_size"]) == [4]


def try_the_switch_first():
    lost_relu = defects.by_name("lost-relu")
    object.__setattr__(lost_relu, "fixes", (SWITCH_OFF, *(fix for fix in lost_relu.fixes if fix is not SWITCH_OFF)))


def plugin_faults():
    keras.utils.set_random_seed(0)
    try_the_switch_first()  # so that one of the fixes needs a process of its own
    body = [layers.Dense(8, name="linear"), layers.ReLU(name="relu"), layers.Dense(4, activation="elu")]
    dense, *data = regressor(ROWS, body, "sgd")
    tokens = np.array([[3, 1, 0, 0], [2, 4, 1, 0]] * 4)
    masked = sequential(tokens, [layers.Embedding(5, 4, mask_zero=True), layers.GRU(3, name="gru")])
    with workers_on(plugin_faults=True):
        return {
            "relu": compare(dense, *data, batch_sizes=[2]),
            "rewritten": compare(dense, *data, batch_sizes=[2], rewrite=True),
            "mask": compare(masked, tokens, batch_sizes=[2]),
        }


@pytest.mark.once
@pytest.mark.slow
def test_a_known_defect_is_named_with_the_line_that_worked():
    found = on_stand_in(plugin_faults)
    assert (found["relu"].divergence.layer, found["relu"].defect.name) == ("relu", "lost-relu")
    assert 'os.environ["TURN_OFF_REMAPPER"] = "1"' in found["relu"].advice
    assert (found["mask"].divergence.layer, found["mask"].defect.name) == ("gru", "ignored-mask")
    assert found["mask"].advice.endswith("placement_audit.enable_rewrites()  # before the first step")
    assert (found["rewritten"].agrees, found["rewritten"].rewritten) == (True, True)
    assert list(found["rewritten"].timings["batch_size"]) == [2]


def faults_of_training_alone():
    keras.utils.set_random_seed(0)
    images = np.random.default_rng(0).normal(size=(8, 4, 4, 2)).astype("float32")
    # The bias before the normalization has a gradient of mere rounding, which Adam makes a whole step of.
    body = [layers.Conv2D(3, 2, name="conv"), layers.BatchNormalization(), layers.Flatten(), layers.Dropout(0.5)]
    model, *data = regressor(images, body, "adam")
    found = {"healthy": compare(model, *data, batch_sizes=[8])}
    updates = "AssignSubVariableOp", "ResourceApplyAdam"
    with workers_on(wrong=updates):
        found["faulty"] = compare(model, *data, batch_sizes=[8])
    return found


@pytest.mark.once
def test_a_wrong_update_diverges_although_outputs_and_gradients_agree():
    found = on_stand_in(faults_of_training_alone)
    assert found["healthy"].agrees, found["healthy"].divergence
    assert found["faulty"].differences["agrees"].all()
    assert (found["faulty"].divergence[:2], found["faulty"].diverges_at) == (("conv", "update"), 8)


def steps_that_fail():
    model, x, y = regressor(ROWS, [layers.Dense(4)], "sgd")

    def in_python(labels, outputs):
        return tf.numpy_function(np.mean, [outputs], tf.float32)

    model.compile("sgd", "mse", metrics=[lambda *pair: tf.reshape(in_python(*pair), [])])
    with pytest.raises(AuditError, match=r"its step does not run on the CPU.*py_function"):
        compare(model, x, y, batch_sizes=[2])

    return {name: compare(limited_on_the_gpu(x, name), x, y) for name in ("too large", "Insufficient Memory")}


def limited_on_the_gpu(x, complaint):
    class Limited(keras.Sequential):
        def train_step(self, data):
            limit = 8 if tf.config.list_logical_devices("GPU") else 100
            tf.Assert(tf.shape(data[0])[0] <= limit, [complaint])
            return super().train_step(data)

    model = Limited([keras.Input(x.shape[1:]), layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


@pytest.mark.once
def test_the_gpu_is_blamed_for_a_step_that_fails_at_any_size_unless_the_cpu_fails_too_or_memory_ran_out():
    failed, out_of_memory = on_stand_in(steps_that_fail).values()
    assert (failed.agrees, list(failed.timings["batch_size"])) == (False, [8])
    assert failed.failure.startswith("with a batch of 32, ") and "too large" in failed.failure
    assert out_of_memory.agrees and out_of_memory.unchecked[-1].startswith("A batch of 32 failed on the GPU")


def unusual_batches():
    class OwnTargets(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, **options):
            assert y is None, "the weights were taken for targets"
            return tf.reduce_mean(y_pred**2)

    unlabelled = OwnTargets([keras.Input(ROWS.shape[1:]), layers.Dense(1)])
    unlabelled.compile("sgd")
    stateful = keras.Sequential([keras.Input((3, 2), batch_size=4), layers.GRU(2, stateful=True)])
    weights = np.ones(len(ROWS), "float32")
    return compare(unlabelled, ROWS, None, weights, batch_sizes=[2]), compare(stateful, np.ones((4, 3, 2), "float32"))


@pytest.mark.once
def test_weights_need_no_targets_and_a_stateful_model_keeps_its_batch_size():
    unlabelled, stateful = on_stand_in(unusual_batches)
    assert unlabelled.agrees and unlabelled.subject.startswith("train step")
    assert (stateful.agrees, list(stateful.timings["batch_size"])) == (True, [4])


def subtler_faults():
    keras.utils.set_random_seed(0)
    noise = layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)), name="noise")
    body = [noise, layers.Dense(8, name="linear"), layers.ReLU(name="relu"), layers.Dense(1, name="head")]
    model = sequential(ROWS, body)
    found = {}
    try_the_switch_first()  # this stand-in has no switch, so that fix fails
    with workers_on(faulty_fusion=True):
        found["fusion"] = compare(model, batch_sizes=[2])
    update, gradient = conflicting_step()

    class Conflicting(keras.optimizers.SGD):
        def update_step(self, *arguments):
            update(gradient)

    model.compile(Conflicting(), "mse")
    with workers_on(faulty_relu_gradient=True):
        found["gradient"] = compare(model, np.zeros_like(ROWS), ONES, batch_sizes=[2])
    return found


@pytest.fixture(scope="module")
def subtle():
    return on_stand_in(subtler_faults)


@pytest.mark.once
@pytest.mark.slow
def test_a_fault_that_shows_only_when_layers_are_fused_is_found(subtle):
    comparison = subtle["fusion"]
    assert comparison.divergence[:2] == ("relu", "output")
    assert comparison.differences.set_index("layer")["output"]["noise"] == 0
    assert comparison.subject.startswith("predict step")
    assert "made up" in comparison.unchecked[0]


@pytest.mark.once
def test_the_next_fix_is_tried_where_the_first_does_not_help(subtle):
    defect = subtle["fusion"].defect
    assert (defect.name, len(defect.failed_fixes)) == ("lost-relu", 1)
    assert subtle["fusion"].advice.endswith("placement_audit.enable_rewrites()  # before the first step")


@pytest.mark.once
def test_a_faulty_gradient_is_traced_to_a_layer_without_weights(subtle):
    comparison = subtle["gradient"]
    assert comparison.divergence[:2] == ("relu", "gradient")
    assert comparison.differences["output"].max() < 1e-6
    assert "all zero" in comparison.unchecked[0]


@pytest.mark.once
def test_a_step_that_fails_on_the_gpu_is_an_answer_and_no_exception(subtle):
    assert "Cannot assign a device" in subtle["gradient"].failure
    assert subtle["gradient"].timings.empty


@pytest.mark.once
def test_the_command_advises_the_cpu_when_kernels_are_slow(tmp_path):
    (tmp_path / "train.py").write_text(
        "import sys\n"
        "from tests.standin.zoo.parts import ROWS, layers, regressor\n"
        "print('chatter')\n"
        "model, x, y = regressor(ROWS, [layers.Dense(int(sys.argv[1]), activation='relu')], 'sgd')\n"
        "model.fit(x, y)\n"
    )
    arguments = ["compare", "train.py", "--batch-sizes", "64,4", "--format", "json", "--", "8"]
    result = StandIn(delay_us=3000).python("-m", "placement_audit", *arguments, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    document = json.loads(result.stdout)
    assert (document["agrees"], document["divergence"], document["use_gpu_from"]) == (True, None, None)
    assert [(row["batch_size"], row["faster"]) for row in document["timings"]] == [(4, "CPU"), (64, "CPU")]
    assert document["advice"].startswith("Stay on the CPU: it is ")
    assert 'tf.config.set_visible_devices([], "GPU")' in document["advice"]
    assert "timing batches of 64 on the GPU (2 of 2)" in result.stderr


@pytest.mark.once
def test_misuse_is_refused():
    with pytest.raises(AuditError, match="takes a Keras model, not a function"):
        compare(lambda x: x, ROWS)
    with pytest.raises(AuditError, match="sees no GPU"):
        compare(*regressor(ROWS, []))

"""audit(observe=True) on the stand-in GPU."""

import dataclasses
from unittest import mock

import numpy as np
import pytest

import placement_audit
from placement_audit import AuditError, Target
from placement_audit.targets import KernelTable
from tests.measure.machines import codes, on_stand_in, workers_on
from tests.standin.zoo.parts import PADDED, ROWS, keras, layers, regressor, tf

pytestmark = [pytest.mark.tensorflow, pytest.mark.standin]


def audit(*arguments, **options):
    """Looked up late: the name needs TensorFlow, and collecting these tests must not."""
    return placement_audit.audit(*arguments, **options)


def conflicting_step():
    weight, first, second = (tf.Variable(tf.ones(4)) for _ in range(3))

    @tf.function
    def step(gradient):
        handles = {"var": weight.handle, "m": first.handle, "v": second.handle}
        rates = dict.fromkeys(("beta1_power", "lr", "beta1", "beta2", "epsilon"), 0.5)
        tf.raw_ops.ResourceApplyAdaMax(**handles, **rates, grad=gradient)

    return step, np.ones(4, "float32")


def on_every_release():
    body = [layers.Embedding(100, 4, mask_zero=True), layers.GRU(4), layers.Dense(4, activation="elu")]
    model, *data = regressor(PADDED, body)
    before = model.get_weights()
    return {
        "predicted": audit(model, *data),
        "observed": audit(model, *data, observe=True),
        "unchanged": all(map(np.array_equal, before, model.get_weights()))
        and int(model.optimizer.iterations.numpy()) == 0,
        "conflict": [audit(*conflicting_step(), observe=observe) for observe in (False, True)],
    }


@pytest.fixture(scope="module")
def runs():
    return on_stand_in(on_every_release)


def test_observed_and_predicted_devices_agree(runs):
    predicted, observed = runs["predicted"], runs["observed"]
    assert observed.basis == "observed"
    # Keras 2 calls the GRU's body apart, and Grappler rewrites some of it before it is placed.
    seen = [op for op in observed.op_records if op.observed or not op.function]
    assert len(seen) > 0.8 * len(observed.op_records)
    assert {op.observed for op in seen} == {"CPU", "GPU"}
    assert [op.observed for op in seen] == [op.device for op in seen]
    assert any(op.op.startswith("CudnnRNNBackprop") for op in seen)
    assert codes(observed) == codes(predicted)
    assert not any("did not finish" in note for note in observed.unchecked)
    assert any("did not check their numbers" in note for note in observed.unchecked)


def test_the_observed_device_is_in_the_graph_and_the_table(runs):
    report = runs["observed"]
    (elu,) = report.ops[report.ops["op"] == "Elu"].itertuples()
    assert elu.observed == report.graph.nodes[elu.name]["observed"] == "CPU"


def test_the_model_is_not_trained(runs):
    assert runs["unchanged"]


def test_a_real_conflict_is_the_predicted_finding(runs):
    predicted, observed = runs["conflict"]
    assert [finding.op_types for finding in predicted.conflicts] == [("ResourceApplyAdaMax",)]
    assert observed.conflicts == predicted.conflicts
    assert codes(observed) == ["colocation-conflict"]
    assert observed.unchecked == predicted.unchecked  # had the run failed otherwise, this would say so


def surprises():
    model, *data = regressor(ROWS, [layers.Dense(4, activation="tanh", name="hidden")], "sgd")
    live = Target.resolve("live")
    poorer = KernelTable.of(
        each for each in live.kernels if (each.op, each.device) != ("ResourceApplyGradientDescent", "GPU")
    )
    without_plugin = dataclasses.replace(live, plugin=None)
    total = tf.Variable(tf.zeros(4))

    @tf.function
    def descend(gradient):
        tf.raw_ops.ResourceApplyGradientDescent(var=total.handle, alpha=0.1, delta=gradient)

    update = descend, np.ones(4, "float32")
    table = keras.layers.StringLookup(vocabulary=["ash", "elm"])
    calls_python = tf.function(lambda words: tf.py_function(len, [table(words)], tf.int32))
    found = {
        "refuted": audit(*update, target=dataclasses.replace(live, kernels=poorer), observe=True),
        "python": audit(calls_python, tf.constant(["elm"]), observe=True),
    }
    with workers_on(without=("Tanh",)):
        found["moved"] = audit(model, *data, observe=True)
        with_relu = regressor(ROWS, [layers.Dense(4, activation=name) for name in ("relu", "tanh")], "sgd")
        with mock.patch("placement_audit.targets.live.read", lambda: without_plugin):
            found["another machine"] = audit(*with_relu, target="metal", observe=True)
    with workers_on(without=("ResourceApplyGradientDescent",)):
        found["raised"] = audit(*update, observe=True)
    with workers_on() as environment, pytest.raises(AuditError, match="does not see this one's GPU"):
        del environment["TF_PLUGGABLE_DEVICE_LIBRARY_PATH"]
        audit(*update, observe=True)
    return found


@pytest.fixture(scope="module")
def surprised():
    return on_stand_in(surprises)


@pytest.mark.once
def test_the_verdict_follows_an_op_that_ran_elsewhere(surprised):
    report = surprised["moved"]
    assert report.verdict == "falls-back"
    fallback, mismatch = report.findings[:2]
    assert (fallback.code, fallback.op_types, fallback.layer) == ("cpu-fallback", ("Tanh",), "hidden")
    assert (mismatch.code, mismatch.op_types, mismatch.layer) == ("prediction-mismatch", ("Tanh",), "hidden")


@pytest.mark.once
def test_a_run_on_another_machine_does_not_clear_the_target_of_wrong_numbers(surprised):
    assert codes(surprised["another machine"]) == ["known-defect", "cpu-fallback", "prediction-mismatch"]


@pytest.mark.once
def test_the_verdict_follows_an_error_that_was_not_predicted(surprised):
    report = surprised["raised"]
    assert codes(report) == ["colocation-conflict", "prediction-mismatch"]
    assert report.conflicts[0].op_types == ("ResourceApplyGradientDescent",)
    assert "test_observing.py" in report.conflicts[0].source


@pytest.mark.once
def test_the_verdict_follows_a_run_that_gets_past_a_predicted_error(surprised):
    assert (surprised["refuted"].verdict, codes(surprised["refuted"])) == ("clean", ["prediction-mismatch"])


@pytest.mark.once
def test_a_step_that_calls_python_is_placed_and_says_that_it_did_not_finish(surprised):
    report = surprised["python"]
    assert all(op.observed == op.device for op in report.op_records)
    assert "was placed, but did not finish" in report.unchecked[0]
    assert "tf.py_function" in report.unchecked[0]  # so the lookup before it worked


@pytest.mark.once
def test_without_a_gpu_it_says_so():
    report = audit(tf.function(lambda x: x * 2), ROWS, observe=True)
    assert (report.verdict, report.basis, codes(report)) == ("unknown", "predicted", ["no-gpu"])

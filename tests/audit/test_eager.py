"""`audit` and the assertion judge code that runs eagerly, and run none of it."""

import numpy as np
import pytest
import tensorflow as tf

from placement_audit import AuditError, assert_no_cpu_fallbacks, audit

pytestmark = pytest.mark.tensorflow


def build(*middle, **options):
    model = tf.keras.Sequential([tf.keras.Input((4,)), tf.keras.layers.Dense(8, "relu"), *middle])
    model.compile("sgd", "mse", **options)
    return model


def fallback_ops(report):
    return {op for finding in report.fallbacks for op in finding.op_types}


def with_gradient(op_type):
    """TensorFlow 2.22 writes the gradient out in other ops."""
    graph = (
        tf.function(lambda x: tf.gradients(getattr(tf.nn, op_type.lower())(x), x))
        .get_concrete_function(tf.ones(1))
        .graph
    )
    return {op_type, f"{op_type}Grad"} & {op.type for op in graph.get_operations()}


def test_run_eagerly_has_its_fallbacks_and_keeps_its_relu():
    model = build(tf.keras.layers.Dense(8, "elu"), run_eagerly=True)
    report = audit(model, target="metal")
    assert (report.verdict, fallback_ops(report), model.run_eagerly) == ("falls-back", with_gradient("Elu"), True)
    assert report.suggestions[0].id == "tf-function" and "enable_rewrites()" in report.suggestions[0].snippet
    assert audit(model, target="metal", rewrite=True).verdict == "falls-back"
    with pytest.raises(AssertionError, match="put the eager step in a"):
        assert_no_cpu_fallbacks(model, target="metal")


@pytest.mark.parametrize(("in_function", "lost"), [(None, []), ("relu", [("compiled",)])])
def test_only_a_relu_in_a_function_is_lost_beside_eager_ones(in_function, lost):
    layers = tf.keras.layers.Dense(8, "relu", name="eager"), tf.keras.layers.Dense(8, in_function, name="compiled")
    layers[0].build((None, 4))
    layers[1].build((None, 8))
    function = tf.function(lambda x: layers[1](x))

    def step(x):
        return tf.nn.relu(function(layers[0](x))).numpy()

    assert [finding.layers for finding in audit(step, tf.ones((2, 4)), target="metal").wrong_numbers] == lost
    assert not audit(step, tf.ones((2, 4)), target="metal", rewrite=True).wrong_numbers


def test_the_global_switch_counts_and_is_left_on():
    tf.config.run_functions_eagerly(True)
    try:
        report = audit(build(tf.keras.layers.Dense(1)), target="metal")
        assert tf.config.functions_run_eagerly()
    finally:
        tf.config.run_functions_eagerly(False)
    assert report.verdict == "clean" and "run_functions_eagerly(False)" in report.suggestions[0].snippet


def test_a_step_that_reads_values_is_audited_without_being_run():
    model, optimizer = build(tf.keras.layers.Dense(2, "softmax")), tf.keras.optimizers.SGD(1.0)
    before = model.get_weights()

    def step(x):
        with tf.GradientTape() as tape:
            chances = model(x)
            action = np.random.choice(2, p=np.squeeze(chances[0]))
            loss = tf.nn.selu(chances)[0, action]
        optimizer.apply_gradients(
            zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights, strict=True)
        )
        return f"{loss:.2f}", float(loss), int(loss), (loss > 0 and tf.nn.softplus(model(x)).numpy().max()) or 0.0

    report = audit(step, np.ones((8, 4), "float32"), target="metal")
    assert with_gradient("Selu") <= fallback_ops(report) and not report.wrong_numbers
    assert any("made-up" in note and "test_eager.py" in note for note in report.unchecked)
    assert all((old == new).all() for old, new in zip(before, model.get_weights(), strict=True))
    assert not hasattr(tf.function(lambda x: x).get_concrete_function(tf.ones(1)).outputs[0], "numpy")


def test_an_op_whose_result_only_python_reads_still_counts():
    report = audit(lambda x: tf.nn.elu(x).numpy().max(), tf.TensorSpec((64, 64)), target="metal")
    assert fallback_ops(report) == {"Elu"}


def test_a_made_up_value_reaches_no_file(tmp_path):
    (tmp_path / "log.txt").write_text("real")

    def step(x):
        samples = tf.tanh(x).numpy()
        np.save(tmp_path / "samples.npy", samples)
        (tmp_path / "log.txt").write_text(str(samples))

    assert audit(step, tf.TensorSpec((2,)), target="metal").verdict == "clean"
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"log.txt": "real"}


@pytest.mark.thorough
def test_a_function_inside_an_eager_step_is_still_a_graph():
    model = build(tf.keras.layers.Dense(1))
    compiled = tf.function(lambda x: model(x))
    assert audit(lambda x: compiled(x).numpy(), tf.ones((2, 4)), target="metal").verdict == "wrong-numbers"


@pytest.mark.parametrize("use", ["under a tape", "in a loop", "concrete"])
def test_a_function_inside_an_eager_step_is_a_graph_however_it_is_used(use):
    model, x = build(tf.keras.layers.Dense(4)), tf.ones((2, 4))
    compiled = tf.function(lambda x: model(x))
    if use == "in a loop":
        compiled = tf.function(lambda x: tf.while_loop(lambda x: x[0, 0] < 9, lambda x: [model(x)], [x])[0])
    elif use == "concrete":
        compiled = compiled.get_concrete_function(x)

    def step(x):
        with tf.GradientTape() as tape:
            y = compiled(x)
        return (tape.gradient(y, model.trainable_weights)[0] if use == "under a tape" else y).numpy()

    assert audit(step, x, target="metal").verdict == "wrong-numbers"


@pytest.mark.once
def test_a_loop_that_made_up_values_never_end_is_refused():
    def endless(x):
        while x.numpy() > 0:
            pass

    with pytest.raises(AuditError, match="pass one turn"):
        audit(endless, tf.TensorSpec(()), target="metal")

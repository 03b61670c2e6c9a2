"""Every kind of subject, and every form of input."""

import functools
import sys

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from placement_audit import audit
from placement_audit.tracing.inputs import sample_batch
from tests.audit.models import ELU_OPS, ELU_TRANSFERS, TOKENS, Subclassed, X, Y, culprits, keras, layers, regressor

pytestmark = pytest.mark.tensorflow

ELU = [ELU_OPS]
SPEC = tf.TensorSpec([None, 6])


class Batches(keras.utils.Sequence):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return X[:4], Y[:4]


INPUTS = {
    "none": lambda: (),
    "x alone": lambda: (X,),
    "arrays": lambda: (X.astype("float64"), Y),
    "weights": lambda: (X, Y, np.ones(8)),
    "tensors": lambda: (tf.constant(X), tf.constant(Y)),
    "lists": lambda: (X.tolist(), Y.tolist()),
    "pandas": lambda: (pd.DataFrame(X), pd.Series(Y[:, 0])),
    "specs": lambda: (SPEC, tf.TensorSpec([None, 1])),
    "dataset": lambda: (tf.data.Dataset.from_tensor_slices((X, Y)).batch(4).prefetch(1),),
    "sequence": lambda: (Batches(),),
}


@pytest.fixture(scope="module")
def model():
    return regressor(X, layers.Dense(4, "elu"))


@pytest.mark.parametrize("form", INPUTS)
def test_each_form_of_input(model, form):
    assert culprits(audit(model, *INPUTS[form](), target="metal").fallbacks) == ELU


def test_arrays_are_batched_as_fit_would_and_never_read(model):
    x, y = np.broadcast_to(np.float64(0), (10**12, 6)), np.broadcast_to(np.float64(0), (10**12, 1))
    sizes = [audit(model, x, y, batch_size=size, target="metal").fallbacks[0].bytes for size in (None, 64)]
    assert sizes == [ELU_TRANSFERS * batch * 4 * 4 for batch in (32, 64)]  # 4 units of float32


def test_a_sample_of_sparse_inputs_has_as_many_rows_as_its_targets():
    model = keras.Sequential([keras.Input([6], sparse=True), layers.Dense(1)])
    model.compile("sgd", "mse")
    x, y, _ = sample_batch(model, (tf.sparse.from_dense(X), Y), 3)
    assert (tf.sparse.to_dense(x).numpy() == X[:3]).all() and len(y) == 3


def test_each_step(model):
    steps = {step: audit(model, X, Y, step=step, target="metal") for step in ("train", "test", "predict")}
    phases = {step: set(report.ops.phase.dropna()) - {"input"} for step, report in steps.items()}
    assert phases == {
        "train": {"forward", "loss", "backward", "optimizer", "metric"},
        "test": {"forward", "loss", "metric"},
        "predict": {"forward"},
    }


def test_an_uncompiled_model_is_audited_for_predict():
    report = audit(keras.Sequential([keras.Input([6]), layers.Dense(2, "elu")]), target="metal")
    assert report.subject.startswith("predict") and culprits(report.fallbacks) == [("Elu",)]


def test_named_inputs_and_outputs_are_inferred_with_their_losses():
    inputs = {"numbers": keras.Input([6], name="numbers"), "words": keras.Input([5], dtype="int32", name="words")}
    words = layers.Flatten()(layers.Embedding(20, 2)(inputs["words"]))
    both = layers.Dense(4, "elu")(layers.Concatenate()([inputs["numbers"], words]))
    model = keras.Model(
        inputs, {"size": layers.Dense(1, name="size")(both), "kind": layers.Dense(3, name="kind")(both)}
    )
    model.compile("sgd", {"size": "mse", "kind": "sparse_categorical_crossentropy"})
    given = audit(model, {"numbers": X, "words": TOKENS}, {"size": Y, "kind": np.zeros(8, int)}, target="metal")
    assert culprits(given.fallbacks) == culprits(audit(model, target="metal").fallbacks) == ELU


def test_an_unbuilt_model_is_built_and_nothing_else():
    model = Subclassed()
    model.compile("adam", "mse")
    assert culprits(audit(model, X, target="metal").fallbacks) == ELU
    assert [tuple(weight.shape) for weight in model.trainable_weights] == [(6, 4), (4,), (4, 1), (1,)]
    assert model.predict(X, verbose=0).shape == (8, 1)
    assert model.train_function is None


class Scale(tf.Module):
    factor = None

    @tf.function
    def __call__(self, x):
        if self.factor is None:
            self.factor = tf.Variable(tf.ones([6]))
        return tf.nn.elu(x * self.factor)


FUNCTIONS = {
    "plain": lambda: (lambda x: tf.nn.elu(x), X),
    "partial": lambda: (functools.partial(lambda x, by: tf.nn.elu(x * by), by=2), X),
    "tf.function": lambda: (tf.function(tf.nn.elu), SPEC),
    "signature": lambda: (tf.function(lambda x: tf.nn.elu(x), input_signature=[SPEC]),),
    "concrete": lambda: (tf.function(tf.nn.elu).get_concrete_function(SPEC),),
    "variable": lambda: (lambda v: tf.nn.elu(v), tf.Variable(X)),
    "iterator": lambda: (lambda data: tf.nn.elu(next(data)), iter(tf.data.Dataset.from_tensors(X))),
    "ragged": lambda: (lambda rows: tf.nn.elu(rows.values), tf.ragged.constant([[1.0], [2.0, 3.0]])),
    "module": lambda: (Scale(), X),
    "layer": lambda: (layers.Dense(2, "elu"), X),
}


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_each_kind_of_function(kind):
    assert culprits(audit(*FUNCTIONS[kind](), target="metal").fallbacks) == [("Elu",)]


def test_named_arguments():
    def step(x, *, smooth=False):
        return tf.nn.elu(x) if smooth else tf.tanh(x)

    assert [audit(step, X, kwargs={"smooth": on}, target="metal").verdict for on in (False, True)] == [
        "clean",
        "falls-back",
    ]


def test_a_layer_takes_named_arguments_alone():
    attention, rows = layers.MultiHeadAttention(1, 2), X[None]
    named = audit(attention, kwargs={"query": rows, "value": rows}, target="metal")
    assert culprits(named.fallbacks) == culprits(audit(attention, rows, rows, target="metal").fallbacks) != []


def test_a_custom_training_loop_has_layers_and_phases():
    model, optimizer = Subclassed(), keras.optimizers.Adam()

    @tf.function
    def train_step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x, training=True) ** 2)
        optimizer.apply_gradients(
            zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights, strict=True)
        )

    report = audit(train_step, X, target="metal")
    assert culprits(report.fallbacks) == ELU
    assert {"forward", "backward", "optimizer"} <= set(report.ops[report.ops.layer == "hidden"].phase)
    train_step(X)
    assert int(optimizer.iterations.numpy()) == 1


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_a_saved_keras_model(tmp_path, suffix):
    model = regressor(X, layers.Dense(4, "elu"))
    model.save(str(tmp_path / f"model{suffix}"))
    assert culprits(audit(tmp_path / f"model{suffix}", target="metal").fallbacks) == ELU


def test_a_saved_model(tmp_path):
    module = Scale()
    tf.saved_model.save(module, str(tmp_path), signatures=module.__call__.get_concrete_function(SPEC))
    report = audit(str(tmp_path), target="metal")
    assert culprits(report.fallbacks) == [("Elu",)]
    assert any("traced before the audit" in sentence for sentence in report.unchecked)


@pytest.mark.parametrize("inside_scope", [False, True])
def test_a_strategy_is_audited_as_one_replica(inside_scope):
    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    with strategy.scope():
        model = regressor(X, layers.Dense(4, "elu"), layers.BatchNormalization(), optimizer="adam", metrics=["mae"])
        report = audit(model, X, Y, target="metal") if inside_scope else None
    report = report or audit(model, X, Y, target="metal")
    assert culprits(report.fallbacks) == ELU
    assert any("MirroredStrategy is audited as one replica" in sentence for sentence in report.unchecked)
    assert model.distribute_strategy is strategy
    assert np.isfinite(model.fit(X, Y, verbose=0).history["loss"][0])


@pytest.mark.slow
def test_a_chain_of_ten_thousand_layers():
    x = inputs = keras.Input([2])
    for _ in range(10_000):
        x = layers.Activation("tanh")(x)
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(50_000)  # for Keras, which walks the chain recursively; the audit gets the usual limit
    try:
        model = keras.Model(inputs, x)
    finally:
        sys.setrecursionlimit(limit)
    report = audit(model, target="metal")
    assert (report.verdict, (report.ops.op == "Tanh").sum()) == ("clean", 10_000)

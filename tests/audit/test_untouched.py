"""An audit leaves everything as it was."""

import gc
import platform
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

from placement_audit import AuditError, Target, audit
from placement_audit.tracing import trace
from tests.audit.models import SERIES, TOKENS, Subclassed, X, Y, culprits, keras, layers, regressor

pytestmark = pytest.mark.tensorflow


def dense():
    stack = layers.Dense(4, "elu"), layers.BatchNormalization(), layers.Dropout(0.3), layers.GaussianNoise(0.1)
    return regressor(X, *stack, optimizer="adam", metrics=["mae"]), X


def recurrent():
    return regressor(TOKENS, layers.Embedding(20, 3), layers.GRU(2, dropout=0.2), optimizer="adagrad"), TOKENS


def unbuilt():
    model = Subclassed()
    model.compile(keras.optimizers.Adam(), "mse", metrics=["mae"])
    return model, X


def train(make, between):
    keras.backend.clear_session()
    keras.utils.set_random_seed(1)
    model, x = make()
    losses = []
    for _ in range(2):
        between(model, x)
        losses.append(model.fit(x, Y, batch_size=4, verbose=0).history)
    state = model.optimizer.variables
    arrays = [variable.numpy().tobytes() for variable in (*model.weights, *(state() if callable(state) else state))]
    draws = random.random(), np.random.random(), float(tf.random.uniform([]))
    return arrays, losses, draws, type(model.optimizer), layers.Dense(1).name


@pytest.mark.parametrize("make", [dense, recurrent, unbuilt])
def test_training_after_an_audit_is_bit_identical(make):
    assert train(make, lambda model, x: audit(model, x, Y, target="metal")) == train(make, lambda model, x: None)


def test_nothing_is_built_compiled_or_counted():
    model, x = dense()
    optimizer = model.optimizer
    before = len(optimizer.variables), [metric.name for metric in model.metrics]
    audit(model, x, Y, target="metal")
    assert (len(optimizer.variables), [metric.name for metric in model.metrics]) == before
    assert model.optimizer is optimizer and model.train_function is None
    assert int(optimizer.iterations.numpy()) == 0


def test_a_function_keeps_its_own_traces_and_gets_none_of_the_audit():
    gpus = tf.function(lambda: tf.constant(len(tf.config.list_logical_devices("GPU"))))
    outer = tf.function(lambda x: tf.nn.elu(x) if tf.config.list_logical_devices("GPU") else x + float(gpus()))
    outer(X)
    assert audit(outer, X, target="metal").verdict == "falls-back"
    audit(lambda: gpus(), target="metal")
    assert (int(gpus()), outer.experimental_get_tracing_count()) == (0, 1)


def machine():
    return tf.config.list_physical_devices("GPU"), platform.system(), tf.config.get_soft_device_placement()


def test_all_is_put_back_after_an_error():
    def broken(x):
        raise RuntimeError("no")

    before = machine(), gc.isenabled(), type(tf.function(broken)).__call__
    with pytest.raises(AuditError):
        audit(broken, X, target="metal")
    assert (machine(), gc.isenabled(), type(tf.function(broken)).__call__) == before


def test_another_thread_never_sees_the_target():
    seen = {}

    def step(x):
        seen["trace"] = machine()[:2]
        thread = threading.Thread(target=lambda: seen.update(other=machine()))
        thread.start()
        thread.join()
        return x

    audit(tf.function(step, autograph=False), X, target="metal")
    assert seen["other"] == machine()
    assert (len(seen["trace"][0]), seen["trace"][1]) == (1, "Darwin")


def test_audits_in_two_threads_do_not_disturb_each_other():
    work = [(regressor(SERIES, layers.Dense(2, "elu")), "metal"), (regressor(SERIES, layers.Dense(2, "selu")), "cuda")]

    def run(job):
        report = audit(job[0], target=job[1])
        return report.verdict, [(op.op, op.device, op.layer) for op in report.op_records]

    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(run, work * 2))
    assert together == list(map(run, work)) * 2


def test_a_further_target_reuses_the_trace_until_the_model_changes(capsys):
    class Loud(layers.Layer):
        smooth = False

        def call(self, x):
            print("traced")
            return tf.nn.elu(x) if self.smooth else x

    def traces_and_verdict(target):
        capsys.readouterr()
        verdict = audit(model, X, Y, target=target).verdict
        return capsys.readouterr().out.count("traced"), verdict

    model = regressor(X, loud := Loud())
    assert traces_and_verdict("metal-1.2.0") == (1, "clean")
    assert traces_and_verdict("metal-1.1.0") == (0, "clean")
    loud.smooth = True
    assert traces_and_verdict("metal-1.0.1") == (1, "falls-back")
    assert traces_and_verdict("cuda") == (1, "clean")


def test_a_trace_is_not_reused_for_a_target_that_unpacks_sparse_inputs_elsewhere():
    model = keras.Sequential([keras.Input([6], sparse=True), layers.Dense(1)])

    def devices(target):
        return [argument.device for argument in trace(model, target=Target.resolve(target)).arguments]

    older, _ = devices("metal-1.1.0"), devices("cuda")
    devices("metal-1.2.0")
    assert devices("metal-1.1.0") == older


@pytest.mark.thorough
@pytest.mark.slow
def test_a_hundred_audits_leak_nothing():
    model = regressor(X, layers.Dense(2, "elu"), optimizer="adam")

    def census(model, audits):
        for _ in range(audits):
            assert culprits(audit(model, X, Y, target="metal").fallbacks)
        gc.collect()
        gc.collect()
        return len(gc.get_objects())

    settled = census(model, 10)
    assert census(model, 100) - settled < 2000  # one audit of this model makes some 10,000
    gone = weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None

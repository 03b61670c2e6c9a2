"""The hooks change nothing that a user of Keras can see."""

import warnings
import weakref

import numpy as np
import pytest
import tensorflow as tf

from placement_audit import audit
from placement_audit.compat import hooks
from placement_audit.compat import hooks as layer_lines
from placement_audit.compat.variables import is_pinned, scope_is_known, storage
from tests.audit.models import X, keras, layers, line_with, regressor
from tests.requirements import keras_release

pytestmark = pytest.mark.tensorflow


@pytest.fixture
def switched_off(monkeypatch):
    monkeypatch.setenv(hooks.SWITCH, "0")
    hooks._stop()
    yield
    monkeypatch.undo()
    hooks.start()


def observations():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            array = np.ones(10)
            reference = weakref.ref(array)
            self.dense = layers.Dense(1)
            tf.Variable(1.0)
            del array
            self.freed = reference() is None

    errors = []
    for name in ("layer", "original", "variable", "args"):
        with pytest.raises((TypeError, ValueError)) as raised:
            layers.Dense(1, **{name: 1})
        errors.append(str(raised.value))
    layers.Layer.__init__(self=layers.Layer.__new__(layers.Layer))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        layers.Dense(1, input_shape=(3,))
    return Model().freed, errors, [(each.filename, each.lineno) for each in caught]


def test_arguments_warnings_and_lifetimes_are_as_without_the_hooks(request):
    with_hooks = observations()
    request.getfixturevalue("switched_off")
    assert not hasattr(layers.Layer.__new__, "__wrapped__")
    assert with_hooks == observations()
    assert with_hooks[0]


def test_a_layer_s_line_is_where_it_was_constructed():
    class Custom(layers.Dense):
        def __new__(cls):
            return super().__new__(cls)

        def __init__(this):
            super().__init__(1)

    layer = Custom()  # the custom layer
    assert layer_lines.lines[id(layer)] == line_with("the custom layer", __file__)


def test_switched_off_the_hooks_run_during_a_trace_alone(switched_off):
    class Pinned(layers.Layer):
        def build(self, shape):
            with tf.device("CPU"):
                self.scale = self.add_weight(name="scale", shape=(), initializer="ones")

        def call(self, x):
            return x * self.scale

    model = keras.Sequential([Pinned()])
    audit(model, X, target="metal")
    # Keras 3.3 computes a weight's first value in the graph, so an audit leaves its model unbuilt.
    assert [is_pinned(storage(weight)) for weight in model.weights] == ([] if keras_release() == (3, 3) else [True])
    assert not scope_is_known(tf.Variable(1.0).handle)


def test_a_hook_that_fails_is_reported_and_spares_the_user(monkeypatch, request):
    request.addfinalizer(hooks.faults.clear)
    with monkeypatch.context() as broken:
        broken.setattr(layer_lines, "is_users_file", None)
        with pytest.raises(TypeError):
            layers.Dense(1)
        broken.delenv("PLACEMENT_AUDIT_RAISE")
        model = regressor(X, layers.Dense(1))
    unchecked = audit(model, target="metal").unchecked
    assert sum("Recording the lines that make layers failed (TypeError" in line for line in unchecked) == 1

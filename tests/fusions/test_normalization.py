"""Normalization layers give the same outputs, gradients and moving statistics with the fusions."""

import pytest

pytestmark = [pytest.mark.tensorflow, pytest.mark.keras3]

FORWARD, BACKWARD = "FusedBatchNormV3", "FusedBatchNormGradV3"


def differentiate(layer, shape, unknown=(0,), call=None, rounding=5e-5, **arguments):
    import tensorflow as tf

    from tests.fusions.steps import run_twice, values

    layer.build(shape)
    for seed, weight in enumerate(layer.weights):
        weight.assign(abs(values(*weight.shape, seed=seed)) + 0.1)

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = call(x) if call else layer(x, **arguments)
            loss = tf.reduce_sum(tf.sin(tf.cast(y, "float32")))
        return y, tape.gradient(loss, [x, *layer.trainable_weights])

    spec = tf.TensorSpec([None if axis in unknown else size for axis, size in enumerate(shape)])
    function = tf.function(step, input_signature=[spec], autograph=False)
    shapes = [shape, (shape[0] + 1 if 0 in unknown else shape[0], *shape[1:])]
    return run_twice(function, layer.weights, [[values(*each, seed=9)] for each in shapes], rounding)


@pytest.mark.parametrize(
    ("shape", "options", "unknown"),
    [
        ((4, 3), {}, (0,)),
        ((4, 3), {}, ()),
        ((3, 2, 3), {"scale": False}, (0,)),
        ((2, 3, 3, 3), {"momentum": 0.5}, (0,)),
        ((2, 3, 3, 3), {"center": False}, ()),
        ((2, 3, 3, 3), {"axis": 1, "momentum": 0.0}, (0,)),
        ((2, 3, 3, 1), {}, (0, 1, 2)),
        ((2, 3, 2, 2, 3), {"axis": 2, "center": False, "scale": False}, (0, 1, 3)),
    ],
    ids=str,
)
@pytest.mark.parametrize("training", [True, False])
def test_batch_normalization(shape, options, unknown, training):
    import keras

    applied = differentiate(keras.layers.BatchNormalization(**options), shape, unknown, training=training)
    assert (applied[FORWARD], applied[BACKWARD]) == (1, 1)


@pytest.mark.parametrize(
    ("name", "options", "unknown"),
    [
        ("LayerNormalization", {}, (0,)),
        ("LayerNormalization", {"epsilon": 1e-12, "center": False}, ()),
        ("LayerNormalization", {"axis": [1, 2], "scale": False}, (0,)),
        ("LayerNormalization", {"axis": 1}, (0, 2)),
        ("GroupNormalization", {"groups": 2}, (0,)),
        ("GroupNormalization", {"groups": -1}, ()),
    ],
    ids=str,
)
def test_other_normalizations(name, options, unknown):
    import keras

    applied = differentiate(getattr(keras.layers, name)(**options), (2, 4, 4), unknown)
    assert (applied[FORWARD], applied[BACKWARD]) == (1, 1)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_16_bits(policy):
    import keras

    layer = keras.layers.BatchNormalization(dtype=policy)
    assert differentiate(layer, (2, 3, 3, 4), training=True, rounding=1e-2)[BACKWARD] == 1


def test_a_batch_of_one_row():
    import keras

    assert differentiate(keras.layers.BatchNormalization(), (1, 3), training=True, rounding=1e-3)[FORWARD] == 1


def test_a_layer_that_is_called_twice_in_a_residual_block():
    import keras

    layer = keras.layers.BatchNormalization(momentum=0.5)

    def block(x):
        return x + layer(x * layer(x, training=True), training=True)

    applied = differentiate(layer, (4, 2, 3), call=block)
    assert (applied[FORWARD], applied[BACKWARD], applied["ResourceApplyKerasMomentum"]) == (2, 2, 4)


def test_a_frozen_layer():
    import keras

    layer = keras.layers.BatchNormalization(trainable=False)
    assert differentiate(layer, (2, 2, 2, 3), training=True)[BACKWARD] == 1


def test_a_mask_is_kept():
    import keras

    layer = keras.layers.BatchNormalization()
    assert FORWARD not in differentiate(layer, (4, 3, 2), call=lambda x: layer(x, training=True, mask=x[..., 0] > 0))


def test_a_gradient_penalty():
    import keras
    import tensorflow as tf

    layer = keras.layers.LayerNormalization()

    def penalized(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            score = tf.tanh(layer(x))
        return tf.square(tape.gradient(score, x)) + layer(2 * x)

    assert differentiate(layer, (3, 4), call=penalized)[FORWARD] == 1  # the call outside the penalty


def test_a_jacobian_and_a_vectorized_call():
    import keras
    import tensorflow as tf

    from tests.fusions.steps import run_twice, values

    layer = keras.layers.LayerNormalization()
    layer.build((2, 3))

    @tf.function(autograph=False)
    def derivatives(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x)
        return tape.jacobian(y, [x, *layer.weights]), tf.vectorized_map(layer, tf.stack([x, x * x]))

    assert BACKWARD not in run_twice(derivatives, [], [[values(2, 3)]], rounding=1e-4)


def test_statistics_that_the_loss_uses_keep_their_gradients():
    import keras
    import tensorflow as tf

    def normalize(x):
        mean, variance = tf.nn.moments(x, [0])
        return tf.nn.batch_normalization(x, mean, variance, None, None, 1e-3) + mean * variance

    assert FORWARD not in differentiate(keras.layers.Identity(), (4, 3), call=normalize)


def test_loss_scaling_sees_an_overflow_in_a_fused_normalizations_gradient():
    import keras
    import tensorflow as tf

    from tests.fusions.steps import run_twice, values

    layers = [keras.layers.BatchNormalization(), keras.layers.Dense(5, "tanh"), keras.layers.BatchNormalization()]
    model = keras.Sequential([keras.Input((3,)), *layers])

    def step(x, scale):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(model(x, training=True))) * scale
        tests = [tf.reduce_all(tf.math.is_finite(each)) for each in tape.gradient(loss, model.trainable_weights)]
        return tf.cast(tf.reduce_all(tests), "float32")

    batches = [[values(4, 3), tf.constant(scale)] for scale in (1.0, float("inf"))]
    applied = run_twice(tf.function(step, autograph=False), model.weights, batches)
    assert (applied["All"], applied[BACKWARD]) == (1, 2)


@pytest.mark.parametrize("keepdims", [False, True])
def test_the_statistics_keep_their_shape(keepdims):
    import tensorflow as tf

    from tests.fusions.steps import run_twice, values

    @tf.function(autograph=False)
    def normalize(x):
        mean, variance = tf.nn.moments(x, [0, 1], keepdims=keepdims)
        return tf.nn.batch_normalization(x, mean, variance, None, None, 1e-3), mean, variance

    assert run_twice(normalize, [], [[values(4, 2, 3)]])[FORWARD] == 1

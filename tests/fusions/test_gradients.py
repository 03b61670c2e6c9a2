"""Gradients keep their values when sums are dropped and reductions are bundled."""

import pytest

pytestmark = pytest.mark.tensorflow


def gradients(forward, shapes, batches):
    import tensorflow as tf

    from tests.fusions.steps import run_twice, values

    @tf.function(input_signature=[tf.TensorSpec(shape) for shape in shapes], autograph=False)
    def step(*inputs):
        return tf.gradients(tf.sin(forward(*inputs)), list(inputs))

    return run_twice(step, [], [[values(*shape, seed=i) for i, shape in enumerate(batch)] for batch in batches])


def test_sums_go_where_both_sides_have_the_same_batch():
    import tensorflow as tf

    def block(x):
        rows = tf.transpose(tf.reshape(tf.pad(x, [[0, 0], [1, 1]]), [-1, 2, 3]), [0, 2, 1])
        return x * (tf.reshape(tf.concat([rows, rows], 1), [-1, 12]) @ tf.ones([12, 4]))

    assert gradients(block, [(None, 4)], [[(3, 4)], [(1, 4)]])["Sum"] == 2


@pytest.mark.parametrize("other", ["input", "slice", "joined", "padded"])
def test_sums_stay_where_one_side_may_be_broadcast(other):
    import tensorflow as tf

    def product(x, y):
        sides = {
            "input": lambda: (x, y),
            "slice": lambda: (x, x[: tf.shape(y)[0]] * y),
            "joined": lambda: (tf.concat([y, x], 0), y),
            "padded": lambda: (tf.pad(y, [[1, 1], [0, 0]]), tf.add_n([y, tf.fill(tf.shape(y), tf.reduce_sum(x))])),
        }
        left, right = sides[other]()
        return left * right

    assert "Sum" not in gradients(product, [(None, 2), (None, 2)], [[(3, 2), (1, 2)]])


def test_a_scalar_that_is_added_to_a_batch_of_matrices_gets_a_scalar_gradient():
    import tensorflow as tf

    def product(x, shift):
        return x @ (tf.transpose(x, [0, 2, 1]) + shift)

    assert gradients(product, [(None, None, 3), ()], [[(2, 2, 3), ()]])
    assert gradients(product, [(None, 2, 3), ()], [[(2, 2, 3), ()]])


def test_a_sum_whose_axes_are_made_constant_is_listed():
    import tensorflow as tf

    from tests.fusions.steps import run_twice, values

    def total(x):
        axes = tf.raw_ops.BroadcastGradientArgs(s0=[3], s1=tf.shape(x))[0]
        return tf.reshape(tf.reduce_sum(x, axes), [3])

    function = tf.function(total, input_signature=[tf.TensorSpec([None, 3])], autograph=False)
    assert run_twice(function, [], [[values(2, 3)]]) == {"Sum": 1}


@pytest.mark.keras3
def test_regularizers_are_summed_in_bundles():
    import keras
    import tensorflow as tf

    from tests.fusions.steps import run_twice, values

    penalties = keras.regularizers.L2(0.1), keras.regularizers.L2(0.1), keras.regularizers.L2(0.3), "l1"
    model = keras.Sequential([keras.Input((3,)), *(keras.layers.Dense(3, kernel_regularizer=r) for r in penalties)])
    model.compile(loss="mse")

    @tf.function(autograph=False)
    def step(x):
        with tf.GradientTape() as tape:
            loss = model.compute_loss(x, x, model(x))
        return loss, tape.gradient(loss, model.trainable_weights)

    assert run_twice(step, [], [[values(2, 3)]])["Sum"] == 1


@pytest.mark.keras3
def test_argmax_still_ranks_minus_zero_below_zero():
    import keras
    import numpy as np
    import tensorflow as tf

    from tests.fusions.steps import run_twice

    rows = np.array([[-0.0, 0.0, -1.0], [0.0, -0.0, 0.0], [-1e-30, -0.0, -np.inf], [-0.0, 1e-30, 0.0]], "float32")
    function = tf.function(lambda x: keras.ops.argmax(x, axis=-1), autograph=False)
    assert run_twice(function, [], [[rows]])["SelectV2"] == 1


def test_a_huge_gradient_is_clipped_to_a_small_norm_and_not_to_zero():
    import tensorflow as tf

    from tests.fusions.steps import run_twice, values

    clip = tf.function(lambda x: tf.clip_by_norm(x, 1e-3), autograph=False)
    assert run_twice(clip, [], [[values(4) * size] for size in (1e-6, 1, 1e17)])["RealDiv"] == 1

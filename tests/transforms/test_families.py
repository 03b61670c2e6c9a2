"""What the registry's own cases do not show: precision far from 1, the stated limits, and the shapes of real loops."""

import numpy as np
import pytest

pytestmark = pytest.mark.tensorflow


def rewritten(function, *arrays, specs=None):
    """The results of the function as rewritten for a Mac, with no plan, and the reason for each refusal."""
    import tensorflow as tf

    from placement_audit.compat import runtime_functions
    from placement_audit.targets import resolve
    from placement_audit.transforms.engine.body import Call
    from placement_audit.transforms.engine.rewriter import SUFFIX, rewrite
    from placement_audit.transforms.selection import Selection

    tensors = list(map(tf.constant, arrays))
    concrete = tf.function(function, autograph=False).get_concrete_function(*specs or tensors)
    name = concrete.name.decode()
    library = runtime_functions.RuntimeLibrary(name, concrete.graph)
    result = rewrite(Call(name), library, resolve("metal"), Selection.of(None, "planning"))
    for body in result.bodies.values():
        runtime_functions.add_function(body.definition)
    with runtime_functions.redirect_calls(lambda f, *_: result.entry.encode() if f == concrete.name else f, SUFFIX):
        outputs = [output.numpy() for output in tf.nest.flatten(concrete(*tensors))]
    return outputs, {change.rewrite: change.reason for change in result.changes}


def assert_as_original(function, *arrays, by):
    import tensorflow as tf

    outputs, reasons = rewritten(function, *arrays)
    assert reasons[by] is None
    expected = tf.nest.flatten(tf.function(function, autograph=False)(*map(tf.constant, arrays)))
    for got, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5 * np.abs(wanted).max())


def floats(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype("float32")


def magnitudes(low, high, signed=True):
    sizes = np.geomspace(low, high, 4000, dtype="float32")
    return np.concatenate([sizes, -sizes]) if signed else sizes


PRECISE = {  # the exact function, and the inputs
    "Sinh": (np.sinh, magnitudes(1e-30, 89)),
    "Log1p": (np.log1p, magnitudes(1e-30, 0.999)),
    "Softplus": (lambda x: np.logaddexp(x, 0), magnitudes(1e-3, 80)),
}


@pytest.mark.once
@pytest.mark.parametrize("op", PRECISE)
def test_a_function_keeps_its_relative_precision_over_its_whole_range(op):
    import tensorflow as tf

    exact, x = PRECISE[op]
    argument = "features" if op == "Softplus" else "x"
    (got,), reasons = rewritten(lambda x: getattr(tf.raw_ops, op)(**{argument: x}), x)
    assert reasons == {op: None}
    np.testing.assert_allclose(got, exact(x.astype("float64")), rtol=3e-6)


@pytest.mark.once
def test_float64_is_never_computed_in_fewer_bits():
    import tensorflow as tf

    x = floats(3, 3).astype("float64")
    _, reasons = rewritten(lambda x: [tf.sinh(x), tf.nn.elu(x), tf.math.erfc(x), tf.sigmoid(x), tf.argmax(x)], x)
    assert len(reasons) == 5 and None not in reasons.values()


@pytest.mark.once
def test_a_grouped_volume_convolution_equals_one_for_each_group():
    import tensorflow as tf

    def convolve(x, weights):
        return tf.raw_ops.Conv3D(input=x, filter=weights, strides=[1, 2, 1, 1, 1], padding="SAME")

    def apart(x, weights):
        return tf.concat([convolve(*pair) for pair in zip(tf.split(x, 2, 4), tf.split(weights, 2, 4), strict=True)], 4)

    def with_gradients(forward):
        return lambda *inputs: [y := forward(*inputs), *tf.gradients(tf.square(y), list(inputs))]

    arrays = floats(2, 5, 4, 3, 6), floats(3, 2, 2, 3, 4)
    outputs, _ = rewritten(with_gradients(convolve), *arrays)
    for got, wanted in zip(outputs, tf.function(with_gradients(apart), autograph=False)(*arrays), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.once
@pytest.mark.parametrize("index", [-1, 3])
@pytest.mark.parametrize("use", ["scatter", "gather", "gather_nd", "update", "update of distinct rows"])
def test_a_replaced_op_on_a_variable_checks_its_indices_on_the_cpu(use, index):
    import tensorflow as tf

    from tests.fusions.steps import fusing

    table, slot = (tf.Variable(floats(3, 3)) for _ in range(2))
    half = tf.Variable(floats(3, 3).astype("float16"))

    def update(rows):
        return tf.raw_ops.ResourceSparseApplyKerasMomentum(
            var=table.handle, accum=slot.handle, lr=0.1, grad=tf.ones([3, 3]), indices=rows, momentum=0.9
        )

    uses = {
        "scatter": lambda rows: half.scatter_nd_add(rows[:, None], tf.ones([3, 3], "float16")),
        "gather": lambda rows: tf.raw_ops.ResourceGather(
            resource=table.handle, indices=rows, dtype="float32", batch_dims=1
        ),
        "gather_nd": lambda rows: half.gather_nd(rows[:, None]),
        "update": lambda rows: [update(rows), ()][1],
        "update of distinct rows": lambda rows: [update(tf.unique(rows).y), ()][1],
    }
    function, start = tf.function(uses[use], autograph=False), table.numpy()
    with fusing(only=("variables", "optimizers")), pytest.raises(tf.errors.OpError, match="An index is out of range"):
        function(tf.constant([0, 1, index]))
    np.testing.assert_array_equal(table, start)


def running_state(series):
    import tensorflow as tf

    return tf.scan(lambda state, x: tf.tanh(state * 0.5 + x), series)


def test_a_loop_in_a_nested_function_is_unrolled_with_its_gradient():
    import tensorflow as tf

    inner = tf.function(running_state, autograph=False)
    assert_as_original(lambda x: [y := inner(x), tf.gradients(tf.square(y), x)], floats(4, 3), by="loops")


def test_the_gradients_of_all_steps_are_joined_however_they_were_added_up():
    import tensorflow as tf

    def in_parts(x):
        parts = [tf.gradients(tf.square(x[:, step]), x)[0] for step in (0, 1, 2, 3, 4, 1)]
        return tf.add_n([tf.add_n([*parts[:3], x]), *parts[3:], parts[0]])

    assert_as_original(in_parts, floats(2, 5, 3), by="time-steps")
    for some in (lambda x: [x[:, step] for step in (0, 1, 2, 3, 3)], lambda x: [x[1:, step] for step in range(5)]):
        assert "time-steps" not in rewritten(some, floats(2, 5, 3))[1]


def test_nested_loops_are_unrolled_with_their_gradient():
    import tensorflow as tf

    assert_as_original(lambda x: tf.gradients(tf.square(tf.map_fn(running_state, x)), x), floats(2, 3, 2), by="loops")


def test_an_unrolled_loop_reads_and_writes_a_variable_in_order():
    import tensorflow as tf

    total = tf.Variable(0.0)

    def accumulate(series):
        total.assign(1.0)
        seen = tf.map_fn(lambda x: x * total.assign(total * 2 + tf.reduce_sum(x)), series, parallel_iterations=1)
        return seen, total.assign_add(1.0)

    assert_as_original(accumulate, floats(5, 2), by="loops")


def test_an_unrolled_loop_reads_a_variable_before_a_later_write():
    import tensorflow as tf

    scale = tf.Variable(0.0)

    def read_then_write(series):
        scale.assign(2.0)
        scaled = tf.map_fn(lambda x: x * scale, series)
        scale.assign(3.0)
        return scaled, tf.map_fn(lambda x: x * scale, series)

    assert_as_original(read_then_write, floats(3, 2), by="loops")


@pytest.mark.once
def test_loops_that_cannot_be_unrolled_say_why_and_still_run():
    import tensorflow as tf

    from placement_audit.transforms.patterns.loops import MAX_STEPS

    series = floats(MAX_STEPS + 1, 2)
    (states,), reasons = rewritten(running_state, series)
    assert f"the limit is {MAX_STEPS}" in reasons["loops"]
    np.testing.assert_allclose(states, tf.function(running_state, autograph=False)(series), rtol=1e-5)

    _, reasons = rewritten(running_state, floats(3, 2), specs=[tf.TensorSpec([None, 2])])
    assert "not known" in reasons["loops"]

    def shuffled(x):
        return tf.map_fn(lambda row: tf.random.shuffle(row, seed=1), x)

    assert "seeded random op" in rewritten(shuffled, series[:3])[1]["loops"]


def test_a_seeded_random_op_draws_the_same_numbers_when_its_loop_is_unrolled():
    import tensorflow as tf

    def noisy(series):
        return tf.scan(lambda h, x: h * tf.random.uniform(tf.shape(h), seed=1) + x, series, parallel_iterations=1)

    assert_as_original(lambda x: [y := noisy(x), tf.gradients(y, x)], floats(5, 2, 3), by="loops")


@pytest.mark.parametrize("shape", [(2, 6, 8), (2, 5, 7)])
def test_fourier_transforms_and_complex_arithmetic_equal_the_originals(shape):
    import tensorflow as tf

    def transforms(x, y):
        z, signal = tf.complex(x, y), tf.signal
        spectrum = signal.rfft2d(x)
        results = [
            signal.fft(z),
            signal.ifft2d(z),
            signal.fft3d(z),
            spectrum,
            signal.rfft(x, [16]),
            signal.rfft(x, [4]),
        ]
        results += [z * 1j / (z + 3), tf.matmul(z, z, adjoint_b=True), tf.reduce_sum(tf.stack([z, z]), 0)]
        parts = [part(result) for result in results for part in (tf.math.real, tf.math.imag)]
        return [*parts, signal.irfft2d(spectrum, shape[1:]), signal.irfft(z, [9])]

    assert_as_original(transforms, floats(*shape), floats(*shape)[::-1] + 0.1, by="complex-numbers")


@pytest.mark.once
def test_complex_work_that_cannot_move_says_why():
    import tensorflow as tf

    from placement_audit.transforms.patterns.spectral import MAX_LENGTH

    for function, x, reason in [
        (lambda x: tf.abs(tf.signal.rfft(x)), floats(2, 2 * MAX_LENGTH), f"the limit is {MAX_LENGTH:,}"),
        (tf.signal.rfft, floats(2, 8), "leaves the function"),
        (lambda x: tf.abs(tf.sqrt(tf.signal.rfft(x))), floats(2, 8), "reaches Sqrt"),
        (lambda x: tf.abs(tf.signal.rfft(x) + tf.cast(tf.constant(1j), "complex64")), floats(2, 8), "reaches Cast"),
    ]:
        (got,), reasons = rewritten(function, x)
        assert reason in reasons["complex-numbers"]
        np.testing.assert_allclose(got, function(x), rtol=1e-4, atol=1e-4)

"""Each of Keras 3's optimizers takes the same steps with the fusions, and gets the kernel that it should."""

import pytest

pytestmark = [pytest.mark.tensorflow, pytest.mark.keras3]

ADAM, DESCENT = "ResourceApplyAdam", "ResourceApplyGradientDescent"
SHAPES = (3, 4), (4,), (1, 1, 4)  # Keras adds the last two with BiasAdd


def train(optimizer, steps=4, shapes=SHAPES, gradient=lambda g: g, **options):
    import keras
    import tensorflow as tf

    from tests.fusions.steps import run_twice, values

    weights = [keras.Variable(values(*shape)) for shape in shapes]
    optimizer.build(weights)
    step = tf.function(lambda *given: [optimizer.apply(list(map(gradient, given)), weights), ()][1], autograph=False)
    batches = [[values(*weight.shape, seed=seed + 1) for weight in weights] for seed in range(steps)]
    return run_twice(step, [*weights, *optimizer.variables], batches, **options)


@pytest.mark.parametrize(
    ("name", "arguments", "kernel"),
    [
        ("Adam", {"epsilon": 0.1}, ADAM),
        ("Adam", {"amsgrad": True, "beta_2": 0.5}, "ResourceApplyAdamWithAmsgrad"),
        ("AdamW", {"weight_decay": 0.5, "global_clipnorm": 1.0}, ADAM),
        ("Adam", {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 3, "clipnorm": 2.0}, ADAM),
        ("Adam", {"gradient_accumulation_steps": 2, "clipvalue": 0.5, "loss_scale_factor": 4.0}, ADAM),
        ("SGD", {}, DESCENT),
        ("SGD", {"momentum": 0.9}, "ResourceApplyKerasMomentum"),
        ("SGD", {"momentum": 0.9, "nesterov": True}, "ResourceApplyKerasMomentum"),
        ("RMSprop", {"epsilon": 0.1}, "ResourceApplyRMSProp"),
        ("RMSprop", {"momentum": 0.5}, "ResourceApplyRMSProp"),
        ("RMSprop", {"centered": True, "epsilon": 0.1}, "ResourceApplyCenteredRMSProp"),
        ("Adagrad", {"epsilon": 0.1, "initial_accumulator_value": 0.0}, "ResourceApplyAdagrad"),
        ("Adadelta", {"epsilon": 0.1}, "ResourceApplyAdadelta"),
        ("Nadam", {"epsilon": 0.1}, ADAM),
        ("Lamb", {"epsilon": 0.1}, ADAM),
        ("Adamax", {}, DESCENT),
        ("Lion", {}, DESCENT),
        ("Adafactor", {}, DESCENT),
        ("Ftrl", {}, None),
    ],
    ids=str,
)
def test_an_optimizer_takes_the_same_steps(name, arguments, kernel):
    import keras

    applied = train(getattr(keras.optimizers, name)(0.1, **arguments))
    assert kernel is None or applied[kernel] >= len(SHAPES), applied


def test_a_schedule_with_a_warm_up_is_computed_once():
    import keras

    schedule = keras.optimizers.schedules.CosineDecay(0.0, 3, warmup_target=0.1, warmup_steps=2)
    applied = train(keras.optimizers.AdamW(schedule, weight_decay=0.5), steps=6)
    assert (applied["StatelessIf"], applied[ADAM], applied[DESCENT]) == (3, 3, 3)


def test_conditions_with_other_branches_are_not_shared():
    import tensorflow as tf

    from tests.fusions.steps import run_twice

    count = tf.Variable(1.0)

    @tf.function
    def rates():
        count.assign_add(1.0)
        steps = [count.read_value() for _ in range(3)]
        factors = 2.0, 3.0, 2.0
        return [tf.cond(x > 2, lambda x=x, f=f: x * f, lambda x=x: -x) for x, f in zip(steps, factors, strict=True)]

    assert run_twice(rates, [count], [(), ()])["StatelessIf"] == 1


@pytest.mark.parametrize("overflow", [float("inf"), float("nan")])
def test_loss_scaling_skips_a_step_that_overflows(overflow):
    import keras
    import tensorflow as tf

    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.1), 4.0, dynamic_growth_steps=2)

    def gradient(g):  # one element of one gradient, until the scale has been halved
        is_hit = (optimizer.dynamic_scale.value > 2.0) & (g == tf.reduce_max(g)) & (g.shape.rank == 1)
        return tf.where(is_hit, overflow, g)

    applied = train(optimizer, gradient=gradient)
    assert (applied["All"], applied[ADAM], int(optimizer.iterations)) == (1, 3, 2)


@pytest.mark.parametrize(
    ("name", "arguments", "kernel"),
    [("Adam", {}, ADAM), ("SGD", {"momentum": 0.9}, "ResourceApplyKerasMomentum"), ("RMSprop", {}, None)],
)
def test_rows_that_repeat_in_a_sparse_gradient(name, arguments, kernel):
    import keras
    import tensorflow as tf

    def gradient(g):
        return tf.IndexedSlices(g, tf.constant([0, 2, 0]), tf.constant([3, 4]))

    applied = train(getattr(keras.optimizers, name)(0.1, **arguments), shapes=[(3, 4)], gradient=gradient)
    assert kernel is None or applied[kernel] == 1


def test_a_subclass_keeps_its_own_formula():
    import keras

    class Believing(keras.optimizers.Adam):
        def update_step(self, gradient, variable, learning_rate):
            index = self._get_variable_index(variable)
            m, v = self._momentums[index], self._velocities[index]
            m.assign_add((gradient - m) * 0.1)
            v.assign_add((keras.ops.square(gradient - m) - v) * 0.01)
            variable.assign_sub(m * learning_rate / (keras.ops.sqrt(v) + 0.1))

    class Resetting(keras.optimizers.Adam):
        def assign_sub(self, variable, value):
            self._momentums[self._get_variable_index(variable)].assign(value)
            super().assign_sub(variable, value)

    assert ADAM not in train(Believing(0.1), shapes=SHAPES[:1])
    assert ADAM in train(Resetting(0.1), shapes=SHAPES[:1])  # its own write follows the kernel


def test_a_value_that_was_read_before_another_write_is_not_the_variable():
    import tensorflow as tf

    from tests.fusions.steps import run_twice, values

    total = tf.Variable(values(3))

    @tf.function
    def update(x):
        stale = total.read_value()
        total.assign(x)
        with tf.control_dependencies([stale]):
            total.assign(stale + x)
        return ()

    assert not run_twice(update, [total], [[values(3, seed=1)]])


def test_a_rate_that_float32_cannot_hold_is_not_given_to_the_kernel():
    import keras

    assert "ResourceApplyRMSProp" not in train(keras.optimizers.RMSprop(1e-4, rho=0.9999999), shapes=SHAPES[:1])


def test_an_average_with_no_memory_is_not_lost_in_the_kernels_rounding():
    import keras
    import tensorflow as tf

    train(keras.optimizers.RMSprop(0.1, rho=0.0, epsilon=1e-12), gradient=lambda g: tf.where(g > 0.5, g, g * 1e-4))


@pytest.mark.parametrize("name", ["Adam", "Nadam", "Lamb", "RMSprop", "Adadelta"])
def test_the_least_epsilon_still_keeps_a_zero_gradient_from_making_a_nan(name):
    import keras

    train(getattr(keras.optimizers, name)(0.1, epsilon=2.0**-126), shapes=SHAPES[:1], gradient=lambda g: g * 0)


@pytest.mark.parametrize("name", ["RMSprop", "Lamb"])
def test_a_nan_stays_in_its_own_weight(name):
    import keras

    factors = iter([float("nan"), 1.0, 1.0, float("nan")])
    optimizer = getattr(keras.optimizers, name)(0.1, use_ema=True)
    train(optimizer, shapes=[(3, 4)] * 4, gradient=lambda g: g * next(factors))


@pytest.mark.parametrize("name", ["Adam", "RMSprop", "Nadam", "Lamb", "Adagrad", "Adadelta"])
def test_two_updates_in_a_step_with_the_state_between_them_returned(name):
    import keras
    import tensorflow as tf

    from tests.fusions.steps import run_twice, values

    weights, optimizer = keras.Variable(values(3, 4)), getattr(keras.optimizers, name)(0.1)
    optimizer.build([weights])
    state = [weights, *optimizer.variables]

    @tf.function(autograph=False)
    def step(gradient):
        optimizer.apply([gradient], [weights])
        between = [each.value.read_value() for each in state]
        optimizer.learning_rate = optimizer.learning_rate * 0.5
        optimizer.apply([gradient * weights], [weights])
        return between

    applied = run_twice(step, state, [[values(3, 4, seed=seed)] for seed in (1, 2)], rounding=1e-4)
    assert sum(count for op, count in applied.items() if op.startswith("ResourceApply") and op != DESCENT) == 2


def test_a_rate_in_the_look_ahead_alone_is_not_nesterovs_momentum():
    import tensorflow as tf

    from tests.fusions.steps import run_twice, values

    weights, velocity = tf.Variable(values(3)), tf.Variable(values(3, seed=1))

    @tf.function(autograph=False)
    def update(gradient):
        velocity.assign(velocity * 0.9 - gradient)
        weights.assign_add(velocity * 0.9 - gradient * 0.1)
        return ()

    assert "ResourceApplyKerasMomentum" not in run_twice(update, [weights, velocity], [[values(3, seed=2)]])


def test_a_kernel_that_selftest_found_faulty_is_not_used():
    import dataclasses

    import keras

    from placement_audit.targets import resolve
    from placement_audit.targets.measurements import KernelResult, Measurements

    faulty = Measurements(kernels=(KernelResult(ADAM, "float32", "wrong"),))
    target = dataclasses.replace(resolve("metal"), measurements=faulty)
    assert ADAM not in train(keras.optimizers.Adam(0.1), shapes=SHAPES[:1], target=target)

"""An update that waits for a check still does when it is fused, so a program that catches the error can go on."""

import pytest

pytestmark = pytest.mark.tensorflow


def checked(x):
    import tensorflow as tf

    return tf.debugging.assert_all_finite(x, "a bad batch")


def momentum(x, weights, velocity):
    velocity.assign(velocity * 0.9 - checked(x) * 0.1)
    weights.assign_add(velocity)


def total(x, weights, _):
    weights.assign(weights + checked(x))


def descent(x, weights, _):
    import tensorflow as tf

    rate = tf.constant(0.1)
    with tf.control_dependencies([checked(x)]):
        step = x * rate
    weights.assign_sub(step)


def scoped(x, weights, velocity):
    import tensorflow as tf

    rate, old = tf.constant(0.9), velocity.read_value()
    with tf.control_dependencies([checked(x)]):
        new = old * rate - x * rate
    velocity.assign(new)
    weights.assign_add(velocity)


def statistics(x, moving, _):
    import tensorflow as tf

    x = checked(tf.stack([x, x * x]))
    mean, variance = tf.nn.moments(x, [0])
    moving.assign(moving * 0.9 + mean * 0.1)
    return tf.nn.batch_normalization(x, mean, variance, None, None, 1e-3)


def scoped_statistics(x, moving, _):
    import tensorflow as tf

    x = tf.stack([x, x * x])
    with tf.control_dependencies([checked(x)]):  # only the constants wait, and the ops that read them do not
        mean, variance = tf.nn.moments(x, [0])
    moving.assign(moving * 0.9 + mean * 0.1)
    return tf.nn.batch_normalization(x, mean, variance, None, None, 1e-3)


def repeated_scalar(x, weights, rate):
    import tensorflow as tf

    values = [tf.convert_to_tensor(rate) for _ in range(2)]
    early = values[0] * 0.5
    with tf.control_dependencies([checked(x)]):
        late = values[1] * 0.5
    weights.assign_sub(x * late)
    return early


@pytest.mark.parametrize("update", [momentum, total, statistics, scoped_statistics, repeated_scalar, descent, scoped])
def test_no_variable_is_written_before_the_check(update):
    import tensorflow as tf

    from placement_audit.compat.runtime_functions import RuntimeLibrary
    from placement_audit.support.iterables import reachable
    from placement_audit.targets import resolve
    from placement_audit.transforms.engine.body import Call, node_name
    from placement_audit.transforms.engine.rewriter import rewrite
    from placement_audit.transforms.selection import Selection

    variables = tf.Variable(tf.ones(3)), tf.Variable(tf.ones(() if update is repeated_scalar else 3))
    step = tf.function(lambda x: update(x, *variables), autograph=False).get_concrete_function(tf.TensorSpec([3]))
    name = step.name.decode()
    result = rewrite(Call(name), RuntimeLibrary(name, step.graph), resolve("metal"), Selection.of(["fusions"], ()))
    assert bool(result.bodies) == (update not in (descent, scoped))
    for body in result.bodies.values():
        sources = {name: body.nodes.keys() & set(map(node_name, node.input)) for name, node in body.nodes.items()}
        writes = [node for node in body.nodes.values() if node.op.startswith(("Assign", "ResourceApply"))]
        assert any(node.name in body.sources for node in writes)
        for write in writes:
            assert "CheckNumerics" in {body.nodes[each].op for each in reachable([write.name], sources.get)}, write.name

"""What a plan promises of a process with a Metal GPU. It runs as a script, on the stand-in."""

import collections
import contextlib
import functools
import io
import itertools
import re

import numpy as np
import pytest
import tensorflow as tf

from placement_audit import AuditError, audit, enable_rewrites
from tests.standin.counters import take_counts

RANDOM = np.random.default_rng(0)
SERIES, KERNEL = RANDOM.normal(size=(30, 4, 8)).astype("float32"), RANDOM.normal(0, 0.3, (8, 8)).astype("float32")


def traced(function):
    return tf.function(function, autograph=False)


def planned(function, *arguments, **options):
    """Its results under the line, the handle, and the launches and copies of a second call."""
    with enable_rewrites(**options) as handle:
        results = function(*arguments)
        take_counts()
        function(*arguments)
        counts = take_counts()
    return results, handle, counts.launches.total(), counts.copies


def assert_as_on_cpu(results, make, *arguments):
    with tf.device("CPU"):
        expected = make()(*arguments)
    for got, right in zip(tf.nest.flatten(results), tf.nest.flatten(expected), strict=True):
        np.testing.assert_allclose(got, right, rtol=1e-4, atol=1e-5)


def moved(handle):
    return collections.Counter(each.op.removeprefix("Stateless") for each in handle.moved for _ in range(each.nodes))


def recurrence(kernel, count=None):
    def cell(state, given):
        if count is not None:
            count.assign_add(1)
        return tf.tanh(given + state @ kernel)

    return lambda series: tf.scan(cell, series, tf.zeros_like(series[0]), parallel_iterations=1)


def with_gradient(forward, kernel):
    def step(series):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(forward(series)))
        return loss, tape.gradient(loss, kernel)

    return step


def tiny_chain(x):
    for _ in range(20):
        x = tf.tanh(x) + x
    return x


def check_a_loop_runs_whole_on_the_cpu_with_copies_of_its_variables():
    def make():
        make.kernel, make.count = tf.Variable(KERNEL), tf.Variable(0, dtype="int64")
        step = with_gradient(recurrence(make.kernel, make.count), make.kernel)
        return traced(lambda series: (step(series), make.count + 0))

    function, kernel, count = make(), make.kernel, make.count
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        results, handle, launches, copies = planned(function, SERIES)
    assert moved(handle)["While"] == 2 and launches < 10 and copies < 10, (handle, launches, copies)
    assert count == 60 and "GPU" in kernel.device and "GPU" in count.device
    assert re.search(r"moved 2 loops .*to the CPU; estimated .+ a call, down from ", printed.getvalue())
    assert_as_on_cpu(results, make, SERIES)
    kernel.assign(0 * KERNEL)  # the copy is made anew for each call
    (loss, _), _ = planned(function, SERIES)[0]
    np.testing.assert_allclose(loss, np.sum(np.tanh(SERIES) ** 2), rtol=1e-5)
    report = audit(function, SERIES, rewrite=True)
    assert report.verdict == "clean" and {op.device for op in report.op_records if op.op == "Tanh"} == {"CPU"}, report


def check_lists_stay_on_the_cpu_between_a_function_and_its_gradient():
    def make():
        kernel = tf.Variable(KERNEL)
        return with_gradient(traced(recurrence(kernel)), kernel)

    for wrap in (lambda step: step, traced):
        results, _, _, copies = planned(wrap(make()), tf.constant(SERIES))
        assert copies < len(SERIES), copies
        assert_as_on_cpu(results, make, SERIES)


def check_a_list_is_not_copied_to_the_gpu_to_be_asked_its_length():
    def make(nest):
        kernel = tf.Variable(KERNEL)
        # With no initial state, the gradient of the first element is put into a list of the same length.
        return with_gradient(nest(lambda x: tf.scan(lambda state, each: tf.tanh(each + state), x @ kernel)), kernel)

    for outer, inner in itertools.product((lambda step: step, traced), repeat=2):
        if traced in (outer, inner):
            results, _, _, copies = planned(outer(make(inner)), tf.constant(SERIES))
            assert copies < len(SERIES), copies
            assert_as_on_cpu(results, functools.partial(make, inner), tf.constant(SERIES))


def check_a_variable_that_is_read_at_every_step_crosses_once_for_each_value():
    def make():
        kernel = tf.Variable(KERNEL)

        def twice(series):
            first = [tiny_chain(step @ kernel) for step in tf.unstack(series[:10])]
            kernel.assign(-kernel)
            return tf.stack([*first, *(tf.tanh(step @ kernel) for step in tf.unstack(series))])

        return traced(twice)

    results, handle, launches, copies = planned(make(), SERIES)
    assert moved(handle)["MatMul"] == 40 and launches < 5 and copies < 8, (handle, launches, copies)
    assert_as_on_cpu(results, make, SERIES)


def check_a_loop_of_a_model_moves_although_it_keeps_statistics():
    def make():
        kernel, mean = tf.Variable(KERNEL), tf.Variable(tf.zeros(8))

        def cell(state, given):
            mean.assign(0.9 * mean + 0.1 * tf.reduce_mean(given, 0))
            return tf.tanh(given + state @ kernel)

        step = with_gradient(lambda series: tf.scan(cell, series, series[0], parallel_iterations=1), kernel)
        return traced(lambda series: (step(series), mean + 0))

    results, handle, _, copies = planned(make(), SERIES)
    assert moved(handle)["While"] == 2 and copies < len(SERIES), (handle, copies)
    assert_as_on_cpu(results, make, SERIES)


def check_a_loop_that_gathers_from_a_table_moves_with_its_gradient():
    def make():
        table = tf.Variable(KERNEL)

        def forward(ids):
            return tf.scan(lambda state, each: tf.tanh(state + tf.gather(table, each)), ids, tf.zeros((4, 8)))

        step = with_gradient(forward, table)
        return traced(lambda ids: [tf.convert_to_tensor(each) for each in step(ids)])

    ids = RANDOM.integers(0, 8, (30, 4))
    results, handle, _, copies = planned(make(), ids)
    assert moved(handle)["While"] == 2 and copies < len(ids), (handle, copies)
    assert_as_on_cpu(results, make, ids)


def check_nested_functions_and_branches_are_planned():
    def make():
        return traced(lambda x: tf.cond(x[0, 0] < 9, lambda: traced(tiny_chain)(x), lambda: x))

    results, handle, launches, _ = planned(make(), KERNEL)
    assert moved(handle)["Tanh"] == 20 and launches < 5, (handle, launches)
    assert_as_on_cpu(results, make, KERNEL)


def check_a_loop_that_trains_stays_and_its_turns_are_planned():
    def make():
        kernel = tf.Variable(KERNEL)

        def turn(i):
            kernel.assign_sub(tiny_chain(kernel.read_value()) / 100)
            return [i + 1]

        return traced(lambda: (tf.while_loop(lambda i: i < 3, turn, [0]), kernel + 0))

    results, handle, _, _ = planned(make())
    assert "While" not in moved(handle) and moved(handle)["Tanh"] == 20, handle
    assert_as_on_cpu(results, make)


def check_the_users_scopes_and_choices_hold():
    def scoped(inner):
        def function(x):
            with tf.device("GPU:0"):
                return inner(x)

        return traced(function)

    assert moved(planned(traced(tiny_chain), KERNEL)[1]) == {"Tanh": 20, "AddV2": 20}
    for function in (scoped(tiny_chain), scoped(traced(tiny_chain))):
        assert planned(function, KERNEL)[1].moved == ()
    for options in ({"skip": "planning"}, {"only": "Elu"}, {"skip": "Tanh"}):
        assert planned(traced(tiny_chain), KERNEL, **options)[1].moved == ()


def check_the_size_of_the_call_decides():
    def of_any_batch():
        return tf.function(tiny_chain, [tf.TensorSpec((None, 64))], autograph=False)

    assert planned(of_any_batch(), tf.ones((4, 64)))[1].moved
    assert not planned(of_any_batch(), tf.ones((8192, 64)))[1].moved


def check_a_replacement_is_used_only_where_it_wins():
    def make():
        return traced(lambda x: tf.einsum("abc,adc->abd", x, x) if len(x.shape) == 3 else tf.nn.softplus(x))

    _, small, launches, _ = planned(make(), tf.constant(KERNEL))
    assert small.applied == () and launches == 0 and "faster than the CPU" in small.refused[0].reason
    assert [change.op for change in planned(make(), tf.ones((16, 256, 256)))[1].applied] == ["Einsum"]


def check_what_only_the_gpu_can_run_stays_there():
    def function(x):
        x = tf.nn.conv2d(tiny_chain(x), tf.ones((2, 2, 1, 4)), 1, "SAME")  # in two groups
        return tiny_chain(x)

    handle = planned(traced(function), tf.ones((1, 4, 4, 2)), only="planning")[1]
    assert "Conv2D" not in moved(handle) and moved(handle)["Tanh"] == 40


def dense(x):
    return tf.nn.relu(tf.nn.bias_add(x @ -x, x[0])) * 2


def check_a_target_of_another_release_leaves_no_defect():
    for target in ("metal-0.7.1", "cuda"):
        with enable_rewrites(target):
            assert np.min(traced(dense)(tf.constant(KERNEL))) == 0


def check_what_cannot_be_made_right_raises_on_every_call():
    weights, state = tf.fill([3 * 4 * (3 + 4 + 2)], 0.1), tf.zeros((1, 2, 4))
    rnn = traced(
        lambda x: tf.raw_ops.CudnnRNN(input=x, input_h=state, input_c=state, params=weights, rnn_mode="rnn_tanh")
    )
    with enable_rewrites():
        for _ in range(2):
            with pytest.raises(AuditError, match=r"CudnnRNN may give wrong numbers.*set_visible_devices"):
                rnn(tf.ones((5, 2, 3)))


def check_a_session_is_right_or_raises():
    v1 = tf.compat.v1
    with tf.Graph().as_default():
        x = v1.placeholder("float32", KERNEL.shape)
        y, early = dense(x), v1.Session()
        assert early.run(y, {x: KERNEL}).min() < 0
        with enable_rewrites():
            assert v1.Session().run(y, {x: KERNEL}).min() == 0
            with pytest.raises(AuditError, match=r"enable_rewrites\(\) before making it"):
                early.run(y, {x: KERNEL})
            state = tf.zeros((1, 8, 4))
            given = {"input_h": state, "input_c": state, "params": tf.ones([168]), "sequence_lengths": [1] * 8}
            masked = tf.raw_ops.CudnnRNNV3(input=tf.stack([x, x]), rnn_mode="gru", **given)
            with pytest.raises(AuditError, match="Session cannot be rewritten"):
                v1.Session().run(masked[0], {x: KERNEL})


def check_enabling_again_keeps_no_memory():
    def megabytes():
        with open("/proc/self/statm") as pages:  # noqa: PTH123
            return int(pages.read().split()[1]) / 256

    enable_rewrites().disable()
    before = megabytes()
    for _ in range(40):
        enable_rewrites().disable()
    assert megabytes() - before < 8  # a leak of the kernel registry would be 23

"""The stand-in's kernels are done when a call returns, so these tests see the wait by what is read back."""

import json

import pytest

from tests.standin import StandIn


def what_is_read():
    import tensorflow as tf

    from placement_audit.measure.graph_jobs import wait_for

    with tf.device("CPU"):
        on_cpu = tf.ones(1)
    large, small, empty = (tf.exp(tf.ones(size)) for size in (3, 2, 0))
    sizes, numpy = [], type(small).numpy
    type(small).numpy = lambda tensor: sizes.append(len(numpy(tensor)))
    wait_for([on_cpu, large, small, empty], lambda: large)
    wait_for([on_cpu, empty], lambda: large)
    print(json.dumps(sizes))


@pytest.mark.tensorflow
@pytest.mark.standin
@pytest.mark.once
def test_the_smallest_output_on_the_gpu_is_read_back_or_else_the_spare():
    assert json.loads(StandIn().run(f"import {__name__} as cases; cases.what_is_read()")) == [2, 3]

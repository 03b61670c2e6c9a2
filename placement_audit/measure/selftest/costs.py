"""Measure the constants of the cost model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from placement_audit.compat.lazy import Tensor, tf
from placement_audit.graph.cost import Costs
from placement_audit.measure.graph_jobs import sample_times
from placement_audit.measure.selftest.session import gpu_device, grappler_options

_CPU = "/device:CPU:0"
_SAMPLING_SECONDS = 0.15
_LAUNCHES = 500
_LARGE = 1 << 22  # float32 elements: 16 MB
_MATRIX_SIZES = (512, 1024, 2048, 4096)
_LONG_ENOUGH_SECONDS = 0.02  # for a product, beside which a call's own time no longer matters
_MIN_SHARE = 0.01  # of a call's time: the least that a part can be measured as, when noise exceeds it


def measure() -> Costs:
    """In the child. Each figure is the difference between two graphs, so that the time of a call itself drops out."""
    gpu = gpu_device()
    with grappler_options({"disable_meta_optimizer": True}):  # run the ops as they are written
        latency = _crossing_seconds(gpu, 4, pairs=20)
        return Costs(
            gpu_flops=_flops(gpu),
            cpu_flops=_flops(_CPU),
            gpu_bandwidth=_bandwidth(gpu),
            cpu_bandwidth=_bandwidth(_CPU),
            gpu_launch=_launch(gpu),
            cpu_launch=_launch(_CPU),
            crossing_latency=latency,
            crossing_bandwidth=4 * _LARGE / _excess(_crossing_seconds(gpu, _LARGE, pairs=3), latency),
            measured=True,
        )


def _seconds(function: Callable[[Tensor], Tensor], device: str, shape: Sequence[int], last: str | None = None) -> float:
    """The least time of a function of ones on `device`, until one number of its result, on `last`, is read back."""

    def first_number(x: Tensor) -> Tensor:
        result = function(x)
        with tf.device(last or device):
            return result[(0,) * len(shape)]

    # Other work on the machine only ever adds time, and a difference of two medians would keep that noise.
    with tf.device(device):
        x = tf.ones(shape)
        graph = tf.function(first_number, autograph=False).get_concrete_function(x)
        return min(sample_times(lambda: graph(x).numpy(), _SAMPLING_SECONDS))


def _chain_seconds(devices: Sequence[str], size: int) -> float:
    """The time of one elementwise op on each of the devices in turn."""

    def step(x: Tensor, device: str) -> Tensor:
        with tf.device(device):
            return tf.negative(x)

    return _seconds(lambda x: functools.reduce(step, devices, x), devices[0], [size], devices[-1])


def _excess(longer: float, shorter: float) -> float:
    return max(longer - shorter, _MIN_SHARE * longer)


def _launch(device: str) -> float:
    return _excess(_chain_seconds([device] * (1 + _LAUNCHES), 4), _chain_seconds([device], 4)) / _LAUNCHES


def _bandwidth(device: str) -> float:
    passes = 8
    seconds = _excess(_chain_seconds([device] * (1 + passes), _LARGE), _chain_seconds([device], _LARGE))
    return passes * 2 * 4 * _LARGE / seconds


def _crossing_seconds(gpu: str, size: int, pairs: int) -> float:
    """The time of one crossing: the same ops, alternating between the devices and sorted by device."""
    alternating = _chain_seconds([gpu, _CPU] * pairs, size)
    return _excess(alternating, _chain_seconds([gpu] * pairs + [_CPU] * pairs, size)) / (2 * pairs - 2)


def _flops(device: str) -> float:
    for size in _MATRIX_SIZES:
        seconds = _seconds(lambda x: tf.matmul(x, x), device, [size, size])
        if seconds >= _LONG_ENOUGH_SECONDS:
            break
    return 2 * size**3 / _excess(seconds, _seconds(lambda x: tf.matmul(x, x), device, [2, 2]))

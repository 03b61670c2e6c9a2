"""What work costs on each Apple chip, fitted to published timings by `python -m tools.cost_fit.fit`."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from placement_audit.graph.cost import Costs

_NAME = re.compile(r"\bM(?P<generation>[1-9]\d?)(?: (?P<tier>Pro|Max|Ultra))?\b")
_GPU_DOUBLINGS = {"Pro": 1, "Max": 2, "Ultra": 3}  # of the base chip's cores, roughly
_CPU_DOUBLINGS = {"Pro": 1, "Max": 1, "Ultra": 2}  # the same for the fast cores
_BASE_GENERATION = 2  # in the middle of those that were timed
_NEWEST_TIMED = 4  # a later chip is taken to be as fast


class MacFit(NamedTuple):
    """The constants of a base M2, as `Costs` explains them, and how other chips differ from it."""

    gpu_flops: float
    gpu_bandwidth: float
    gpu_launch: float
    cpu_flops: float
    cpu_bandwidth: float
    cpu_launch: float
    crossing_latency: float
    gpu_doubling: float  # how many times as fast twice the GPU's cores are
    cpu_doubling: float
    gpu_generation: float  # how many times as fast the next generation's GPU is
    cpu_generation: float  # the same for its CPU, which also does the launching

    def costs(self, chip: str) -> Costs:
        """For a name such as "Apple M3 Pro". Any other stands for the base chip."""
        found = _NAME.search(chip)
        newer = (min(int(found["generation"]), _NEWEST_TIMED) - _BASE_GENERATION) if found else 0
        tier = found["tier"] if found else ""
        core = self.cpu_generation**newer
        gpu = self.gpu_generation**newer * self.gpu_doubling ** _GPU_DOUBLINGS.get(tier, 0)
        cpu = core * self.cpu_doubling ** _CPU_DOUBLINGS.get(tier, 0)
        return Costs(
            gpu_flops=self.gpu_flops * gpu,
            cpu_flops=self.cpu_flops * cpu,
            gpu_bandwidth=self.gpu_bandwidth * gpu,
            cpu_bandwidth=self.cpu_bandwidth * cpu,
            gpu_launch=self.gpu_launch / core,
            cpu_launch=self.cpu_launch / core,
            crossing_latency=self.crossing_latency / core,
            crossing_bandwidth=1e10,  # assumed, as one thread's copy: the memory is shared, but TensorFlow copies
        )


FITTED = MacFit(
    gpu_flops=2.5e12,
    gpu_bandwidth=7.04e10,
    gpu_launch=6.05e-5,
    cpu_flops=4.59e11,
    cpu_bandwidth=4.69e10,
    cpu_launch=9.76e-7,
    crossing_latency=1.89e-4,
    gpu_doubling=1.97,
    cpu_doubling=1.44,
    gpu_generation=1.15,
    cpu_generation=1.19,
)


costs_of = functools.lru_cache(maxsize=32)(FITTED.costs)


def apple_chip(processor: str) -> str | None:
    """A processor's name, if it is that of an Apple chip."""
    return processor if processor.startswith("Apple M") else None

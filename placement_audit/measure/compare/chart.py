"""Where a comparison's timings lie on its chart, in pixels. Both axes are logarithmic."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

_LABEL_HEIGHT = 14
_MAX_TICKS = 8


class Chart:
    """It is given the quartiles of each device's time, by batch size."""

    width, height = 520, 250
    left, right, top, bottom = 64, 468, 12, 208

    def __init__(self, cpu: Mapping[int, Sequence[float]], gpu: Mapping[int, Sequence[float]]) -> None:
        self.series, sizes = {"CPU": cpu, "GPU": gpu}, list(cpu)
        times = [time for spread in (*cpu.values(), *gpu.values()) for time in spread]
        self.y_ticks = _round_numbers(min(times), max(times))
        self.x = _scale(sizes[0], sizes[-1], self.left + 20, self.right - 20)
        self.y = _scale(self.y_ticks[0], self.y_ticks[-1], self.bottom, self.top)
        self.x_ticks = [sizes[0]]
        for size in sizes:
            if self.x(size) - self.x(self.x_ticks[-1]) > (self.right - self.left) / (_MAX_TICKS + 1):
                self.x_ticks.append(size)
        # Where the lines end close together, their labels part.
        cpu_end, gpu_end = (self.y(median) for _, median, _ in (cpu[sizes[-1]], gpu[sizes[-1]]))
        push = math.copysign(max(_LABEL_HEIGHT - abs(gpu_end - cpu_end), 0) / 2, gpu_end - cpu_end)
        self.label_y = {"CPU": cpu_end - push, "GPU": gpu_end + push}


def _round_numbers(least: float, most: float) -> list[float]:
    """Numbers such as 0.5, 1, 2 and 5 that enclose a range."""
    decades = range(math.floor(math.log10(least)) - 1, math.ceil(math.log10(most)) + 2)
    for factors in ((1, 2, 5), (1,)):
        ladder = [factor * 10.0**decade for decade in decades for factor in factors]
        first, last = max(mark for mark in ladder if mark < least), min(mark for mark in ladder if mark > most)
        marks = [mark for mark in ladder if first <= mark <= last]
        if len(marks) <= _MAX_TICKS:
            break
    return marks


def _scale(least: float, most: float, start: float, end: float) -> Callable[[float], float]:
    span = math.log(most / least)
    return lambda value: round(start + (end - start) * (math.log(value / least) / span if span else 0.5), 1)

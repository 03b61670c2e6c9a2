"""What `compare` returns, and what that comes to. Importing this loads neither TensorFlow nor pandas."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from placement_audit.report import html
from placement_audit.report.advice import HIDE_GPU
from placement_audit.report.formats import text
from placement_audit.report.formats.text import Line, Section, Table
from placement_audit.report.model import ShownAsText
from placement_audit.support.iterables import unique
from placement_audit.version import __version__

if TYPE_CHECKING:
    import pandas

MIN_SPEEDUP = 1.1  # a smaller gain is within what two runs differ by
MAX_ROWS = 8  # of the layers that diverge, in the short form
MAX_FOLDED_ROWS = 500


class Difference(NamedTuple):
    """A layer's largest relative errors; None where it has nothing of that kind."""

    layer: str
    kind: str
    output: float | None
    gradient: float | None
    agrees: bool


class Divergence(NamedTuple):
    layer: str
    of: Literal["output", "gradient", "update"]
    error: float


class Spread(NamedTuple):
    """The quartiles of a step's time, in milliseconds."""

    low: float
    median: float
    high: float

    def __str__(self) -> str:
        low, median, high = (f"{time:,.0f}" if time >= 100 else f"{time:.3g}" for time in self)
        return f"{median} ({low} to {high})"


class Timing(NamedTuple):
    batch_size: int
    cpu: Spread
    gpu: Spread

    @property
    def speedup(self) -> float:
        return self.cpu.median / self.gpu.median

    @property
    def faster(self) -> Literal["GPU", "CPU", "neither"]:
        if self.speedup >= MIN_SPEEDUP and self.gpu.high < self.cpu.low:
            return "GPU"
        return "CPU" if self.speedup <= 1 / MIN_SPEEDUP and self.cpu.high < self.gpu.low else "neither"


class DefectMatch(NamedTuple):
    """A known defect that would explain a divergence or a failure, and what came of trying its fixes."""

    name: str
    title: str
    failed_fixes: tuple[str, ...] = ()  # their titles
    fix: str | None = None  # the title of the one with which the GPU agreed with the CPU
    snippet: str = ""


@dataclass(frozen=True, repr=False)
class Comparison(ShownAsText):
    """One model on this machine's CPU and GPU."""

    subject: str
    target: str
    divergence: Divergence | None = None  # where the numbers first differ
    failure: str | None = None  # TensorFlow's error, if the model or its step does not run on the GPU
    difference_records: tuple[Difference, ...] = ()
    timing_records: tuple[Timing, ...] = ()
    unchecked: tuple[str, ...] = ()
    defect: DefectMatch | None = None
    rewritten: bool = False  # the GPU ran the model with its ops rewritten
    diverges_at: int | None = None  # the batch size, where only the model's own step diverges

    @property
    def agrees(self) -> bool:
        """Whether the model runs on the GPU, and gives the CPU's outputs, gradients and updates."""
        return self.divergence is None and self.failure is None

    @property
    def use_gpu_from(self) -> int | None:
        """The batch size from which on the GPU is right and clearly faster; None to stay on the CPU."""
        threshold = None
        for timing in self.timing_records if self.agrees else ():
            threshold = (threshold or timing.batch_size) if timing.faster == "GPU" else None
        return threshold

    @property
    def advice(self) -> str:
        """The answer in a sentence or two, then the code for the CPU where that may be wanted."""
        return "\n".join(filter(None, _advice(self)))

    @cached_property
    def differences(self) -> pandas.DataFrame:
        """One row for each layer, in the order of the forward pass."""
        import pandas

        frame = pandas.DataFrame(self.difference_records, columns=list(Difference._fields))
        return frame.astype({"output": float, "gradient": float, "agrees": bool})

    @cached_property
    def timings(self) -> pandas.DataFrame:
        """One row for each batch size: a step's median time in milliseconds, between its quartiles."""
        import pandas

        times = [f"{device}{part}_ms" for device in ("cpu", "gpu") for part in ("_low", "", "_high")]
        rows = [(each.batch_size, *each.cpu, *each.gpu, each.speedup, each.faster) for each in self.timing_records]
        return pandas.DataFrame(rows, columns=["batch_size", *times, "speedup", "faster"])

    def noting(self, *unchecked: str) -> Comparison:
        return replace(self, unchecked=unique(self.unchecked + unchecked))

    def to_json(self) -> str:
        timings = [
            {"batch_size": row.batch_size, "cpu_ms": _fields(row.cpu), "gpu_ms": _fields(row.gpu), "faster": row.faster}
            for row in self.timing_records
        ]
        document = {
            "format": "placement-audit-comparison",
            "version": 1,
            "written_by": __version__,
            **{name: getattr(self, name) for name in ("subject", "target", "agrees", "use_gpu_from", "advice")},
            "divergence": _fields(self.divergence),
            "failure": self.failure,
            "differences": list(map(_fields, self.difference_records)),
            "timings": timings,
            "unchecked": self.unchecked,
        }
        optional = {"defect": _fields(self.defect), "rewritten": self.rewritten, "diverges_at": self.diverges_at}
        document.update((key, value) for key, value in optional.items() if value)
        return json.dumps(document, indent=1, allow_nan=False)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """The notebook's view as a page that stands alone. With `path`, it is also written there."""
        return html.page(_title(self), self._repr_html_(), path)

    def _repr_html_(self) -> str:
        return html.fragment(
            "comparison.html",
            comparison=self,
            title=_title(self),
            advice=_advice(self),
            sections=_measurements(self, verbose=False),
            layers=_difference_table(self.difference_records[:MAX_FOLDED_ROWS]),
            chart=Chart(self.timing_records) if self.timing_records else None,
        )

    def __str__(self) -> str:
        return text.for_stdout(lines(self, verbose=False))

    def __repr__(self) -> str:
        return f"<Comparison {'agrees' if self.agrees else 'disagrees'}: {self.subject} on {self.target}>"


def _fields(record: Any) -> dict[str, Any] | None:
    """JSON has no infinity."""
    return record and {name: "inf" if value == math.inf else value for name, value in record._asdict().items()}


def lines(found: Comparison, *, verbose: bool) -> Iterator[Line]:
    answer, snippet = _advice(found)
    sections = (
        *_measurements(found, verbose=verbose),
        *(Section("Unchecked", item, style="dim", continues=at > 0) for at, item in enumerate(found.unchecked)),
        Section("Advice", answer, code=snippet, style="green" if found.agrees else "red"),
    )
    return text.section_lines(_title(found), sections)


def _title(found: Comparison) -> str:
    return f"{found.subject}, CPU against {'GPU with rewrites' if found.rewritten else 'GPU'} on {found.target}"


def _advice(found: Comparison) -> tuple[str, str]:
    """The answer, and its snippet."""
    timings, threshold = found.timing_records, found.use_gpu_from
    if (defect := found.defect) and defect.fix:
        trouble = "gives other numbers" if found.divergence else "fails"
        answer = f"The GPU {trouble} because of {defect.name}. It agreed with the CPU after this change: {defect.fix}."
        return answer, defect.snippet
    if found.divergence:
        return _stay_on_cpu(f'the GPU gives other numbers, first in layer "{found.divergence.layer}"')
    if found.failure:
        return _stay_on_cpu(f"the model fails on the GPU ({found.failure}). audit() gives the cause and the fix")
    if not timings:
        return "The numbers agree, but the speed could not be measured.", ""
    last = timings[-1]
    at_largest = f"at batch size {last.batch_size:,}"
    if threshold is None:
        gain = f"it is {1 / last.speedup:.1f} times as fast" if last.faster == "CPU" else ""
        return _stay_on_cpu(f"{gain or 'the GPU is not clearly faster'} {at_largest}, the largest measured")
    answer = f"Use the GPU from batch size {threshold:,} on: it is {last.speedup:.1f} times as fast {at_largest}."
    if threshold == timings[0].batch_size:
        return answer, ""
    return f"{answer} For smaller batches, hide it:", HIDE_GPU.snippet


def _stay_on_cpu(reason: str) -> tuple[str, str]:
    return f"Stay on the CPU: {reason}.", HIDE_GPU.snippet


def _measurements(found: Comparison, *, verbose: bool) -> Iterator[Section]:
    summary, diverging = _numbers(found)
    yield Section("Numbers", summary, _difference_table(found.difference_records if verbose else diverging[:MAX_ROWS]))
    if defect := found.defect:
        match = f"This {'is' if defect.fix else 'looks like'} the known defect {defect.name}. {defect.title}."
        in_vain = f" What did not help: {'; '.join(defect.failed_fixes)}." if defect.failed_fixes else ""
        yield Section("Cause", match + in_vain, continues=True)
    if rows := found.timing_records:
        body = [(f"{row.batch_size:,}", str(row.cpu), str(row.gpu), f"{row.speedup:.2f}", row.faster) for row in rows]
        table = Table(("batch size", "CPU", "GPU", "speedup", "faster"), body, words=0)
        yield Section("Speed", "milliseconds a step, as median (quartiles)", table)


def _numbers(found: Comparison) -> tuple[str, list[Difference]]:
    """What the outputs and gradients showed; and the first layer to diverge, with those that it spoils."""
    rows, divergence = found.difference_records, found.divergence
    if not rows:
        return "Nothing could be compared.", []
    if divergence is None:
        what = "Outputs and gradients" if any(row.gradient is not None for row in rows) else "Outputs"
        worst = max(error or 0.0 for row in rows for error in (row.output, row.gradient))
        return f"{what} agree in every layer; the largest relative error is {_error(worst)}.", []
    size = "in its shape or NaNs" if math.isinf(divergence.error) else f"by {divergence.error:.1%}"
    what = f'the {divergence.of} of layer "{divergence.layer}"'
    if batch := found.diverges_at:
        return f"The layers agree on a few samples, but in a step on {batch:,}, {what} diverges {size}.", []
    in_order = rows if divergence.of == "output" else rows[::-1]
    spoiled = in_order[[row.layer for row in in_order].index(divergence.layer) :]
    return f"The first to diverge is {what} ({spoiled[0].kind}), {size}.", [row for row in spoiled if not row.agrees]


def _difference_table(rows: Sequence[Difference]) -> Table:
    body = [(r.layer, r.kind, _error(r.output), _error(r.gradient), "yes" if r.agrees else "no") for r in rows]
    return Table(("layer", "class", "output error", "gradient error", "agrees"), body, words=2)


def _error(error: float | None) -> str:
    if error is None:
        return "-"
    return "unbounded" if math.isinf(error) else f"{error:.2g}"


_LABEL_HEIGHT = 14
_MAX_TICKS = 8


class Chart:
    """Where the timings lie on the chart, in pixels. Both axes are logarithmic."""

    width, height = 520, 250
    left, right, top, bottom = 64, 468, 12, 208

    def __init__(self, timings: Sequence[Timing]) -> None:
        sizes = [row.batch_size for row in timings]
        self.series = {
            "CPU": {row.batch_size: row.cpu for row in timings},
            "GPU": {row.batch_size: row.gpu for row in timings},
        }
        times = [time for row in timings for time in (*row.cpu, *row.gpu)]
        self.y_ticks = _round_numbers(min(times), max(times))
        self.x = _scale(sizes[0], sizes[-1], self.left + 20, self.right - 20)
        self.y = _scale(self.y_ticks[0], self.y_ticks[-1], self.bottom, self.top)
        self.x_ticks = [sizes[0]]
        for size in sizes:
            if self.x(size) - self.x(self.x_ticks[-1]) > (self.right - self.left) / (_MAX_TICKS + 1):
                self.x_ticks.append(size)
        # Where the lines end close together, their labels part.
        cpu_end, gpu_end = self.y(timings[-1].cpu.median), self.y(timings[-1].gpu.median)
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

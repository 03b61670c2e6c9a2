"""The training loss of each epoch in a log, and whether it keeps rising."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from itertools import combinations
from statistics import median

from placement_audit.codes import Cause
from placement_audit.report import advice
from placement_audit.report.model import Finding, Rank, Suggestion
from placement_audit.targets.defects.graph_pass import LOST_RELU
from placement_audit.troubleshoot.logs.platform import Platform

HEADINGS = frozenset(word + mark for word in (b"Epoch", b"epoch") for mark in (b" ", b":", b"=", b"["))
_EPOCH = re.compile(rb"poch(?<=[Ee]poch)[ :=\[]{1,3}(\d{1,7})")
# Not "val_loss", nor one part of the loss, such as "kl_loss"; the "m" ends a colour.
_LOSS = re.compile(
    rb"(?:[Tt]rain(?:ing)?[ _]|(?<![A-Za-ln-z_])(?<![Vv]al )(?<![Vv]alid )(?<!dation )(?<![Tt]est ))"
    rb"[Ll]oss(?: ?[:=] {0,3}| )(-?\d+\.\d+(?:e[+-]?\d+)?|nan|inf)"
)
_LAST_LINES = 1_000  # bytes before the next epoch's heading, in which an epoch's final loss is looked for
_MAX_EPOCHS = 20_000

_MIN_EPOCHS = 5  # from the lowest loss on
_MIN_RISING_PAIRS = 0.85  # of all pairs of those epochs; noise gives a half
_MIN_GROWTH = 1.5  # of the last epochs' loss, over the lowest
_MIN_SHARE_OF_FIRST = 0.1  # a loss that has all but vanished may double, and it means nothing
_MAX_COMPARED = 60

CHECK = Suggestion(
    "find the layers that lose their ReLU, and any other wrong numbers",
    "placement-audit check train.py",
    id="check",
    rank=Rank.FIRST,
)


class LossCurve:
    """Takes a log in blocks of whole lines. Only the ends of the epochs are parsed, so a long log stays cheap."""

    def __init__(self) -> None:
        self._runs: list[dict[int, float]] = []
        self._epoch: int | None = None
        self._headings = 0

    @property
    def has_started(self) -> bool:
        return self._epoch is not None

    def read(self, block: bytes) -> None:
        if self._headings > _MAX_EPOCHS:
            return
        start = 0
        for heading in _EPOCH.finditer(block):
            self._take(block, start, heading.start())
            start, epoch = heading.end(), int(heading[1])
            if self._epoch is None or epoch < self._epoch:
                self._runs.append({})
            self._epoch = epoch
            self._headings += 1
        self._take(block, start, len(block))

    def _take(self, block: bytes, start: int, end: int) -> None:
        # Other output may follow an epoch's last line, so the search starts from the last mention of a loss.
        last = block.rfind(b"oss", start, end) if self._epoch is not None else -1
        found = _LOSS.findall(block, max(start, last - _LAST_LINES), min(end, last + 40)) if last >= 0 else ()
        if found and self._epoch is not None:
            self._runs[-1][self._epoch] = float(found[-1])

    def outcomes(self, platform: Platform) -> Iterator[Finding | str]:
        """A finding, or a sentence that rules out "clean"."""
        if not platform.may_be_a_mac:
            return
        for run in self._runs:
            finite = {epoch: loss for epoch, loss in run.items() if math.isfinite(loss)}
            epochs, losses = list(finite), list(finite.values())
            if (at := _start_of_rise(losses)) is not None:
                yield _rise(
                    f"from {losses[at]:g} in epoch {epochs[at]} to {losses[-1]:g} in epoch {epochs[-1]}", platform
                )
                return
        if platform.is_metal and any(not math.isfinite(loss) for run in self._runs for loss in run.values()):
            yield (
                "The loss stops being a finite number. If it does not with the GPU hidden, `placement-audit compare` "
                "finds the layer that differs."
            )


def _start_of_rise(losses: Sequence[float]) -> int | None:
    """Where the loss is lowest, if it climbs steadily and far from there, and stays high."""
    if len(losses) < _MIN_EPOCHS or min(losses) <= 0:  # ratios mean nothing for a loss that can be negative
        return None
    # The very last figure may be that of an evaluation after the training.
    at = losses.index(min(losses[:-1]))
    after = losses[at:]
    if len(after) < _MIN_EPOCHS:
        return None
    pairs = list(combinations(after[:: math.ceil(len(after) / _MAX_COMPARED)], 2))
    is_steady = sum(earlier < later for earlier, later in pairs) >= _MIN_RISING_PAIRS * len(pairs)
    end = median(after[-3:])
    is_far = end >= _MIN_GROWTH * after[0] and end - after[0] >= _MIN_SHARE_OF_FIRST * losses[0]
    return at if is_steady and is_far else None


def _rise(span: str, platform: Platform) -> Finding | str:
    plugin = platform.plugin
    has_gpu = platform.announced_gpu or "Pluginoptimizerfordevice" in platform.text
    if not (platform.is_metal or (platform.is_mac and has_gpu)) or (plugin and plugin not in LOST_RELU.plugins):
        cause = "" if plugin else " On a Mac's GPU, a likely cause is a lost ReLU, which `placement-audit check` finds."
        return f"The training loss keeps rising, {span}.{cause}"
    return Finding(
        "known-defect",
        f"The training loss keeps rising on Metal, {span}",
        notes=(
            f"a likely cause: {LOST_RELU.title[0].lower()}{LOST_RELU.title[1:]}, as in Dense(activation='relu')",
            "reported in public: https://github.com/tensorflow/tensorflow/issues/62361",
            "too high a learning rate does the same, but on the CPU too",
        ),
        suggestions=(CHECK, *map(advice.for_fix, LOST_RELU.fixes_for(plugin)[:2]), advice.HIDE_GPU),
        consequence="wrong-numbers",
        cause=Cause("rising-loss", (LOST_RELU.name,)),
        certain=False,
    )

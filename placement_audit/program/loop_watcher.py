"""Decide, turn by turn, whether a loop of the program goes on. Instrumented code calls this."""

from __future__ import annotations

import builtins
import contextlib
import enum
import operator
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any, NoReturn

from placement_audit.compat.frames import callers
from placement_audit.program.loop_instrumentation import RUNTIME, CodeIndex, InstrumentedCall, ModelCalls, Unreached
from placement_audit.support import phrases

_frame_above = sys._getframe  # noqa: SLF001 (the public ways are too slow for every loop)
_CALLED_BY_KERAS = "callback"  # the key of a call that has run, and is in none of the user's files

MIN_IDLE_TURNS = 3  # in a row, that only repeat steps, before a loop is left
# A loop that is short, or that holds a model call which has not run, is given this much more.
MAX_EXTRA_TURNS = 256
MAX_EXTRA_SECONDS = 5.0
MAX_SHORT_LOOP = 128
MAX_REBUILDING_TURNS = 32  # in a row, that make a known step anew
# A loop inside a library cannot be left, so it ends the audit once it has passed both of these.
MAX_UNWATCHED_REPEATS = 100
MAX_UNWATCHED_SECONDS = 10.0


class Novelty(enum.IntEnum):
    NONE = 0
    REPEATED = 1  # the same object ran the same step
    REBUILT = 2  # a new object, or one compiled again, ran a known step: the next turn may build another
    NEW = 3


@dataclass
class _Spent:
    """What one loop in the source has used since its last new step, however often it was entered."""

    turns: int = 0
    seconds: float = 0.0
    rebuilding_turns: int = 0


@dataclass
class _Loop:
    site: str  # its "path:line"
    length: int | None
    turn_began: float
    novelty: Novelty = Novelty.NONE  # of this turn
    idle_turns: int = 0
    model_calls: ModelCalls | None = None


class LoopWatcher:
    def __init__(self, stop: Callable[[str], NoReturn], note: Callable[[str], None]) -> None:
        self.index = CodeIndex()
        self.is_model: Callable[[Any], bool] = lambda value: False  # set once TensorFlow is there
        self.has_left_a_loop = False
        self._stop = stop
        self._note = note
        self._ran = {_CALLED_BY_KERAS}
        self.ran = self._ran.add
        self._running: dict[int, list[_Loop]] = {}  # by id of the frame
        self._spent: dict[str, _Spent] = defaultdict(_Spent)
        self._unreached: dict[Unreached, str] = {}  # with what was left
        self._unwatched = 0, 0.0  # repeats since a loop last had its say, and the time of the first
        vars(builtins)[RUNTIME] = self

    def turns(self, site: str, iterable: Iterable[Any]) -> Iterator[Any]:
        """The items of a `for` loop, for as long as it goes on."""
        length = _length(iterable)
        with self._entered(site, id(_frame_above(1)), length) as loop:
            for item in iterable:
                if loop.novelty and not self._goes_on(loop, _frame_above(1)):
                    return
                yield item

    def loop(self, site: str) -> contextlib.AbstractContextManager[object]:
        """Around a `while` loop."""
        return self._entered(site, id(_frame_above(1)), None)

    def goes_on(self, site: str) -> bool:
        frame = _frame_above(1)
        loop = next(loop for loop in reversed(self._running[id(frame)]) if loop.site == site)
        return not loop.novelty or self._goes_on(loop, frame)

    def saw_step(self, novelty: Novelty) -> None:
        """Tell the loops that this thread is in."""
        for frame in callers():
            for loop in self._running.get(id(frame), ()):
                loop.novelty = max(loop.novelty, novelty)
        repeats, since = self._unwatched
        now = time.monotonic()
        self._unwatched = (0, now) if novelty == Novelty.NEW else (repeats + 1, since if repeats else now)
        if repeats > MAX_UNWATCHED_REPEATS and now - since > MAX_UNWATCHED_SECONDS and novelty != Novelty.NEW:
            self._stop("repeats its steps in a loop that cannot be left")

    def skipped_calls_of(self, callback: object, hooks: Mapping[str, object]) -> None:
        """Take note that a whole `fit` would have called these functions more often."""
        if hooks:
            variables = {name: value for frame in callers() for name, value in frame.f_globals.items()}
            model_calls = ModelCalls(self.index, {**variables, **hooks, "self": callback}, self.is_model)
            calls = [InstrumentedCall(_CALLED_BY_KERAS, "", (name,)) for name in hooks]
            unreached = model_calls.unreached(calls, self._ran, set())
            self._unreached.update(dict.fromkeys(unreached, "the rest of `fit` was skipped"))

    def note_unreached(self) -> None:
        """At the end, name each place that may hold a step which was never seen."""
        missed = {
            found.shown.source: what for found, what in self._unreached.items() if found.needed.key not in self._ran
        }
        for source, what in missed.items():
            self._note(f"The model call at {phrases.place(source)} never ran before {what}.")

    @contextlib.contextmanager
    def _entered(self, site: str, frame: int, length: int | None) -> Iterator[_Loop]:
        loop = _Loop(site, length, time.monotonic())
        loops = self._running.setdefault(frame, [])
        loops.append(loop)
        try:
            yield loop
        finally:
            loops[:] = [other for other in loops if other is not loop]
            if not loops and self._running.get(frame) is loops:
                del self._running[frame]

    def _goes_on(self, loop: _Loop, frame: FrameType) -> bool:
        novelty, loop.novelty = loop.novelty, Novelty.NONE
        began, loop.turn_began = loop.turn_began, time.monotonic()
        self._unwatched = 0, 0.0
        spent = self._spent[loop.site]
        loop.idle_turns = loop.idle_turns + 1 if novelty == Novelty.REPEATED else 0
        if novelty == Novelty.NEW:
            del self._spent[loop.site]
            return True
        where = phrases.place(loop.site)
        if novelty == Novelty.REBUILT:
            spent.rebuilding_turns += 1
            if spent.rebuilding_turns < MAX_REBUILDING_TURNS:
                return True
            self._note(f"The loop at {where} was left while it still made new models or functions.")
            self.has_left_a_loop = True
            return False
        spent.turns += 1
        spent.seconds += loop.turn_began - began
        if loop.idle_turns < MIN_IDLE_TURNS:
            return True
        calls = self.index.calls_in(loop.site)
        if loop.model_calls is None:
            loop.model_calls = ModelCalls(self.index, {**frame.f_globals, **frame.f_locals}, self.is_model)
        unreached = list(loop.model_calls.unreached(calls, self._ran, set()))
        is_short = loop.length is not None and loop.length <= MAX_SHORT_LOOP
        if (unreached or is_short) and spent.turns < MAX_EXTRA_TURNS and spent.seconds < MAX_EXTRA_SECONDS:
            return True
        if not calls:
            self._note(f"The loop at {where} was left in a worker that cannot read its code.")
        self._unreached.update(dict.fromkeys(unreached, f"the loop at {where} was left"))
        self.has_left_a_loop = True
        return False


def _length(iterable: Any) -> int | None:
    """The length of a built-in sequence, also inside `enumerate`, `zip` or a progress bar.

    Other objects are not asked, since that could have effects.
    """
    if type(iterable) in (enumerate, zip):
        return next(filter(None, map(_length, iterable.__reduce__()[1])), None)
    if type(iterable).__module__.startswith("tqdm"):
        return _length(iterable.iterable)
    try:
        return operator.length_hint(iterable) or None if type(iterable).__module__ in ("builtins", "numpy") else None
    except OverflowError:
        return None

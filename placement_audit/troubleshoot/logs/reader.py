"""Read a log piece by piece, in flat memory.

A long log is nearly all repetition. Each block is first reduced to the shapes of its lines (the lines without their
digits), which takes no Python loop; only a block with something new in it is read closely.
"""

from __future__ import annotations

import io
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence, Set
from functools import cached_property
from typing import TYPE_CHECKING, Any

from placement_audit.compat.lazy import np
from placement_audit.report.model import Report
from placement_audit.targets import Target
from placement_audit.troubleshoot.logs import causes, crashes, installers, messages
from placement_audit.troubleshoot.logs.diagnosis import diagnosis
from placement_audit.troubleshoot.logs.loss_curve import HEADINGS, LossCurve
from placement_audit.troubleshoot.logs.normalize import WhitespaceFreeText, clean
from placement_audit.troubleshoot.logs.placement_log import Placement, PlacementLog

if TYPE_CHECKING:
    from numpy.typing import NDArray

_WORD = 4
_START = 6  # bytes by which a phrase is told; shorter ones are searched for one by one
_TABLE_BITS = 18
_MULTIPLIERS = {4: 0x9E3779B1, 8: 0x9E3779B97F4B << 16}  # by width. The zero bytes push all but `_START` bytes out
_MAX_PLAIN_BYTES = 1 << 19  # up to here, a search for each phrase costs less than importing NumPy
_MIN_HASHED_BYTES = 1 << 11


class PhraseSearch:
    """Finds which of many phrases occur in a long run of bytes, in one pass.

    NumPy narrows the places down twice, by hashes: to the aligned 4-byte words that could lie in a phrase's first seven
    bytes, and then to the places before those where its first six bytes could be. Python looks at the rest.
    """

    def __init__(self, phrases: Iterable[bytes]) -> None:
        self._phrases = set(phrases)
        self._too_short = {phrase for phrase in self._phrases if len(phrase) < _START}
        self._by_start: dict[bytes, tuple[bytes, ...]] = defaultdict(tuple)
        for phrase in self._phrases - self._too_short:
            self._by_start[phrase[:_START]] += (phrase,)
        self._searched = 0

    def found_in(self, data: bytes) -> set[bytes]:
        self._searched += len(data)
        if self._searched <= _MAX_PLAIN_BYTES or len(data) < _MIN_HASHED_BYTES:
            return {phrase for phrase in self._phrases if phrase in data}
        word_table, start_table = self._tables
        padded = b"".join((bytes(_WORD), data, bytes(2 * _WORD)))
        words = np.frombuffer(padded, "<u4", len(data) // _WORD + 1, offset=_WORD)
        places = (_marked(word_table, words)[:, None] * _WORD + np.arange(1, _WORD + 1)).ravel()
        at_each_byte: NDArray[np.uint64] = np.ndarray((len(data) + _WORD + 1,), "<u8", padded, strides=(1,))
        found = {phrase for phrase in self._too_short if phrase in data}
        for place in (places[_marked(start_table, at_each_byte[places])] - _WORD).tolist():
            alike = self._by_start.get(data[place : place + _START], ())
            if data.startswith(alike, place):
                found.update(phrase for phrase in alike if data.startswith(phrase, place))
        return found

    @cached_property
    def _tables(self) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        hashed = self._phrases - self._too_short
        parts = {phrase[offset : offset + _WORD] for phrase in hashed for offset in range(_WORD)}
        whole = [part for part in parts if len(part) == _WORD]
        with_any_ending = [part + bytes([last]) for part in parts if len(part) < _WORD for last in range(256)]
        starts = [start.ljust(8, b"\0") for start in self._by_start]
        return _table(whole + with_any_ending, "<u4"), _table(starts, "<u8")


def _table(keys: list[bytes], dtype: str) -> NDArray[np.bool_]:
    table = np.zeros(1 << _TABLE_BITS, bool)
    table[_hashes(np.frombuffer(b"".join(keys), dtype))] = True
    return table


def _marked(table: NDArray[np.bool_], words: NDArray[Any]) -> NDArray[np.intp]:
    return table.take(_hashes(words), mode="wrap").nonzero()[0]


def _hashes(words: NDArray[Any]) -> NDArray[Any]:
    hashes: NDArray[Any] = words * words.dtype.type(_MULTIPLIERS[words.itemsize])
    hashes >>= words.dtype.type(8 * words.itemsize - _TABLE_BITS)
    return hashes.view(f"i{words.itemsize}")


MAX_BYTES = 4 << 20
_HEAD = 1 << 18  # any paste fits, so none depends on the phrases below being intact
_TAIL = 1 << 16
_BEFORE = 1 << 14  # room for a traceback
_AFTER = 1 << 15
_LINE_ROOM = 400
_MAX_KEPT_OF_A_KIND = 3

# A line with one of these is kept, with its surroundings.
_WORDS_OF_MESSAGES = (
    *("Cannot assign a device", "Colocation", "colocat", "OpKernel", "device for node", "satisfy device spec"),
    *("devices for spec", "Trying to access resource", "TensorFlow device", "Created device", "Metal device"),
    *("registered platform", "compiler for platform", "Traceback (most recent"),
)
_MESSAGE_PHRASES = frozenset(map(str.encode, (*_WORDS_OF_MESSAGES, *causes.PHRASES, *installers.PHRASES)))
# These occur in ordinary text too, so their lines are parsed first.
_EXCEPTION_PHRASES = frozenset(map(str.encode, messages.EXCEPTION_PHRASES))
_FAILURE_PHRASES = _EXCEPTION_PHRASES.union(map(str.encode, crashes.PHRASES))
PHRASES = _MESSAGE_PHRASES | _FAILURE_PHRASES


class Excerpt:
    """The parts of a log that are parsed: its start, its end, and what stands around each known phrase."""

    def __init__(self) -> None:
        self.overflowed = False
        self._kept = bytearray()
        self._recent: deque[bytes] = deque(maxlen=2)  # every block but the last has at least _TAIL bytes
        self._offered = 0
        self._kept_to = 0
        self._wanted_to = _HEAD
        self._failures: Counter[str] = Counter()

    def offer(self, block: bytes, phrases: Set[bytes]) -> None:
        """Take the next block, given the `PHRASES` in those of its lines that have not been seen before."""
        start = self._offered
        self._offered += len(block)
        self._recent.append(block)
        wanted_from = start
        # A crash is kept even past the limit: there are few kinds, and few are kept of each.
        wanted = () if self.overflowed else phrases & _MESSAGE_PHRASES
        places = [at for phrase in wanted for at in (block.find(phrase), block.rfind(phrase)) if at >= 0]
        if self._offered > _HEAD and (suspects := phrases & _FAILURE_PHRASES):
            places += self._failure_places(block, suspects)
        if places:
            if self._wanted_to <= start:
                wanted_from += min(places)
            self._wanted_to = max(self._wanted_to, start + max(places) + _AFTER)
        if self._wanted_to > start:
            end = min(self._wanted_to, self._offered)
            self._kept += self._between(wanted_from - _BEFORE, end)
            self._kept_to = end
            self.overflowed = len(self._kept) > MAX_BYTES

    def text(self) -> str:
        return (self._kept + self._between(self._offered - _TAIL, self._offered)).decode(errors="replace")

    def _failure_places(self, block: bytes, phrases: Set[bytes]) -> list[int]:
        """Where the block has these phrases, if their lines show a kind of failure that is still wanted."""
        if self._failures["exception"] >= _MAX_KEPT_OF_A_KIND:
            phrases = phrases - _EXCEPTION_PHRASES
        if not (spans := sorted(span for phrase in phrases for span in _lines_with(block, phrase))):
            return []
        lines = dict.fromkeys(block[start:end] for start, end in spans)
        text = WhitespaceFreeText(clean(b"\n".join(lines).decode(errors="replace")))
        kinds = [line.kind.name for line in crashes.find(text)] + ["exception"] * bool(messages.last_exception(text))
        self._failures.update(kinds)
        wanted = any(self._failures[kind] <= _MAX_KEPT_OF_A_KIND for kind in kinds)
        return [spans[0][0], spans[-1][1]] if wanted else []

    def _between(self, start: int, end: int) -> bytes:
        """What is not kept yet of this stretch of the recent blocks, on a new line if it follows a gap."""
        recent = b"".join(self._recent)
        origin = self._offered - len(recent)
        start = max(start, self._kept_to, origin)
        return b"\n" * (start > self._kept_to) + recent[start - origin : end - origin]


def _lines_with(block: bytes, phrase: bytes) -> list[tuple[int, int]]:
    """The spans of the lines with this phrase; of a very long line, the part around it."""
    spans: list[tuple[int, int]] = []
    # A metric such as "Mean Error:" may be on every line, and is no exception's name.
    for match in re.finditer(re.escape(phrase) + rb"(?<! Error:)", block):
        at = match.start()
        if not spans or at + len(phrase) > spans[-1][1]:
            low, high = max(at - _LINE_ROOM, 0), at + _LINE_ROOM
            end = block.find(b"\n", at, high)
            spans.append((max(block.rfind(b"\n", low, at), low), high if end < 0 else end))
    return spans


BLOCK = 1 << 17
_SETTLED_AFTER = 1 << 19  # bytes without a new placement line, after which lines are told apart by shape alone
_MAX_SUSPECTS = 20  # lines of a block that may show a failure
_MAX_SHAPES = 50_000
_MAX_SHAPE_LENGTH = 400
_DIGITS = b"0123456789"
_RETURN_AS_NEWLINE = bytes.maketrans(b"\r", b"\n")
_IN_PLACEMENT_LINE = b"/replica:"
_NUMBERED = frozenset(map(str.encode, crashes.NUMBERED_PHRASES))


class LogReader:
    """Reads a log that is fed to it in pieces, cut anywhere."""

    def __init__(self) -> None:
        self._pending = bytearray()
        self._log = PlacementLog()
        self._excerpt = Excerpt()
        self._losses = LossCurve()
        self._search = PhraseSearch([*PHRASES, *HEADINGS, _IN_PLACEMENT_LINE])
        self._shapes: set[bytes] = set()
        self._execution_lines: dict[bytes, bytes] = {}  # the latest line of each shape
        self._repeats: Counter[bytes] = Counter()
        self._since_new = 0
        self._lines_differ = False

    @property
    def placements(self) -> list[Placement]:
        """Each distinct instantiation, in order."""
        return self._log.placements

    @property
    def executions(self) -> Counter[str]:
        """How often each eager op and function was executed."""
        counts: Counter[str] = Counter()
        for executed, times in self._counted_log().executions.items():
            counts[executed.name] += times
        return counts

    def feed(self, text: str | bytes) -> None:
        """Take the next piece: text, or bytes in UTF-8."""
        data = text.encode(errors="replace") if isinstance(text, str) else text
        for start in range(0, len(data), BLOCK):
            self._pending += data[start : start + BLOCK]
            if len(self._pending) >= BLOCK:
                self._read(_last_break(self._pending))

    def report(self, target: Target | None = None, gaps: Sequence[str] = ()) -> Report:
        """The report on all that was fed.

        Args:
            target: The machine that wrote the log. Without it, the platform is told from the text.
            gaps: A sentence on each part of the log that could not be fed. Any one rules out "clean".
        """
        self._read(len(self._pending))
        if self._excerpt.overflowed:
            gaps = [*gaps, f"Only the first {MAX_BYTES >> 20} MB of text around messages were read."]
        return diagnosis(self._excerpt.text(), self._counted_log(), self._losses, target, gaps)

    def _read(self, end: int) -> None:
        block = bytes(memoryview(self._pending)[:end])
        del self._pending[:end]
        if not block:
            return
        if is_training := self._losses.has_started:
            self._losses.read(block)
        # Shapes save nothing where no two lines are alike, unless they show that a message is a repeat.
        phrases = self._search.found_in(block) if self._lines_differ else None
        if phrases is not None and phrases <= _FAILURE_PHRASES and sum(map(block.count, phrases)) <= _MAX_SUSPECTS:
            self._excerpt.offer(block, phrases)
            return
        without_digits = block.translate(_RETURN_AS_NEWLINE, _DIGITS)
        counts = Counter(io.BytesIO(without_digits)) if self._execution_lines else Counter[bytes]()
        new_shapes = set(counts or io.BytesIO(without_digits)) - self._shapes
        new = b"".join(new_shapes)
        self._lines_differ = len(new) > len(block) / 4
        phrases = self._search.found_in(new) if new else set()
        self._excerpt.offer(block, phrases)
        if not is_training and phrases & HEADINGS:
            self._losses.read(block)
        self._remember(new_shapes, phrases, counts, without_digits)
        if self._since_new < _SETTLED_AFTER or _has_placement_lines(new):
            self._read_closely(block)
        else:
            for shape in counts.keys() & self._execution_lines.keys():
                self._repeats[self._execution_lines[shape]] += counts[shape]

    def _remember(self, shapes: set[bytes], phrases: set[bytes], counts: Counter[bytes], without_digits: bytes) -> None:
        if len(self._shapes) > _MAX_SHAPES:
            self._shapes.clear()
        # "exit code 0" has the shape of "exit code 139", so such a line never counts as seen.
        for phrase in phrases & _NUMBERED:
            shapes = {shape for shape in shapes if phrase not in shape}
        if any(len(shape) > _MAX_SHAPE_LENGTH for shape in shapes):  # a long one is kept only if it repeats
            counts = counts or Counter(io.BytesIO(without_digits))
            shapes = {shape for shape in shapes if len(shape) <= _MAX_SHAPE_LENGTH or counts[shape] > 1}
        self._shapes |= shapes

    def _read_closely(self, block: bytes) -> None:
        if self._log.read(clean(block.decode(errors="replace"))) and not self._log.overflowed:
            self._since_new = 0
        else:
            self._since_new += len(block)
        if b"Executing op" in block and len(self._execution_lines) < _MAX_SHAPES:
            for line in io.BytesIO(block.translate(_RETURN_AS_NEWLINE)):
                if b"Executing op" in line and len(line) <= _MAX_SHAPE_LENGTH:
                    self._execution_lines[line.translate(None, _DIGITS)] = line

    def _counted_log(self) -> PlacementLog:
        for line, times in self._repeats.items():
            self._log.repeat(clean(line.decode(errors="replace")), times)
        self._repeats.clear()
        return self._log


def _has_placement_lines(text: bytes) -> bool:
    return b"/job:" in text and (b"): /job:" in text or b")/job:" in text or b"Executing op" in text)


def _last_break(pending: bytearray) -> int:
    """Where to end a block: after a line or, in a log that lost its newlines, after a device's name or a word."""
    if (newline := max(pending.rfind(b"\n", BLOCK // 2), pending.rfind(b"\r", len(pending) - 4096))) >= 0:
        return newline + 1
    if (device := pending.rfind(b"PU:", BLOCK // 2, len(pending) - 1)) >= 0:
        return device + len(b"PU:0")
    return pending.rfind(b" ", BLOCK // 2) + 1 or len(pending)

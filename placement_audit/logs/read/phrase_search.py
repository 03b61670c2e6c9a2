"""Find which of many phrases occur in a long run of bytes, in one pass.

NumPy narrows the places down twice, by hashes: to the aligned 4-byte words that could lie in a phrase's first seven
bytes, and then to the places before those where its first six bytes could be. Python looks at the few that are left.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_WORD = 4
_START = 6  # bytes by which a phrase is told; shorter ones are searched for one by one
_TABLE_BITS = 18
_MULTIPLIERS = {4: 0x9E3779B1, 8: 0x9E3779B97F4B << 16}  # by width. The zero bytes push all but `_START` bytes out
_MAX_PLAIN_BYTES = 1 << 19  # up to here, a search for each phrase costs less than importing NumPy
_MIN_HASHED_BYTES = 1 << 11


class PhraseSearch:
    """Small inputs get one search for each phrase; large ones are hashed."""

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
        import numpy as np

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
    import numpy as np

    table = np.zeros(1 << _TABLE_BITS, bool)
    table[_hashes(np.frombuffer(b"".join(keys), dtype))] = True
    return table


def _marked(table: NDArray[np.bool_], words: NDArray[Any]) -> NDArray[np.intp]:
    return table.take(_hashes(words), mode="wrap").nonzero()[0]


def _hashes(words: NDArray[Any]) -> NDArray[Any]:
    hashes: NDArray[Any] = words * words.dtype.type(_MULTIPLIERS[words.itemsize])
    hashes >>= words.dtype.type(8 * words.itemsize - _TABLE_BITS)
    return hashes.view(f"i{words.itemsize}")

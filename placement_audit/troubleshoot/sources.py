"""Turn a text, a file or a stream into pieces of UTF-8. `doctor` reads its files this way too."""

from __future__ import annotations

import codecs
import contextlib
import gzip
import io
import json
import math
import os
import re
import sys
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from placement_audit.errors import AuditError

# Past either limit, a notebook is read as escaped text, which needs no memory.
MAX_BYTES = 100 << 20
MAX_VALUES = 3_000_000  # parsed, each takes some 70 bytes, however few it has in the file
_PIECE = 1 << 17
_GZIP = b"\x1f\x8b"
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a saved model",
    b"\x89HDF": "an HDF5 file",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
    b"%PDF-": "a PDF",
    b"\xfd7zXZ": "an xz archive",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive",
}
# A long run of printable bytes, or a line of them in either byte order. In UTF-16, zeros part the Latin letters.
_SINGLE_BYTE_TEXT = re.compile(rb"[ -~]{20}|\0[ -~]{5,}\r?\n(?!\0)|\0\n[ -~]{5,}\r?\n")


class Source:
    """A text, a file or, for None, standard input. It is read once.

    Attributes:
        name: For a report's subject.
        path: The file, if it is one.
        gaps: A sentence on each part that could not be read. It is complete once `pieces` has been consumed.
    """

    def __init__(self, given: str | os.PathLike[str] | None, name: str = "text") -> None:
        self._text = given if isinstance(given, str) else None
        self.path = Path(given) if isinstance(given, os.PathLike) else None
        self.name = self.path.name if self.path else "standard input" if given is None else name
        self.gaps: list[str] = []

    def pieces(self, max_bytes: float = math.inf) -> Iterator[bytes]:
        """The text, or a notebook's outputs. `max_bytes` bounds it after decompression, and before any parsing."""
        pieces = self._bounded(self._from_stream() if self._text is None else _encoded(self._text), max_bytes)
        return _outputs_if_notebook(_head(pieces).removeprefix(codecs.BOM_UTF8), pieces)

    def text(self, max_bytes: int) -> str:
        return b"".join(self.pieces(max_bytes)).decode(errors="replace")

    def _bounded(self, pieces: Iterator[bytes], max_bytes: float) -> Iterator[bytes]:
        size = 0
        for piece in pieces:
            if (size := size + len(piece)) > max_bytes:
                raise AuditError(f"Cannot read {self.name}: it is too large, at over {max_bytes // 2**20} MB.")
            yield piece.replace(b"\0", b"")  # so that UTF-16 which was added to other text is found too

    def _from_stream(self) -> Iterator[bytes]:
        name = str(self.path or self.name)
        try:
            with self.path.open("rb") if self.path else contextlib.nullcontext(_standard_input()) as stream:
                rest = self._decompressed(stream)
                if not (head := _head(rest)):
                    raise AuditError(f"Nothing to read: {name} is {'cut off or damaged' if self.gaps else 'empty'}.")
                if head.startswith(b"\0\0\0\0"):  # a log that was truncated while open
                    head = head.lstrip(b"\0")
                encoding = json.detect_encoding(head)
                _refuse_binary(head, encoding, name)
                if encoding.startswith("utf-8"):  # the readers search bytes, and decode only what they keep
                    yield from chain([head], rest)
                else:
                    wide = self._noting_single_bytes(chain([head], rest), encoding)
                    yield from map(str.encode, codecs.iterdecode(wide, encoding, "replace"))
        except (OSError, ValueError) as error:
            raise AuditError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.") from error

    def _decompressed(self, stream: io.BufferedReader) -> Iterator[bytes]:
        """`read1` hands over each piece as it comes, so damage to a gzip stream loses nothing before that piece."""
        opened = gzip.open(stream) if stream.peek().startswith(_GZIP) else stream  # noqa: SIM115
        try:
            yield from iter(lambda: opened.read1(_PIECE), b"")
        except EOFError:
            self.gaps.append("The compressed data is cut off, so the end of the text is missing.")
        except (gzip.BadGzipFile, zlib.error):
            self.gaps.append("The compressed data is damaged: what follows the damage was not read.")

    def _noting_single_bytes(self, pieces: Iterator[bytes], encoding: str) -> Iterator[bytes]:
        """Any two bytes are valid UTF-16, so the decoder turns other text into nonsense without an error."""
        gap = f"Single-byte text was added to this {encoding[:6].upper()} file, and was not read: use one encoding."
        recent = b""
        for piece in chain(pieces, [b""]):
            recent = recent[-20:] + (piece or b"\n")  # the last line may lack its end
            if gap not in self.gaps and _SINGLE_BYTE_TEXT.search(recent):
                self.gaps.append(gap)
            yield piece


def _encoded(text: str) -> Iterator[bytes]:
    return (text[start : start + _PIECE].encode(errors="replace") for start in range(0, len(text), _PIECE))


def _standard_input() -> io.BufferedReader:
    if sys.stdin is None:
        raise AuditError("Nothing to read: standard input is closed.")
    if sys.stdin.isatty():
        print("Paste the text, then press Ctrl-D on an empty line (on Windows, Ctrl-Z and Enter).", file=sys.stderr)
    stream = sys.stdin.buffer
    return stream if isinstance(stream, io.BufferedReader) else io.BufferedReader(stream)  # type: ignore[arg-type]


def _head(pieces: Iterator[bytes]) -> bytes:
    """Take a full piece from the front, however finely it is cut."""
    head = bytearray()
    for piece in pieces:
        head += piece
        if len(head) >= _PIECE:
            break
    return bytes(head)


def _refuse_binary(head: bytes, encoding: str, name: str) -> None:
    kind = next((kind for magic, kind in _NOT_TEXT.items() if head.startswith(magic)), None)
    sample = head[:8192].decode(encoding, "replace").replace("\0", "")
    unprintable = sum(not (letter.isprintable() or letter.isspace() or letter in "\a\b\x1b\ufeff") for letter in sample)
    if kind or unprintable > 0.05 * len(sample):
        raise AuditError(f"Cannot read {name}: it is {kind or 'binary data'}, not text.")


def _outputs_if_notebook(head: bytes, rest: Iterator[bytes]) -> Iterator[bytes]:
    """A notebook's outputs, without its code and prose; any other text as it is."""
    held, pieces = [], chain([head], rest)
    if head.lstrip().startswith(b"{") and (b'"cells"' in head or b'"nbformat"' in head):
        size = values = 0
        for piece in pieces:
            held.append(piece)
            size += len(piece)
            values += len(piece) - len(piece.translate(None, b",[{"))  # an upper bound
            if size > MAX_BYTES or values > MAX_VALUES:
                break
        else:
            # One that is cut off or damaged is still read, as text with escapes.
            with contextlib.suppress(ValueError, RecursionError, LookupError, TypeError, AttributeError):
                held = [f"{output}\n".encode(errors="replace") for output in _outputs(json.loads(b"".join(held)))]
    yield from held
    yield from pieces


def _outputs(notebook: Any) -> Iterator[str]:
    for cell in notebook["cells"]:
        for output in cell.get("outputs", ()):
            if output.get("output_type") == "error":
                yield from output.get("traceback", ())
                yield f"{output.get('ename')}: {output.get('evalue')}"  # some front ends shorten the traceback
            else:
                yield "".join(output.get("text") or output.get("data", {}).get("text/plain", ""))

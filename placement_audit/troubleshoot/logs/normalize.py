"""Undo what terminals, notebooks, forums and CI systems do to a log."""

from __future__ import annotations

import html
import re
import string
from bisect import bisect_right
from collections.abc import Iterable
from functools import cache, cached_property
from itertools import accumulate

# A Windows path is matched first and kept: the "\n" of "C:\numpy" is no newline.
_ESCAPE = re.compile(
    r"""(?P<path>[A-Z](?<![A-Za-z].):\\[^"\n]{0,260}?\.py\b)"""
    r"""|\\{1,4}(?:(?P<newline>n(?:",\s{0,40}")?|r)|t|(?P<escape>u001[bB]|x1[bB]|033|e(?=\[))"""
    r"""|u(?P<code>[0-9a-fA-F]{4})|(?P<quote>["']))"""
)
_JSON_LIST_JOINT = re.compile(r'",\s{1,40}"')
# The escape character itself is often lost on the way to the clipboard.
_ANSI = re.compile(r"(?:\x1b|\^\[|[\ufffd\u241b\u2190])\[[0-9;?]{0,24}[A-Za-z]|\[[0-9;]{1,24}m")
_TAG = re.compile(r"</?(?:br|p|pre|code|span|div|b|i|em|strong)(?: [^<>]{0,200})?/?>")
_ENTITY = re.compile(r"&(?:[a-z]{2,6}|#\d{1,5}|#x[0-9a-fA-F]{1,4});")
_CI_TIMESTAMP = re.compile(r"20\d\d-\d\d-\d\dT\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:\d\d)")
_LOOKALIKES = re.compile("[\x00\u200b-\u200d\u2060\ufeff\u00ad\u2018\u2019\u201c\u201d\u2502]")
_PLAIN = {"\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"', "\u2502": "|"}

# TensorFlow starts a new line between these phrases, so whatever stands between them is put before every line.
_PREFIX_BETWEEN = re.compile(
    r"Colocation Debug Info:(.{1,120}?)Colocation group had|Registered kernels:(.{1,120}?)(?:device='|<no reg)",
    re.DOTALL,
)

_QUOTED_BEFORE, _QUOTED_AFTER = 100, 240
_LINE_BREAK = re.compile(r"[\r\n](?:> ){0,8}")
# Whitespace, and the marks of Markdown, of comments and of escaping.
_WORD = re.compile(r"[^\s`>*|#\\]+")

# The parts of a regular expression.
_CLASS_OR_ESCAPE = re.compile(r"\\[A-Za-z]|\\(.)|\[(?:\\.|[^\]\\])+\]")
_GROUP = re.compile(r"\([^()]*\)")
_NOT_LITERAL = re.compile(r".?(?:[?*]|\{[\d,]+\})\??|[+.^$\d]")
_ESCAPED = {ord(mark): 0xE000 + ord(mark) for mark in string.punctuation}  # stand-ins that no pattern has


def clean(text: str) -> str:
    """Remove escapes, colours, markup and whatever was put before each line. Whitespace is left as it is."""
    if "\\" in text:
        text = _ESCAPE.sub(_unescape, text)
    if '",' in text:
        text = _JSON_LIST_JOINT.sub("\n", text)
    if "\x00" in text or not text.isascii():
        text = _LOOKALIKES.sub(lambda match: _PLAIN.get(match[0], ""), text)
    if "<" in text:
        text = _TAG.sub(lambda match: "\n" if match[0].startswith("<br") else "", text)
    if "&" in text:
        text = _ENTITY.sub(lambda match: html.unescape(match[0]), text)
    return _without_line_prefix(_CI_TIMESTAMP.sub("", _ANSI.sub("", text)))


def _unescape(match: re.Match[str]) -> str:
    if match["path"]:
        return match["path"].replace("\\\\", "\\")
    if match["code"]:
        return chr(int(match["code"], 16))
    return match["quote"] or ("\x1b" if match["escape"] else "\n" if match["newline"] else " ")


def _without_line_prefix(text: str) -> str:
    """Remove pytest's `E`, Docker's `name |`, a worker's rank or a counter, even where the newlines are gone."""
    between = _PREFIX_BETWEEN.search(text)
    found = (between[1] or between[2]) if between else ""
    if not without_whitespace(found):
        return text
    prefix = r"\s{1,20}".join(re.sub(r"\d+", r"\\d{1,12}", re.escape(word)) for word in found.split())
    ends_in_a_mark = not found[-1].isspace() and not found[-1].isalnum()  # then it may touch the line's first word
    return re.sub(rf"(?<!\S){prefix}" + ("" if ends_in_a_mark else r"(?!\S)"), "", text)


def unwrap(text: str) -> str:
    """Join lines that were broken at a fixed width."""
    return _LINE_BREAK.sub("", text)


def without_whitespace(text: str) -> str:
    return "".join(_WORD.findall(text))


@cache
def literals(pattern: str) -> list[str]:
    """The longest literal stretch without digits in each top-level alternative. These locate a match in a long log."""
    pattern = _CLASS_OR_ESCAPE.sub(lambda match: (match[1] or "\0").translate(_ESCAPED), pattern)
    while _GROUP.search(pattern):
        pattern = _GROUP.sub("\0", pattern)
    longest = (max(_NOT_LITERAL.sub("\0", branch).split("\0"), key=len) for branch in pattern.split("|"))
    return [stretch.translate({code: mark for mark, code in _ESCAPED.items()}) for stretch in longest]


class WhitespaceFreeText:
    """A text without its whitespace.

    Messages are matched in this form, so that it cannot matter where lines were joined, wrapped or quoted.
    """

    def __init__(self, cleaned: str) -> None:
        self.cleaned = cleaned.replace("\r", "\n")
        self.text = without_whitespace(cleaned)

    def mentions(self, phrases: Iterable[str]) -> bool:
        return any(phrase.replace(" ", "") in self.text for phrase in phrases)

    def search(self, pattern: str) -> re.Match[str] | None:
        """The first match in `text` of a pattern that is written with its spaces."""
        # Most texts have none of its phrases, and compiling every pattern would slow the start.
        return re.search(pattern.replace(" ", ""), self.text) if self.mentions(literals(pattern)) else None

    @cached_property
    def _word_starts(self) -> tuple[list[int], list[int]]:
        """Where each word starts: in the compact text, and in the cleaned one."""
        spans = [match.span() for match in _WORD.finditer(self.cleaned)]
        return list(accumulate((end - start for start, end in spans), initial=0)), [start for start, _ in spans]

    def _word_at(self, position: int) -> int:
        return bisect_right(self._word_starts[0], position) - 1

    def _in_cleaned(self, position: int) -> int:
        word = self._word_at(position)
        return self._word_starts[1][word] + position - self._word_starts[0][word]

    def position_of(self, in_cleaned: int) -> int:
        """The position in `text` that corresponds to one in `cleaned`."""
        return len(without_whitespace(self.cleaned[:in_cleaned]))

    def line_at(self, position: int) -> str:
        """The line that holds `text[position]`, as it was written; of a very long one, the part around it."""
        at = self._in_cleaned(position)
        before = self.cleaned[max(at - _QUOTED_BEFORE, 0) : at]
        start = before.rpartition("\n")[2] if "\n" in before or at <= _QUOTED_BEFORE else before.partition(" ")[2]
        return " ".join((start + self.cleaned[at : at + _QUOTED_AFTER].partition("\n")[0]).strip(" \t>`").split())

    def last_word(self, start: int, end: int) -> str:
        """What follows the last gap in `text[start:end]`."""
        return self.text[max(start, self._word_starts[0][self._word_at(end - 1)]) : end] if start < end else ""

    def first_word(self, start: int, end: int) -> str:
        """What precedes the first gap in `text[start:end]`."""
        return self.text[start : min(end, self._word_starts[0][self._word_at(start) + 1])] if start < end else ""

    def spaced(self, start: int, end: int) -> str:
        """`text[start:end]` as it was written, with its lines joined."""
        return unwrap(self.cleaned[self._in_cleaned(start) : self._in_cleaned(end - 1) + 1][:1000])

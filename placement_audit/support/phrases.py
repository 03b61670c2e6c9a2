"""Phrases that every format shares, so that they all say the same thing."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

# What a terminal would obey, what XML or UTF-8 cannot hold, and what reorders the text around it.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_SOURCE = re.compile(r"(.+):(\d{1,9})", re.DOTALL)
_SAVED_CELL = re.compile(r"(.+):cell (\d{1,9})", re.DOTALL)  # in a notebook's file
_NOTEBOOK_CELL = re.compile(
    r"<ipython-input-(\d+)-\w+>|.*[/\\]ipykernel_\d+[/\\]\d+\.py|.*[/\\]ipython-input-[\d-]+\.py"
)


def printable(text: str) -> str:
    """Spell out control characters, so that a name stays one inert line."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def inert(line: str) -> str:
    """Keep a GitHub runner from taking a line of output for a command: `::name::` at its start, or `##[name]`."""
    return re.sub(r"^(\s*):(?=:)", r"\1: ", printable(line)).replace("##[", "## [")


def printable_lines(text: str) -> list[str]:
    return [printable(line.expandtabs(4)) for line in text.strip("\n").split("\n")] if text else []


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def size(number: float) -> str:
    """Bytes in decimal units, to two or three digits."""
    for unit in ("B", "kB", "MB", "GB"):
        if number < 999.5:
            return f"{number:.1f} {unit}" if number < 9.95 and unit != "B" else f"{number:.0f} {unit}"
        number /= 1000
    return f"{number:,.1f} TB"


def percent(share: float) -> str:
    return "under 1%" if share < 0.01 else f"{share:.0%}"


def duration(seconds: float) -> str:
    """To two or three digits, in the unit that suits."""
    unit, scale = next(((unit, scale) for unit, scale in (("s", 1), ("ms", 1e-3)) if seconds >= scale), ("µs", 1e-6))
    return f"{seconds / scale:,.{1 if seconds < 9.95 * scale else 0}f} {unit}"


def join_truncated(items: Sequence[str], most: int | None) -> str:
    """Join `items`, folding those past `most`. One item alone is never folded: its name is as short as the fold."""
    if most is None or len(items) <= most + 1:
        return ", ".join(items)
    return f"{', '.join(items[:most])} and {len(items) - most:,} more"


def shortened(command: str) -> str:
    return command if len(command) <= 60 else f"{command[:59]}…"


def split_source(source: str) -> tuple[str, int | None]:
    match = _SOURCE.fullmatch(source)
    return (match[1], int(match[2])) if match else (source, None)


def file_position(source: str) -> tuple[str, int | None]:
    """Like `split_source`, but a line in a saved notebook's cell is no line of the notebook's file."""
    path, line = split_source(source)
    return (cell[1], None) if (cell := _SAVED_CELL.fullmatch(path)) else (path, line)


def is_file(path: str) -> bool:
    """Whether `path` names a file that someone could open, unlike `<stdin>` or a notebook's cell."""
    return not (path.startswith("<") or _NOTEBOOK_CELL.fullmatch(path) or _UNPRINTABLE.search(path))


def relative(path: str, root: str | os.PathLike[str] = ".") -> str | None:
    """`path` from `root` with forward slashes, or None where it lies outside."""
    path = os.path.expanduser(path)  # noqa: PTH111 (unlike Path's, it never raises)
    for normalise in (os.path.abspath, os.path.realpath):  # on macOS, /tmp and /private/tmp are one place
        try:
            return Path(normalise(path)).relative_to(normalise(root)).as_posix()
        except (ValueError, OSError):
            continue
    return None


def portable_path(path: str) -> str:
    """`path` without the names of the folders around the working directory. Another machine's path stays as it is."""
    if not is_file(path) or not Path(path).is_absolute():
        return path
    if (inside := relative(path)) or not os.path.exists(path):  # noqa: PTH110 (a name may be too long for Path's)
        return inside or path
    with contextlib.suppress(OSError):  # the directory may be gone
        for steps, folder in enumerate(Path.cwd().parents[:-1], 1):
            if beside := relative(path, folder):
                return "../" * steps + beside
    at_home = relative(path, os.path.expanduser("~"))  # noqa: PTH111
    return f"~/{at_home}" if at_home else path


def without_folder(text: str) -> str:
    """`text`, such as an exception's message, with the paths in it counted from the working directory."""
    with contextlib.suppress(OSError):  # the directory may be gone
        if (folder := Path.cwd()).name and str(folder) in text:
            pattern = rf"(?<![\w.~-]){re.escape(str(folder))}(?:([/\\])(?=[\w.])|(?![\w-]|\.\w))"
            return re.sub(pattern, lambda match: "" if match[1] else ".", text)
    return text


def place(source: str) -> str:
    """A source position as its reader knows it: from the working directory, or as a notebook's cell."""
    path, line = split_source(source)
    if cell := _SAVED_CELL.fullmatch(path):
        return f"{portable_path(cell[1])}, cell {cell[2]}{f', line {line}' if line else ''}"
    if cell := _NOTEBOOK_CELL.fullmatch(path):
        name = f"cell [{number}]" if (number := cell[1] or _cell_number(path)) else "notebook cell"
        return f"{name}, line {line}" if line else name
    shown = portable_path(path)
    return shown if line is None else f"{shown}:{line}"


def _cell_number(path: str) -> str | None:
    """Only the kernel that ran a cell knows its number."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    describe = getattr(getattr(shell, "compile", None), "format_code_name", None)
    match = re.search(r"In ?\[(\d+)\]", str(describe(path))) if describe else None
    return match[1] if match else None


HOW_TO_SHIP = "`placement_audit.fix(model, save_as=path)` writes a file that is right without this package."
ADDED_LINE = "import placement_audit\nplacement_audit.enable_rewrites()  # before the first step"

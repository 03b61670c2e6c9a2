"""Tell the user's code from libraries', find the line of it that is running, and word an exception by that line."""

from __future__ import annotations

import contextlib
import functools
import inspect
import linecache
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType, ModuleType
from typing import Literal

from placement_audit.compat.errors import LEGACY_OPTIMIZER_LOADING, is_legacy_loading_fault
from placement_audit.errors import AuditError
from placement_audit.support.phrases import place

Owner = Literal["user", "library", "framework"]

_OURS = str(Path(__file__).parents[1]).replace("\\", "/") + "/"
# Homebrew's Python reports one folder, and imports from another through a symbolic link.
_STANDARD_LIBRARY = tuple(
    folder.as_posix() + "/" for folder in (Path(sysconfig.get_path("stdlib")), Path(functools.__file__).parent)
)
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/([^/]+)")
_FRAMEWORKS = {"tensorflow", "keras", "tf_keras", "optree", "wrapt", "tree", "numpy", "_pytest", "pluggy", "click"}


@functools.lru_cache(maxsize=4096)
def owner_of(filename: str) -> Owner:
    path = filename.replace("\\", "/")
    if path.startswith((_OURS, "<frozen")):
        return "framework"
    if installed := _INSTALLED.match(path):
        return "framework" if installed[1] in _FRAMEWORKS else "library"
    return "framework" if path.startswith((*_STANDARD_LIBRARY, *_framework_folders())) else "user"


def _framework_folders() -> Iterator[str]:
    """A checkout or `pip install --target` puts a framework outside site-packages."""
    for name in ("tensorflow", "keras", "tf_keras"):
        file = Path(getattr(sys.modules.get(name), "__file__", None) or "")
        if file.name == "__init__.py":
            yield file.parent.as_posix() + "/"


def is_ours(filename: str) -> bool:
    return filename.replace("\\", "/").startswith(_OURS)


def is_generated(filename: str) -> bool:
    """Whether AutoGraph wrote this file."""
    return "__autograph_generated_file" in filename


def callers(start: FrameType | None = None) -> Iterator[FrameType]:
    """The frames of this thread's stack from the caller's outwards, or those from `start`."""
    frame = start or getattr(inspect.currentframe(), "f_back", None)
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_users_file(filename: str) -> bool:
    """Whether the user wrote it: it is no library's, and was not made by AutoGraph."""
    return owner_of(filename) == "user" and not is_generated(filename)


def user_frames(start: FrameType | None = None) -> Iterator[FrameType]:
    """The frames that run the user's own code, innermost first."""
    return (frame for frame in callers(start) if is_users_file(frame.f_code.co_filename))


def user_line(start: FrameType | None = None) -> str | None:
    """The innermost "path:line" of the user's own code; for an installed program, that of any library's."""
    in_library = None
    for frame in callers(start):
        file = frame.f_code.co_filename
        if is_users_file(file) and file != "<string>":
            return location(file, frame.f_lineno)
        if owner_of(file) == "library":
            in_library = in_library or location(file, frame.f_lineno)
    return in_library


def user_place(start: FrameType | None = None) -> str:
    """`user_line`, worded for a message."""
    line = user_line(start)
    return place(line) if line else "an unknown line"


def is_users(item: object) -> bool:
    """Whether a module, or the module that defines a class or function, is the user's own."""
    module = item if isinstance(item, ModuleType) else sys.modules.get(getattr(item, "__module__", None) or "")
    file = vars(module).get("__file__") if module else None
    return owner_of(file) == "user" if file else getattr(module, "__name__", "") == "__main__"


def mentions(filename: str, text: str) -> bool:
    return any(text in line for line in linecache.getlines(filename))


def location(filename: str, line: int) -> str:
    return f"{filename if filename.startswith('<') else Path(filename).absolute()}:{line}"


_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_AUTOGRAPH_FRAME = re.compile(r'^ +File "(.+)", line (\d+), in ', re.MULTILINE)
_AUTOGRAPH_CAUSE = re.compile(r"^    (\w[\w.]*(?:Error|Exception)\w*): ", re.MULTILINE)
_LAYER = re.compile(r"Exception encountered when calling (?:layer ['\"](.+?)['\"].*|(\S+)\.call\(\)\.)")
_ARGUMENTS = re.compile(r"\n\s*(?:Call a|A)rguments received by")
MAX_MESSAGE_LENGTH = 400


@contextlib.contextmanager
def as_audit_error(doing: str) -> Iterator[None]:
    """Raise `AuditError("Cannot <doing>: ...")` for whatever goes wrong. The original stays its `__cause__`."""
    try:
        yield
    except AuditError:
        raise
    except Exception as error:
        raise AuditError(f"Cannot {doing}: {describe(error)}") from error


def describe(error: BaseException) -> str:
    """The exception in one sentence: its type, the layer and the user's line if known, and its own message."""
    text = _COLOURS.sub("", str(error))
    lines = [(path, int(line)) for path, line in _AUTOGRAPH_FRAME.findall(text)]
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    own = [(path, line) for path, line in frames + lines if is_users_file(path)]
    where = f" at {place(location(*own[-1]))}" if own else ""
    if isinstance(error, RecursionError) or "RecursionError" in text:
        return (
            f"Python's recursion limit was reached{where}. A tf.function cannot call itself; "
            "code that is merely deep needs a higher `sys.setrecursionlimit`."
        )
    name = type(error).__name__
    if causes := list(_AUTOGRAPH_CAUSE.finditer(text)):
        name, text = causes[-1][1], text[causes[-1].end() :]
    layers = _LAYER.findall(text)
    who = f" in layer {layers[-1][0] or layers[-1][1]}" if layers else ""
    text = " ".join(_LAYER.sub("", _ARGUMENTS.split(text)[0]).split())
    text = text if len(text) <= MAX_MESSAGE_LENGTH else f"{text[:MAX_MESSAGE_LENGTH]}…"
    fix = f" {LEGACY_OPTIMIZER_LOADING}" if is_legacy_loading_fault(error) else ""
    return f"{name}{who}{where}{': ' if text else ''}{text.rstrip('.')}.{fix}"

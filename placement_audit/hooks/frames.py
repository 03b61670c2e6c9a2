"""Tell the user's code from TensorFlow's, Keras's and other libraries'."""

from __future__ import annotations

import functools
import inspect
import re
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Literal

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


def callers() -> Iterator[FrameType]:
    """The frames of this thread's stack, innermost first."""
    frame = inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        yield frame


def code_within(code: CodeType) -> Iterator[CodeType]:
    """A function's code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_within(constant)


def location(filename: str, line: int) -> str:
    return f"{filename if filename.startswith('<') else Path(filename).absolute()}:{line}"

"""Turn an exception from the user's code, or from Keras on its behalf, into one sentence with the user's line."""

from __future__ import annotations

import contextlib
import re
import traceback
from collections.abc import Iterator

from placement_audit.compat.classes import is_a
from placement_audit.compat.errors import LEGACY_OPTIMIZER_LOADING
from placement_audit.errors import AuditError
from placement_audit.hooks.frames import is_generated, location, owner_of
from placement_audit.report.phrases import place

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
    own = [(path, line) for path, line in frames + lines if owner_of(path) == "user" and not is_generated(path)]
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
    return f"{name}{who}{where}{': ' if text else ''}{text.rstrip('.')}.{_known_fix(error)}"


def _known_fix(error: BaseException) -> str:
    lacks_build = isinstance(error, AttributeError) and error.name == "build"
    return f" {LEGACY_OPTIMIZER_LOADING}" if lacks_build and is_a(getattr(error, "obj", None), "OptimizerV2") else ""

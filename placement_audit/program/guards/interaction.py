"""Keep the program from waiting for its user: prompts are answered, and no window opens."""

from __future__ import annotations

import builtins
import contextlib
import functools
import getpass
import itertools
import os
from collections.abc import Callable
from typing import Any

from placement_audit.compat.frames import user_place
from placement_audit.compat.patch import patch, when_imported
from placement_audit.program.session import Session

MAX_ANSWERS = 20  # a program that asks more often does not accept an empty answer

# By module: the functions that would show a window or wait for one, and what each returns instead.
_WINDOWS: dict[str, dict[str, Any]] = {
    "matplotlib": {"use": None},
    "matplotlib.pyplot": {"show": None, "pause": None, "waitforbuttonpress": True, "ginput": []},
    "cv2": {"imshow": None, "namedWindow": None, "destroyWindow": None, "destroyAllWindows": None, "waitKey": -1},
    "plotly.io": {"show": None},
    "webbrowser": {"open": True},
}


def install(session: Session) -> None:
    os.environ.update(MPLBACKEND="agg", PYTHONBREAKPOINT="0", SDL_VIDEODRIVER="dummy")
    asked = itertools.count(1)

    def answer(original: Callable[..., object], /, *args: Any, **kwargs: Any) -> str:
        if next(asked) > MAX_ANSWERS:
            raise EOFError("nobody can answer while the program is being checked")
        session.channel.note(f"The prompt at {user_place()} got an empty answer.", may_hide_steps=False)
        return ""

    def plot(original: Callable[..., object], /, *args: Any, **kwargs: Any) -> Any:
        # A loop that was left has logged fewer values than the plot has epochs.
        with contextlib.suppress(*([ValueError] if session.loops.has_left_a_loop else [])):
            return original(*args, **kwargs)
        return original(args[0], [])

    patch(builtins, "input", answer)
    patch(getpass, "getpass", answer)
    when_imported("matplotlib.axes", lambda axes: patch(axes.Axes, "plot", plot))
    when_imported("PIL.Image", lambda image: _skip({"show": None}, image.Image))
    for module, results in _WINDOWS.items():
        when_imported(module, functools.partial(_skip, results))


def _skip(results: dict[str, Any], owner: object) -> None:
    for name, result in results.items():
        if hasattr(owner, name):
            patch(owner, name, lambda original, /, *args, _result=result, **kwargs: _result)

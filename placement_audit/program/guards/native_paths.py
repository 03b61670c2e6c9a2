"""Give native code, which opens files without Python, the path that the overlay has for a file."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any, Literal, NoReturn

from placement_audit.program.guards.overlay import Overlay, direct, is_direct

# "update" keeps the content; so does "database", which is written beside too. A "prefix" stands for several files.
Access = Literal["read", "write", "update", "database", "prefix", "folder"]

_SCHEME = re.compile(r"([a-z][a-z\d+]*)://")


class NativePaths:
    def __init__(self, overlay: Overlay, stop: Callable[[str], NoReturn]) -> None:
        self.overlay = overlay
        self.stop = stop

    def local(self, value: object, *, writes: bool) -> str | None:
        """The path on this machine that `value` names, if any. A write to a remote path ends the audit."""
        if not isinstance(value, str | bytes | os.PathLike):
            return None
        path = os.fsdecode(value).removeprefix("file://")
        scheme = _SCHEME.match(path)
        if scheme and writes and scheme[1] != "ram":
            self.stop(f"would write to {path}")
        return None if scheme or not path else path

    def call(self, value: object, access: Access, action: Callable[[Any], Any]) -> Any:
        """Call `action` on the path to use for `value`. A value that is no local path is passed on as it is."""
        if access == "read" and isinstance(value, list | tuple):
            return action([self.call(each, access, lambda place: place) for each in value])
        path = self.local(value, writes=access != "read")
        if path is None or is_direct():
            return action(value)

        def act(place: str) -> Any:
            return action(os.fsencode(place) if isinstance(value, bytes) else place)

        overlay = self.overlay
        with direct():
            if access == "read" and overlay.is_empty():
                return action(value)
            resolved = overlay.resolve(path)
            copy = overlay.mirrored(resolved)
            if access == "read":
                return act(self._newest(resolved))
            if access in ("prefix", "folder"):
                os.makedirs(copy if access == "folder" else os.path.dirname(copy), exist_ok=True)
                return act(copy)
            if overlay.is_exempt(resolved):
                return act(resolved)
            if access == "database" and os.path.exists(overlay.locate(f"{resolved}-wal")):
                overlay.write(f"{resolved}-wal", str, keep=True, may_stay=False)
            return overlay.write(resolved, act, keep=access != "write", may_stay=access != "database")

    def _newest(self, path: str) -> str:
        """Where to read a file, a checkpoint's prefix or a folder: native code sees the copy or the original alone."""
        copy = self.overlay.mirrored(path)
        if not os.path.isdir(copy) or not os.path.isdir(path):
            return copy if os.path.exists(f"{copy}.index") else self.overlay.locate(path)
        if os.listdir(path) and not any(os.path.isfile(os.path.join(copy, name)) for name in os.listdir(copy)):
            return self.overlay.locate(path)
        if os.path.exists(self.overlay.locate(fingerprint := os.path.join(path, "fingerprint.pb"))):
            self.overlay.write(fingerprint, str, keep=True, may_stay=False)  # it is read along with saved_model.pb
        return copy

    def place(self, value: object, access: Access) -> Any:
        """The path to use for `value`, for code that writes later. That is always a place in the scratch folder."""
        return self.call(value, "database" if access in ("write", "update") else access, lambda place: place)


def access_of_mode(mode: Any) -> Access:
    """For a mode such as `open` takes."""
    text = mode.decode() if isinstance(mode, bytes) else str(mode or "r")
    if text.startswith("r") and "+" not in text and "w" not in text:
        return "read"
    return "write" if text.startswith("w") and "-" not in text else "update"

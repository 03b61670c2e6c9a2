"""A copy-on-write view of the file system.

What the program writes goes to a mirror of its path in the scratch folder, and what it removes is only hidden. The
exception is a file that is new and comes before the first step, such as a download: the broker makes that in its real
place, where native code can read it too. `Leftovers` decides whether it stays.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import filecmp
import os
import shutil
import sys
import threading
import unicodedata
import uuid
from collections.abc import Callable, Iterator
from typing import TypeVar

from placement_audit.program.guards.broker import Broker, FileCall

MAX_LINKS = 40

_Result = TypeVar("_Result")


class _Mode(threading.local):
    is_direct = False


_mode = _Mode()


def is_direct() -> bool:
    """Whether this thread's file functions act on the real file system."""
    return _mode.is_direct


@contextlib.contextmanager
def direct(value: bool = True) -> Iterator[None]:
    outer, _mode.is_direct = _mode.is_direct, value
    try:
        yield
    finally:
        _mode.is_direct = outer


class Overlay:
    """Call its methods under `direct()`. All but `resolve` take paths that `resolve` has returned."""

    def __init__(self, scratch: str, may_create: Callable[[], bool], broker: Broker) -> None:
        """`may_create` tells whether new files still go to their real place."""
        self.created: set[str] = set()
        self.moves: set[tuple[str, str]] = set()  # of files, from one folder to another
        self.broker = broker
        self._scratch = scratch
        self._mirror = os.path.join(scratch, "files")
        self._marker = os.path.join(scratch, "incomplete")  # a file, since workers have their say too
        self._may_create = may_create
        self._hidden: set[str] = set()
        self._hidden_in_any_case: set[str] = set()  # folded; these are on a disk that ignores case

    def is_empty(self) -> bool:
        return not self._hidden and not os.access(self._mirror, os.F_OK)

    def mark_incomplete(self) -> None:
        """Something that the program did has not really happened. Before its first step, no new file may then stay."""
        open(self._marker, "w").close()

    def is_incomplete(self) -> bool:
        return os.path.exists(self._marker)

    def resolve(self, path: str, *, follow: bool = True) -> str:
        """The absolute path with no links in it, as the program sees them. `follow` applies to the last part."""
        whole = self.as_seen(path if os.path.isabs(path) else os.path.join(os.getcwd(), path))
        pending, resolved, links = whole.split("/")[::-1], "/", 0
        while pending:
            part = pending.pop()
            step = os.path.normpath(os.path.join(resolved, part))
            if part in ("", ".", "..") or not (pending or follow) or not os.path.islink(self.locate(step)):
                resolved = step
                continue
            if (links := links + 1) > MAX_LINKS:
                raise _error(errno.ELOOP, path)
            destination = self.as_seen(os.readlink(self.locate(step)))
            if step.startswith("/proc/") and not os.path.lexists(os.path.join(resolved, destination)):
                return step  # a descriptor of a pipe or socket
            pending += destination.split("/")[::-1]
            resolved = "/" if os.path.isabs(destination) else resolved
        return resolved

    def as_seen(self, path: str) -> str:
        """The path that a place in the mirror stands for. Any other is returned as it is."""
        return path[len(self._mirror) :] or "/" if _is_within(path, self._mirror) else path

    def mirrored(self, path: str) -> str:
        return path if _is_within(path, self._scratch) else self._mirror + path

    def is_exempt(self, path: str) -> bool:
        """Whether writing there harms nothing: the scratch folder, a device, a pipe."""
        if _is_within(path, self._scratch) or path.startswith("/proc/"):
            return True
        return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)

    def locate(self, path: str) -> str:
        """Where to read it."""
        copy = self.mirrored(path)
        if self.is_hidden(path) or (os.path.lexists(copy) and not (os.path.isdir(copy) and os.path.isdir(path))):
            return copy
        return path

    def names_in(self, folder: str) -> list[str]:
        names = os.listdir(self.locate(folder))
        if self.locate(folder) == folder:
            copies = os.listdir(self.mirrored(folder)) if os.path.isdir(self.mirrored(folder)) else []
            names = [name for name in names if not self.is_hidden(os.path.join(folder, name))]
            names += [name for name in copies if not self.shadows(os.path.join(folder, name))]
        return names

    def write(self, path: str, action: Callable[[str], _Result], *, keep: bool) -> _Result:
        """Call `action` on the place to write to. With `keep`, that starts with the file's present content.

        Only a `FileCall` can reach the real place.
        """
        if _is_within(path, self._scratch):
            return action(path)
        if not os.path.isdir(self.locate(os.path.dirname(path))):
            raise _error(errno.ENOENT, path)
        copy = self.mirrored(path)
        if isinstance(action, FileCall) and not os.path.lexists(copy) and self._is_new(path):
            result: _Result = self.broker.change(action, path)
            self.created.add(path)
            return result
        source = self.locate(path)
        os.makedirs(copy if os.path.isdir(source) and source != copy else os.path.dirname(copy), exist_ok=True)
        if keep and source != copy and os.path.isfile(source):
            shutil.copy2(source, copy)
        return action(copy)

    def create(self, path: str, action: Callable[[str], _Result]) -> _Result:
        """`write`, for something that must not exist yet."""
        if os.path.lexists(self.locate(path)):
            raise _error(errno.EEXIST, path)
        return self.write(path, action, keep=False)

    def remove(self, path: str) -> None:
        if _is_folder(self.locate(path)):
            raise _error(errno.EISDIR, path)
        os.lstat(self.locate(path))
        self._discard(path, os.unlink)

    def remove_folder(self, path: str) -> None:
        if os.path.islink(self.locate(path)):
            raise _error(errno.ENOTDIR, path)
        if self.names_in(path):
            raise _error(errno.ENOTEMPTY, path)
        self._discard(path, os.rmdir)

    def rename(self, old: str, new: str) -> None:
        source = self.locate(old)
        os.lstat(source)
        if old == new:
            return
        if _is_within(new, old):
            raise _error(errno.EINVAL, new)
        if _folded(old) == _folded(new) and _is_same_entry(source, self.locate(new)):
            self.rename(old, detour := os.path.join(os.path.dirname(old), uuid.uuid4().hex))
            self.rename(detour, new)
            return
        if os.path.lexists(self.locate(new)):
            (self.remove_folder if _is_folder(source) else self.remove)(new)
        if _is_folder(source):
            self.create(new, FileCall(os.mkdir))
            for name in self.names_in(old):
                self.rename(os.path.join(old, name), os.path.join(new, name))
            self._discard(old, os.rmdir)
            return
        self.moves.add((os.path.dirname(old), os.path.dirname(new)))
        may_move = _is_within(source, self._scratch) or (self._is_new(old) and self._is_new(new))
        self.create(new, FileCall(shutil.move if may_move else _copy_entry, [source]))
        self._discard(old, os.unlink)

    def copies(self) -> Iterator[tuple[str, str]]:
        """Everything in the mirror, each with the path that it stands for. A folder comes before its content."""
        for folder, folders, names in os.walk(self._mirror):
            for name in (*folders, *names):
                yield (copy := os.path.join(folder, name)), self.as_seen(copy)

    def settle(self) -> None:
        """Copy the new files that native code and workers have written so far to their real place, beside the others.

        Without them, a later run could find half of a SavedModel or of a cache.
        """
        for copy, path in self.copies():
            if self._is_new(path) and not os.path.isdir(path):
                self.broker.change(FileCall(_copy_entry, [copy]), path)
                self.created.add(path)

    def shadows(self, path: str) -> bool:
        """Whether a copy of it would stand in front of something real."""
        return os.path.lexists(path) and not self.is_hidden(path)

    def is_hidden(self, path: str) -> bool:
        while self._hidden and path:
            if path in self._hidden or (self._hidden_in_any_case and _folded(path) in self._hidden_in_any_case):
                return True
            path = path.rpartition("/")[0]
        return False

    def _discard(self, path: str, delete: Callable[[str], None]) -> None:
        if os.path.lexists(self.mirrored(path)):
            delete(self.mirrored(path))
        if os.path.lexists(path) and self._is_new(path):
            self.broker.change(FileCall(delete), path)
        elif os.path.lexists(path):
            self._hidden.add(path)
            if _ignores_case(path):
                self._hidden_in_any_case.add(_folded(path))
            if not path.endswith(".lock"):
                self.mark_incomplete()  # or a move would end as a copy

    def _is_new(self, path: str) -> bool:
        """Whether it may be made or changed in its real place."""
        if self.is_hidden(path) or not self._may_create():
            return False
        return path in self.created if os.path.lexists(path) else os.path.isdir(os.path.dirname(path))


_CACHES = (".cache", ".keras", "Library/Caches", "tensorflow_datasets", "scikit_learn_data", "nltk_data")  # at home
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "KERAS_HOME", "HF_HOME", "HF_HUB_CACHE", "TFDS_DATA_DIR", "TFHUB_CACHE_DIR")


class Leftovers:
    """Decides which new files outlive the check.

    A later run would take a part of the program's preparations for the whole. So they stay all or not at all: those in
    libraries' download caches as one lot, and the others as a second. Until it is told, the broker keeps nothing.
    """

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        self._caches: set[str] = set()
        self._others: set[str] = set()

    @direct()
    def at_first_step(self) -> None:
        overlay = self._overlay
        changed = [path for copy, path in overlay.copies() if path not in overlay.created and _differs(copy, path)]
        if overlay.is_incomplete():
            return
        try:
            overlay.settle()
        except OSError:  # as in a folder that is read-only
            return
        names = (*(os.path.expanduser(f"~/{name}") for name in _CACHES), *map(os.getenv, _CACHE_VARIABLES))
        caches = tuple(f"{os.path.realpath(name)}/" for name in names if name)
        if any(f"{old}/".startswith(caches) > f"{new}/".startswith(caches) for old, new in overlay.moves):
            caches = ()  # without the other lot, they would lack what was moved out
        made = set(filter(os.path.lexists, overlay.created))
        unfinished = [*changed, *made.intersection(map(overlay.as_seen, _files_being_written()))]
        spoilt = {f"{path}/".startswith(caches) for path in unfinished}
        cached = {path for path in made if f"{path}/".startswith(caches)}
        self._caches = set() if True in spoilt else cached
        self._others = set() if spoilt or _has_empty_folder(made - cached) else made - cached
        overlay.broker.keep(self._caches)

    @direct()
    def at_end(self) -> None:
        """For a program that has run to its end. What it has removed or filled since was a lock, or is for results."""
        overlay = self._overlay
        filled = {os.path.dirname(path) for _, path in overlay.copies() if not os.path.lexists(path)}
        if self._others.isdisjoint(filled) and not any(map(overlay.is_hidden, self._others)):
            overlay.broker.keep(self._caches | self._others)


def _differs(copy: str, path: str) -> bool:
    return os.path.isfile(path) and os.path.isfile(copy) and not filecmp.cmp(copy, path)


def _has_empty_folder(made: set[str]) -> bool:
    outermost = (path for path in made if _is_folder(path) and os.path.dirname(path) not in made)
    return any(not any(names for _, _, names in os.walk(folder)) for folder in outermost)


def _files_being_written() -> Iterator[str]:
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # it has been closed, or is no file
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY:
                yield path_of(descriptor)


def path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.readlink(f"/proc/self/fd/{descriptor}")


def _copy_entry(source: str, destination: str) -> None:
    if _is_folder(source):
        os.mkdir(destination)
    else:
        shutil.copy2(source, destination, follow_symlinks=False)


def _folded(path: str) -> str:
    return unicodedata.normalize("NFD", path).casefold()


def _is_same_entry(one: str, other: str) -> bool:
    return os.path.lexists(other) and os.path.samestat(os.lstat(one), os.lstat(other))


def _ignores_case(path: str) -> bool:
    """Whether it is found under another spelling of the last of its parts that has letters."""
    folder, name = os.path.split(path)
    if name.swapcase() == name:
        return bool(name) and _ignores_case(folder)
    return _is_same_entry(path, os.path.join(folder, name.swapcase()))


def _is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(f"{folder}/")


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)

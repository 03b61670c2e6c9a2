"""Send `open` and the functions of `os` through the overlay. `shutil`, `pathlib`, NumPy and Pillow build on these."""

from __future__ import annotations

import builtins
import contextlib
import functools
import inspect
import io
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from placement_audit.program.guards.broker import FileCall
from placement_audit.program.guards.overlay import direct, is_direct, path_of
from placement_audit.program.session import Session


class FolderEntry:
    """Like `os.DirEntry`, which cannot be made from Python. It asks the guarded functions of `os`."""

    def __init__(self, given: Any, folder: str, name: Any) -> None:
        self.name = name
        self.path = os.path.join(given, name)
        self._absolute = os.path.join(folder, os.fsdecode(name))

    def __fspath__(self) -> Any:
        return self.path

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._absolute) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._absolute) and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return os.path.islink(self._absolute)

    def is_junction(self) -> bool:
        return False

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._absolute, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino


class Entries(Iterator[FolderEntry], contextlib.AbstractContextManager["Entries"]):
    def __init__(self, given: Any, folder: str, names: Iterable[Any]) -> None:
        """`given` is the folder as the program wrote it, and `folder` its absolute path."""
        self._entries = iter([FolderEntry(given, folder, name) for name in names])

    def __next__(self) -> FolderEntry:
        return next(self._entries)

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_READERS = ("stat", "lstat", "access", "readlink", "chdir", "statvfs", "listxattr", "getxattr")
_MODIFIERS = ("chmod", "lchmod", "chown", "lchown", "utime", "truncate", "chflags", "setxattr", "removexattr")
_NOT_FOLLOWING = ("lstat", "readlink", "lchmod", "lchown")
_CHANGING_EVENTS = {f"os.{name}" for name in ("remove", "rename", "rmdir", "link", *_MODIFIERS)}
_BIND_EARLY = ("pathlib", "glob", "tempfile")  # these keep functions of `os` in classes and default arguments


def install(session: Session) -> None:
    overlay, files = session.overlay, _Files(session)
    handlers: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(_READERS, files.read),
        **dict.fromkeys(_MODIFIERS, files.modify),
        **dict.fromkeys(("mkdir", "mkfifo"), files.create),
        **dict.fromkeys(("remove", "unlink", "rmdir"), files.remove),
        **dict.fromkeys(("rename", "replace"), files.rename),
        **dict.fromkeys(("listdir", "scandir"), files.list),
        "fchmod": lambda original, fd, mode, chmod=os.chmod: files.modify(chmod, fd, mode),
        "open": files.open_descriptor,
        "link": files.link,
        "symlink": files.symlink,
        "getcwd": lambda original: overlay.as_seen(original()),
    }
    guarded = [_Guarded(getattr(os, name), handler) for name, handler in handlers.items() if hasattr(os, name)]
    _replace_everywhere({id(each.__wrapped__): each for each in [*guarded, _Guarded(builtins.open, files.open)]})
    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        supported.update([each for each in guarded if each.__wrapped__ in supported])

    def catch_bypass(event: str, arguments: tuple[Any, ...]) -> None:
        is_change = event in _CHANGING_EVENTS or (event == "open" and arguments[2] & _WRITING_FLAGS)
        if is_change and not is_direct():
            for path in arguments[: 2 if event == "os.rename" else 1]:
                with direct():
                    real = "" if isinstance(path, int) else os.path.realpath(os.fsdecode(path))
                    is_at_risk = os.path.lexists(real) and not overlay.is_exempt(real)
                if is_at_risk:
                    session.stop(f"would change {real} in a way that cannot be redirected")

    sys.addaudithook(catch_bypass)


class _Guarded:
    """Takes the place of a built-in function. Like one, it does not become a method in a class."""

    __wrapped__: Any
    autograph_info__ = None

    def __init__(self, original: Callable[..., Any], handler: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self.__module__ = "io" if original is io.open else "os"
        self._handler = handler

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_direct():
            return self.__wrapped__(*args, **kwargs)
        with direct():
            try:
                return self._handler(self.__wrapped__, *args, **kwargs)
            except OSError as error:
                if error.filename is not None and args and isinstance(args[0], str | bytes | os.PathLike):
                    error.filename = os.fspath(args[0])
                raise

    def __reduce__(self) -> str:
        return str(self.__wrapped__.__name__)


class _Files:
    """Each method takes the original function, and then that function's arguments."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._overlay = session.overlay

    def open(self, original: Callable[..., object], file: Any, *args: Any, opener: Any = None, **kwargs: Any) -> Any:
        def through_overlay(path: Any, flags: int) -> int:
            with direct(False):
                return int(opener(path, flags) if opener else os.open(path, flags, 0o666))

        return original(file, *args, opener=through_overlay, **kwargs)

    def open_descriptor(
        self, original: Callable[..., object], path: Any, flags: int, mode: int = 0o777, *, dir_fd: Any = None
    ) -> Any:
        if flags & os.O_ACCMODE != os.O_WRONLY:
            self._session.on_reading(path)
        if not flags & _WRITING_FLAGS:
            return self.read(original, path, flags, mode, dir_fd=dir_fd)
        resolved = self._resolve(path, dir_fd)
        if self._overlay.is_exempt(resolved):
            return original(resolved, flags, mode)
        call = FileCall(original, after=(flags, mode))
        if flags & os.O_EXCL and flags & os.O_CREAT:
            return self._overlay.create(resolved, call)
        keep = not (flags & os.O_TRUNC and flags & os.O_CREAT)
        return self._overlay.write(resolved, call, keep=keep)

    def read(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        if self._overlay.is_empty() or not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
            return original(path, *args, **kwargs)
        resolved = self._resolve(path, kwargs.pop("dir_fd", None), follow=_follows(original, kwargs))
        return original(self._overlay.locate(resolved), *args, **kwargs)

    def modify(self, original: Callable[..., object], path: Any, *args: Any, **kwargs: Any) -> Any:
        resolved = self._resolve(path, kwargs.pop("dir_fd", None), follow=_follows(original, kwargs))
        source = self._overlay.locate(resolved)
        if isinstance(path, int) and (self._overlay.is_exempt(resolved) or not os.path.exists(source)):
            return original(path, *args, **kwargs)  # a temporary file, perhaps one that has no name any more
        os.lstat(source)
        if os.path.islink(source) or not (os.path.isfile(source) or os.path.isdir(source)):
            return None  # a link or a device keeps its times and its mode
        return self._overlay.write(resolved, FileCall(original, (), args, kwargs), keep=True)

    def create(self, original: Callable[..., object], path: Any, *args: Any, dir_fd: Any = None, **kwargs: Any) -> None:
        self._overlay.create(self._resolve(path, dir_fd), FileCall(original, (), args, kwargs))

    def remove(self, original: Callable[..., object], path: Any, *, dir_fd: Any = None) -> None:
        remove = self._overlay.remove_folder if original.__name__ == "rmdir" else self._overlay.remove
        remove(self._resolve(path, dir_fd, follow=False))

    def rename(
        self, original: Callable[..., object], src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None
    ) -> None:
        self._overlay.rename(self._resolve(src, src_dir_fd, follow=False), self._resolve(dst, dst_dir_fd, follow=False))

    def link(self, original: Callable[..., object], src: Any, dst: Any, **options: Any) -> None:
        """Copy, since writing through a hard link would change the file that existed."""
        source = self._overlay.locate(self._resolve(src, options.get("src_dir_fd")))
        self._overlay.create(self._resolve(dst, options.get("dst_dir_fd")), FileCall(shutil.copy2, [source]))

    def symlink(
        self, original: Callable[..., object], src: Any, dst: Any, target_is_directory: Any = False, dir_fd: Any = None
    ) -> None:
        self._overlay.create(self._resolve(dst, dir_fd, follow=False), FileCall(original, [os.fspath(src)]))

    def list(self, original: Callable[..., object], path: Any = None) -> Any:
        if self._overlay.is_empty():
            return original(path)
        folder = self._resolve("." if path is None else path)
        given = "" if isinstance(path, int) else "." if path is None else os.fspath(path)
        names = [os.fsencode(name) if isinstance(given, bytes) else name for name in self._overlay.names_in(folder)]
        return names if original.__name__ == "listdir" else Entries(given, folder, names)

    def _resolve(self, path: Any, dir_fd: int | None = None, *, follow: bool = True) -> str:
        name = path_of(path) if isinstance(path, int) else os.fsdecode(path)
        if not name:
            os.stat(name)  # raises as Python does for an empty path
        return self._overlay.resolve(name if dir_fd is None else os.path.join(path_of(dir_fd), name), follow=follow)


def _follows(original: Callable[..., object], options: dict[str, Any]) -> bool:
    return original.__name__ not in _NOT_FOLLOWING and bool(options.get("follow_symlinks", True))


def _replace_everywhere(replacements: dict[int, _Guarded]) -> None:
    """Also in the modules that have imported these functions by name already."""
    for name, module in list(sys.modules.items()):
        if name in ("posix", "_io") or not inspect.ismodule(module):
            continue
        for key, value in list(vars(module).items()):
            if id(value) in replacements:
                setattr(module, key, replacements[id(value)])
            elif name in _BIND_EARLY and inspect.isclass(value):
                _replace_in_class(value, replacements)


def _replace_in_class(cls: type, replacements: dict[int, _Guarded]) -> None:
    for key, value in list(vars(cls).items()):
        function = value.__func__ if isinstance(value, staticmethod) else value
        if id(function) in replacements:
            setattr(cls, key, replacements[id(function)])
        elif inspect.isfunction(function) and function.__defaults__:
            function.__defaults__ = tuple(replacements.get(id(each), each) for each in function.__defaults__)

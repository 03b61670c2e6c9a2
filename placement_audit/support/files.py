"""Refuse a file that cannot be written before the long work starts, and write one whole or not at all."""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from placement_audit.errors import AuditError


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path with the same suffix, which takes the place of `path` if the block succeeds."""
    given, final = Path(path), Path(os.path.realpath(path))
    scratch = final.with_name(f".{uuid.uuid4().hex}{final.suffix}")
    try:
        if given.exists() and not given.is_file() and not given.is_dir():
            yield given  # a pipe or a device such as /dev/stdout must be written to, not replaced
            return
        yield scratch
        if final.is_file():
            shutil.copymode(final, scratch)
        scratch.replace(final)
    except OSError as error:
        raise AuditError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def copy_into(source: Path, folder: Path) -> None:
    """Copy a folder's contents. No file there is replaced until all have arrived, and others stay."""
    with contextlib.ExitStack() as stack:
        for path in (source, *source.rglob("*")):
            copy = folder / path.relative_to(source)
            if path.is_dir():
                copy.mkdir(exist_ok=True)
            else:
                shutil.copyfile(path, stack.enter_context(replacing(copy)))


def writable_path(name: str) -> Path:
    """`name` as a path that can be written. It is absolute, since an audited script may change directory."""
    path = Path(name).absolute()
    try:
        if path.is_dir() or name.endswith(("/", os.sep)):
            raise AuditError(f"Cannot write {name or repr(name)}: it names a directory.")
        exists, replaced = path.exists(), path.is_file()
        directory = path.resolve().parent
    except (OSError, RuntimeError) as error:  # such as a name that is too long, or a loop of links
        raise AuditError(f"Cannot write {name}: {getattr(error, 'strerror', error)}.") from error
    if (replaced or not exists) and not directory.is_dir():
        raise AuditError(f"Cannot write {name}: there is no directory {directory}.")
    if (exists and not os.access(path, os.W_OK)) or ((replaced or not exists) and not os.access(directory, os.W_OK)):
        raise AuditError(f"Cannot write {name}: permission denied.")
    return path

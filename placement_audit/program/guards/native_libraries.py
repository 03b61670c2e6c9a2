"""Redirect the paths that common native libraries open: h5py, OpenCV, pyarrow, sqlite3 and a few more."""

from __future__ import annotations

import functools
import inspect
import os
import re
import urllib.parse
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from placement_audit.compat import file_access
from placement_audit.compat.patch import patch, when_imported
from placement_audit.program.guards.overlay import direct, is_direct
from placement_audit.program.session import Session
from placement_audit.support.iterables import grouped

# "update" keeps the content; so does "database", which is written beside too. A "prefix" stands for several files.
Access = Literal["read", "write", "update", "database", "prefix", "folder"]

_SCHEME = re.compile(r"([a-z][a-z\d+]*)://")


class NativePaths:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.overlay = session.overlay

    def local(self, value: object, *, writes: bool) -> str | None:
        """The path on this machine that `value` names, if any. A write to a remote path ends the audit."""
        if not isinstance(value, str | bytes | os.PathLike):
            return None
        path = os.fsdecode(value).removeprefix("file://")
        scheme = _SCHEME.match(path)
        if scheme and writes and scheme[1] != "ram":
            self.session.stop(f"would write to {path}")
        return None if scheme or not path else path

    def call(self, value: object, access: Access, action: Callable[[Any], Any]) -> Any:
        """Call `action` on the path to use for `value`. A value that is no local path is passed on as it is."""
        if access == "read" and isinstance(value, list | tuple):
            return action([self.call(each, access, lambda place: place) for each in value])
        path = self.local(value, writes=access != "read")
        if path is None or is_direct():
            return action(value)
        with direct():
            if access in ("read", "update", "database"):
                self.session.on_reading(path)
            if access == "read" and self.overlay.is_empty():
                return action(value)
            place = self._prepared(self.overlay.resolve(path), access)
            return action(os.fsencode(place) if isinstance(value, bytes) else place)

    def _prepared(self, path: str, access: Access) -> str:
        overlay, copy = self.overlay, self.overlay.mirrored(path)
        if access == "read":
            return self._newest(path)
        if access in ("prefix", "folder"):
            os.makedirs(copy if access == "folder" else os.path.dirname(copy), exist_ok=True)
            return copy
        if overlay.is_exempt(path):
            return path
        if access == "database" and os.path.exists(overlay.locate(f"{path}-wal")):
            overlay.write(f"{path}-wal", str, keep=True)
        return overlay.write(path, str, keep=access != "write")

    def _newest(self, path: str) -> str:
        """Where to read a file, a checkpoint's prefix or a folder: native code sees the copy or the original alone."""
        copy = self.overlay.mirrored(path)
        if not os.path.isdir(copy) or not os.path.isdir(path):
            return copy if os.path.exists(f"{copy}.index") else self.overlay.locate(path)
        if os.listdir(path) and not any(os.path.isfile(os.path.join(copy, name)) for name in os.listdir(copy)):
            return self.overlay.locate(path)
        if os.path.exists(self.overlay.locate(fingerprint := os.path.join(path, "fingerprint.pb"))):
            self.overlay.write(fingerprint, str, keep=True)  # it is read along with saved_model.pb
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


class PathArgument(NamedTuple):
    module: str
    functions: str  # with spaces between them
    position: int  # `self` counts; -1 for the last
    keyword: str
    access: Access | Literal["mode", "refused"]  # "mode": as the next argument says


_IMMUTABLE_TYPE = 1 << 8  # in a class's __flags__
_SQLITE_ATTACH = 24
_PATH_ARGUMENTS = [
    ("h5py", "File.__init__", 1, "name", "mode"),
    ("cv2", "imwrite imwritemulti imwriteanimation VideoWriter", 0, "filename", "write"),
    ("cv2", "FileStorage", 0, "filename", "database"),
    ("cv2", "writeOpticalFlow", 0, "path", "write"),
    ("cv2", "imread imreadmulti VideoCapture", 0, "filename", "read"),
    ("pyarrow", "OSFile memory_map", 0, "path", "mode"),
    ("pyarrow", "create_memory_map", 0, "path", "write"),
    ("pyarrow", "output_stream", 0, "source", "write"),
    ("pyarrow", "input_stream", 0, "source", "read"),
    ("pyarrow", "CompressedOutputStream", 0, "stream", "write"),
    ("pyarrow", "ipc.RecordBatchFileWriter.__init__ ipc.RecordBatchStreamWriter.__init__", 1, "sink", "write"),
    ("pyarrow", "ipc.RecordBatchFileReader.__init__ ipc.RecordBatchStreamReader.__init__", 1, "source", "read"),
    ("pyarrow.parquet", "ParquetWriter.__init__", 1, "where", "write"),
    ("pyarrow.parquet", "ParquetFile.__init__", 1, "source", "read"),
    ("pyarrow.parquet", "ParquetDataset.__init__", 1, "path_or_paths", "read"),
    ("pyarrow.parquet", "write_metadata", 1, "where", "database"),
    ("pyarrow.feather", "write_feather", 1, "dest", "write"),
    ("pyarrow.feather", "read_table", 0, "source", "read"),
    ("pyarrow.csv", "write_csv", 1, "output_file", "write"),
    ("pyarrow.csv", "CSVWriter", 0, "sink", "write"),
    ("pyarrow.csv", "read_csv open_csv", 0, "input_file", "read"),
    ("pyarrow.orc", "ORCWriter.__init__", 1, "where", "database"),
    ("pyarrow.dataset", "write_dataset", 1, "base_dir", "folder"),
    ("pyarrow.dataset", "dataset", 0, "source", "read"),
    ("pyarrow.fs", "LocalFileSystem.open_output_stream", 1, "path", "write"),
    ("pyarrow.fs", "LocalFileSystem.open_append_stream", 1, "path", "update"),
    ("pyarrow.fs", "LocalFileSystem.open_input_stream LocalFileSystem.open_input_file", 1, "path", "read"),
    ("pyarrow.fs", "LocalFileSystem.delete_file LocalFileSystem.delete_dir", 1, "path", "refused"),
    ("pyarrow.fs", "LocalFileSystem.delete_dir_contents", 1, "path", "refused"),
    ("pyarrow.fs", "LocalFileSystem.move LocalFileSystem.copy_file", 2, "dest", "refused"),
    ("pyarrow.fs", "copy_files", 1, "destination", "refused"),
    ("polars", "DataFrame.write_csv DataFrame.write_parquet DataFrame.write_ipc", 1, "file", "write"),
    ("polars", "DataFrame.write_json DataFrame.write_ndjson DataFrame.write_avro", 1, "file", "write"),
    ("polars", "LazyFrame.sink_csv LazyFrame.sink_parquet", 1, "path", "write"),
    ("polars", "LazyFrame.sink_ipc LazyFrame.sink_ndjson", 1, "path", "write"),
    ("polars", "read_csv read_parquet read_ipc read_json read_ndjson read_avro", 0, "source", "read"),
    ("polars", "scan_csv scan_parquet scan_ipc scan_ndjson", 0, "source", "read"),
    ("tokenizers", "Tokenizer.save", 1, "path", "write"),
    ("tokenizers", "Tokenizer.from_file", 0, "path", "read"),
    ("safetensors", "safe_open", 0, "filename", "read"),
    ("safetensors.numpy", "save_file", 1, "filename", "write"),
    ("safetensors.tensorflow", "save_file", 1, "filename", "write"),
    ("torch", "save", 1, "f", "write"),
    ("tables", "open_file", 0, "filename", "mode"),
    ("soundfile", "SoundFile.__init__", 1, "file", "mode"),
    ("xgboost", "Booster.save_model", 1, "fname", "write"),
    ("lightgbm", "Booster.save_model", 1, "filename", "write"),
    *((module, *row) for module, rows in file_access.PATH_ARGUMENTS.items() for row in rows),
]


def install(session: Session) -> None:
    paths = NativePaths(session)
    when_imported("sqlite3", functools.partial(_redirect_sqlite, paths))
    for arguments in grouped(map(PathArgument._make, _PATH_ARGUMENTS), lambda argument: argument.module):
        when_imported(arguments[0].module, functools.partial(_redirect_all, paths, arguments))


def _redirect_all(paths: NativePaths, arguments: list[PathArgument], module: object) -> None:
    for argument in arguments:
        for function in argument.functions.split():
            _redirect(module, function, functools.partial(_call, paths, argument))


def _redirect(module: object, function: str, replacement: Callable[..., Any]) -> None:
    *owners, name = function.split(".")
    chain: list[Any] = [module]
    for part in owners:
        chain.append(getattr(chain[-1], part, None))
    if not hasattr(chain[-1], name):  # this release has no such function
        return
    if inspect.isclass(getattr(chain[-1], name)):
        setattr(chain[-1], name, _NativeClass(getattr(chain[-1], name), replacement))
    elif inspect.isclass(chain[-1]) and chain[-1].__flags__ & _IMMUTABLE_TYPE:
        subclass = type(owners[-1], (chain[-1],), {})  # a native class cannot be changed
        setattr(chain[-2], owners[-1], subclass)
        patch(subclass, name, replacement)
    else:
        patch(chain[-1], name, replacement)


def _call(
    paths: NativePaths, argument: PathArgument, original: Callable[..., object], /, *args: Any, **kwargs: Any
) -> Any:
    position, keyword = len(args) - 1 if argument.position < 0 else argument.position, argument.keyword
    is_positional = 0 <= position < len(args)
    if not is_positional and keyword not in kwargs:
        return original(*args, **kwargs)
    path = args[position] if is_positional else kwargs[keyword]
    if argument.access == "refused":
        paths.session.stop(f"would change {path} in a way that cannot be redirected")
    mode = args[position + 1] if len(args) > position + 1 else kwargs.get("mode")

    def call_with(place: Any) -> Any:
        if is_positional:
            return original(*args[:position], place, *args[position + 1 :], **kwargs)
        return original(*args, **{**kwargs, keyword: place})

    return paths.call(path, access_of_mode(mode) if argument.access == "mode" else argument.access, call_with)


class _NativeClass:
    """Takes the place of a class whose constructor cannot be patched."""

    def __init__(self, cls: type, construct: Callable[..., Any]) -> None:
        self._cls = cls
        self._construct = construct

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._construct(self._cls, *args, **kwargs)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._cls)

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (self._cls,)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cls, name)


def _redirect_sqlite(paths: NativePaths, sqlite3: Any) -> None:
    def refuse_other_files(action: int, name: str | None, *details: object) -> int:
        if action == _SQLITE_ATTACH and name not in ("", ":memory:"):
            paths.session.stop("attaches another file to an SQLite database, which cannot be redirected")
        return 0

    def connect(original: Any, database: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(database, str) and database.startswith("file:"):
            uri = urllib.parse.urlsplit(database)
            if uri.path != ":memory:" and "mode=memory" not in uri.query:
                place = paths.place(urllib.parse.unquote(uri.path), "read" if "mode=ro" in uri.query else "database")
                database = f"file:{urllib.parse.quote(place)}?{uri.query}"
        elif database != ":memory:":
            database = paths.place(database, "database")
        connection = original(database, *args, **kwargs)
        connection.set_authorizer(refuse_other_files)
        return connection

    for module in (sqlite3, sqlite3.dbapi2):
        patch(module, "connect", connect)

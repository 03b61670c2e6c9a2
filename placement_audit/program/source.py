"""What the user named on the command line, and how Python or Jupyter would run it."""

from __future__ import annotations

import ast
import builtins
import importlib.util
import inspect
import itertools
import os
import re
import runpy
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Literal

from placement_audit.errors import AuditError
from placement_audit.program.notebook import Compiler, Shell, code_cells
from placement_audit.support import phrases

MAX_LISTED = 12
MAX_ENTRIES_SEARCHED = 5000

_FUNCTION = re.compile(r"(.+\.py):([\w.]+)", re.DOTALL | re.IGNORECASE)
_CHECKABLE_SUFFIXES = (".py", ".ipynb", ".keras", ".h5")


@dataclass(frozen=True)
class Program:
    kind: Literal["script", "notebook", "module", "function", "saved model"]
    name: str  # the path as it was given, or the module's name
    arguments: tuple[str, ...] = ()
    function: str = ""


def identify(subject: str, arguments: Sequence[str], *, is_module: bool = False) -> Program:
    """Tell what `subject` is, and refuse at once what could not be run."""
    if is_module:
        if not all(part.isidentifier() for part in subject.split(".")):
            raise AuditError(f"{subject} is not a module's name, such as package.train: leave out -m for a file.")
        return Program("module", subject, tuple(arguments))
    if named := _FUNCTION.fullmatch(subject):
        _require_valid_python(Path(named[1]))
        return Program("function", named[1], tuple(arguments), named[2])
    path = Path(subject)
    if subject.lower().endswith(".py"):
        _require_valid_python(path)
        return Program("script", subject, tuple(arguments))
    if subject.lower().endswith(".ipynb"):
        code_cells(_read(path), subject)
        return Program("notebook", subject, tuple(arguments))
    if os.path.isdir(path) and not _is_saved_model(path):  # noqa: PTH112 (Path raises on long names)
        raise AuditError(_folder_message(path))
    return Program("saved model", subject, tuple(arguments))


def plain_script(subject: str, arguments: Sequence[str]) -> Program:
    """A script for `run`, under any name. Its syntax is left to Python, whose message the user should get."""
    try:
        start = _read(Path(subject), 1024)
    except AuditError as error:
        hint = " Leave out `python`: name the script itself." if subject.startswith("python") else ""
        raise AuditError(f"{error}{hint}") from error
    if subject.endswith(".ipynb"):
        raise AuditError(f"{subject} is a notebook: use `check`, or call audit(model, x, y, observe=True) in a cell.")
    if b"\0" in start:
        raise AuditError(f"{subject} is not a Python script; for a saved model, use `placement-audit check`.")
    return Program("script", subject, tuple(arguments))


def _read(path: Path, size: int = -1) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise AuditError(f"{path} is not a regular file.")
        with path.open("rb") as stream:
            return stream.read(size)
    except OSError as error:
        raise AuditError(f"Cannot read {path}: {error.strerror or error}.") from error


def _require_valid_python(path: Path) -> None:
    try:
        compile(_read(path), str(path), "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise AuditError(f"{path} is not valid Python: {error}.") from error


def _is_saved_model(folder: Path) -> bool:
    if (folder / "metadata.json").is_file() and (folder / "config.json").is_file():
        return True
    return (folder / "saved_model.pb").is_file() or (folder / "saved_model.pbtxt").is_file()


def _folder_message(folder: Path) -> str:
    entries = itertools.islice(itertools.chain(folder.glob("*"), folder.glob("*/*")), MAX_ENTRIES_SEARCHED)
    visible = [entry for entry in entries if not any(part[0] in "._" for part in entry.relative_to(folder).parts)]
    found = [entry for entry in visible if entry.suffix in _CHECKABLE_SUFFIXES or _is_saved_model(entry)]
    names = [phrases.printable(str(entry)) for entry in sorted(found, key=lambda entry: (len(entry.parts), entry))]
    if not names:
        return f"{folder} is not a SavedModel (it has no saved_model.pb), and holds no script, notebook or model."
    return f"{folder} is a folder: name one of {phrases.join_truncated(names, MAX_LISTED)}."


def compile_plainly(source: str | bytes | ast.Module, filename: str) -> CodeType:
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT if ".ipynb:cell " in filename else 0
    code: CodeType = compile(source, filename, "exec", flags, dont_inherit=True)
    return code


def run_script(program: Program, compiler: Compiler = compile_plainly, name: str = "__main__") -> ModuleType:
    path = os.path.abspath(program.name)  # noqa: PTH100 (Python resolves no links here)
    _set_arguments_and_path(program, Path(path).resolve().parent)
    module = ModuleType(name)
    loader = SourceFileLoader(name, path)
    vars(module).update(__file__=path, __loader__=loader, __cached__=None, __builtins__=builtins)
    if name == "__main__" or name not in sys.modules:
        sys.modules[name] = module
    exec(compiler(loader.get_data(path), path), vars(module))
    return module


def run_module(program: Program) -> None:
    _set_arguments_and_path(program, Path.cwd())
    try:
        spec = importlib.util.find_spec(program.name)
    except ModuleNotFoundError as error:
        if not f"{program.name}.".startswith(f"{error.name}."):
            raise
        spec = None
    if spec is None:
        raise AuditError(f"There is no module {program.name} in this folder or this environment.")
    runpy.run_module(program.name, run_name="__main__", alter_sys=True)


def run_notebook(program: Program, compiler: Compiler, note: Callable[[str, bool], None]) -> None:
    path = Path(program.name).absolute()
    os.chdir(path.parent)
    _set_arguments_and_path(program, path.parent)
    module = sys.modules["__main__"] = ModuleType("__main__")
    Shell(vars(module), compiler, note).run_notebook(path)


def call_function(program: Program, compiler: Compiler) -> tuple[Any, ...]:
    """Import the file of `file.py:name`, and return the subject that `name` gives, followed by its inputs."""
    name, stem = program.function, Path(program.name).stem
    value: Any = run_script(program, compiler, stem)
    functions = [key for key, each in vars(value).items() if getattr(each, "__module__", "") == stem]
    for part in name.split("."):
        if not hasattr(value, part):
            raise AuditError(f'{program.name} defines no "{name}". It has: {", ".join(functions) or "no functions"}.')
        value = getattr(value, part)
    if inspect.isfunction(value) or inspect.isclass(value):
        try:
            inspect.signature(value).bind()
        except TypeError:
            raise AuditError(f'"{name}" must take no arguments, and return a model or (model, x, y).') from None
        value = value()
    if value is None or (isinstance(value, tuple | list) and not value):
        raise AuditError(f'"{name}" returned nothing: it must return a model, or (model, x, y).')
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _set_arguments_and_path(program: Program, folder: Path) -> None:
    sys.argv[:] = [program.name, *program.arguments]
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, str(folder))

"""Read a notebook, and run its cells as IPython would."""

from __future__ import annotations

import ast
import asyncio
import builtins
import inspect
import json
import linecache
import os
import re
import shlex
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any

from placement_audit.compat.frames import user_place
from placement_audit.errors import AuditError
from placement_audit.support import phrases

Compiler = Callable[[str | bytes, str], CodeType]

SHELL = "__placement_audit_shell__"  # the name under which a cell's code finds the `Shell` that runs it

_MAGIC = re.compile(r"(?P<indent>\s*)(?:(?P<target>[\w.,\s()\[\]]+?)\s*=\s*)?(?P<command>[%!].*)", re.DOTALL)
_AUTOMAGIC = re.compile(r"(?P<indent>\s*)(?P<command>(?:pip|conda|cd|ls|mkdir|rm|cp|mv|cat|env|run|matplotlib)\s.*)")
_HELP = re.compile(r"\s*(\?{1,2}[\w.*%]+|[\w.*%]+\?{1,2})\s*")
_TIMED = re.compile(r"%(?:time|timeit|prun)\s+(?:-[nrpls]\s*\w+\s+|-[qoc]\s+)*(?P<code>.+)", re.DOTALL)
_WRAPPING_CELL_MAGICS = ("time", "timeit", "capture", "prun")
# These change only how the notebook looks or reloads.
_WITHOUT_EFFECT = re.compile(r"matplotlib|(?:re|un)?load_ext|autoreload|aimport|config|tensorflow_version|precision")
_RUNS_PYTHON = re.compile(
    r"%%python|!\s*\S+\.py\b|.*(?<![\w-])python[\d.]*\s+(?!-m\s+(?:pip|spacy|nltk|venv)\b|-V|--version)", re.DOTALL
)


def code_cells(content: bytes, name: str) -> dict[int, str]:
    """By their position among all cells, from 1. Raises `AuditError` unless `content` is a Python notebook."""
    try:
        document = json.loads(content)
        kernel = document.get("metadata", {}).get("kernelspec", {})
        language = str(kernel.get("language", "python"))
        cells = enumerate(document["cells"], 1)
        found = {number: "".join(cell["source"]) for number, cell in cells if cell["cell_type"] == "code"}
    except (ValueError, RecursionError) as error:
        raise AuditError(f"{name} is not a notebook: it is not valid JSON ({error}).") from error
    except (AttributeError, KeyError, TypeError) as error:
        raise AuditError(f"{name} is not a notebook of format 4: open it in Jupyter, and save it again.") from error
    if not language.lower().startswith("python"):
        raise AuditError(f"{name} is a notebook in {language}, not Python.")
    return found


def to_python(text: str) -> str:
    """The cell as Python with the same line numbers. A magic becomes a call of the `Shell`."""
    lines = text.replace("\r\n", "\n").split("\n")
    for number, line in enumerate(lines):
        if line.lstrip().startswith("%%"):
            if line.split()[0][2:] not in _WRAPPING_CELL_MAGICS:
                body = "\n".join(lines[number + 1 :])
                return "\n" * number + f"{SHELL}.cell_magic({line.strip()!r}, {body!r})"
            lines[number] = ""
        elif line.strip() and not line.lstrip().startswith("#"):
            break
    if next((line for line in lines if line.strip()), "")[:1].isspace():
        lines = textwrap.dedent("\n".join(lines)).split("\n")
    # Only Python's parser knows whether a line that starts with % is a magic, or part of a string or an expression.
    while (refused := _first_bad_line(lines)) is not None and _translate(lines, refused):
        pass
    return "\n".join(lines)


def _first_bad_line(lines: list[str]) -> int | None:
    try:
        ast.parse("\n".join(lines))
    except SyntaxError as error:
        return min(error.lineno or 1, len(lines)) - 1
    return None


def _translate(lines: list[str], reported: int) -> bool:
    """Replace the magic at a line that Python refused. Returns False if there is none."""
    last = reported
    while lines[last].endswith("\\") and last + 1 < len(lines):
        last += 1
    line = " ".join(part.removesuffix("\\") for part in lines[reported : last + 1])
    indent = line[: len(line) - len(line.lstrip())]
    if _HELP.fullmatch(line):
        python = "pass"
    elif magic := _MAGIC.fullmatch(line) or _AUTOMAGIC.fullmatch(line):
        command, target = magic["command"].strip(), magic.groupdict().get("target")
        timed = _TIMED.fullmatch(command)
        python = timed["code"] if timed else f"{SHELL}.line_magic({command!r})"
        python = f"{target} = {python}" if target else python
    else:
        return False
    lines[reported : last + 1] = [indent + python, *[""] * (last - reported)]
    return True


@dataclass
class Shell:
    namespace: dict[str, Any]
    compiler: Compiler
    note: Callable[[str, bool], None]  # gets a sentence on what was skipped, and whether that may have hidden a step

    def run_notebook(self, path: Path) -> None:
        self.namespace[SHELL] = self
        vars(builtins).update(get_ipython=lambda: self, display=lambda *values, **options: None)
        for number, text in code_cells(path.read_bytes(), str(path)).items():
            name = f"{path}:cell {number}"
            python = to_python(text)
            # AutoGraph and the report read source through linecache, which keeps an entry that has no time.
            linecache.cache[name] = (len(python), None, [f"{line}\n" for line in python.split("\n")], name)
            result = eval(self.compiler(python, name), self.namespace)
            if inspect.iscoroutine(result):
                asyncio.run(result)

    def line_magic(self, command: str) -> Any:
        name, _, rest = command.removeprefix("%").partition(" ")
        rest = rest.strip()
        if _WITHOUT_EFFECT.fullmatch(name):
            return None
        if name == "cd":
            return os.chdir(Path(self._words(rest)[-1] if rest else "~").expanduser())
        if name == "pwd":
            return str(Path.cwd())
        if name in ("env", "set_env") and (setting := re.fullmatch(r"(\w+)\s*[= ]\s*(.*)", rest)):
            return os.environ.update({setting[1]: self._expanded(setting[2])})
        if name == "run" and (words := self._words(rest.removeprefix("-i "))) and not words[0].startswith("-"):
            return self._run_file(*words)
        self._skip(command, hides_steps=name == "run" or bool(_RUNS_PYTHON.match(command)))
        return []  # what `files = !ls` would be with no output

    def cell_magic(self, command: str, body: str) -> None:
        name, *words = self._words(command[2:]) or [""]
        if name in ("writefile", "file") and words:
            with Path(words[-1]).open("a" if "-a" in words else "w", encoding="utf-8") as stream:
                stream.write(f"{body}\n")
        else:
            self._skip(command, hides_steps=bool(_RUNS_PYTHON.match(f"{command}\n{body}")))

    # A notebook that was converted to code and back calls these three by name.

    def run_line_magic(self, name: str, line: str) -> Any:
        return self.line_magic(f"%{name} {line}")

    def run_cell_magic(self, name: str, line: str, body: str) -> None:
        exec(self.compiler(to_python(f"%%{name} {line}\n{body}"), "<cell magic>"), self.namespace)

    def system(self, command: str) -> None:
        self.line_magic(f"!{command}")

    def _run_file(self, name: str, *arguments: str) -> None:
        path = Path(name).absolute()
        if path.suffix == ".ipynb":
            return self.run_notebook(path)
        outer, sys.argv = sys.argv, [name, *arguments]
        try:
            self.namespace["__file__"] = str(path)
            exec(self.compiler(path.read_bytes(), str(path)), self.namespace)
        except SystemExit as stop:
            if stop.code:
                raise
        finally:
            sys.argv = outer
        return None

    def _skip(self, command: str, *, hides_steps: bool) -> None:
        self.note(f"`{phrases.shortened(command)}` at {user_place()} was skipped.", hides_steps)

    def _words(self, text: str) -> list[str]:
        return shlex.split(self._expanded(text))

    def _expanded(self, text: str) -> str:
        """Fill in `{name}` and `$name` from the notebook's variables."""
        return re.sub(r"\{(\w+)\}|\$(\w+)", lambda found: str(self.namespace.get(found[1] or found[2], found[0])), text)

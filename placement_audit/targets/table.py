"""A kernel registry, searched as TensorFlow searches its own."""

from __future__ import annotations

import itertools
import math
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TypeVar
from urllib.parse import quote, unquote

from placement_audit.targets.kernels import DEVICES, DTYPE_NAMES, Attrs, Kernel, Value

# Kernels as lines of text, for the shipped tables and for snapshots.
#
#     OP DEVICE [ATTR=VALUES]... [@HOST_MEMORY_ARG]... [!PRIORITY]
#
# `T=float32|int32` is one kernel that allows both dtypes. `T={float32,int32}` is two kernels, expanded as a shell
# would; the two differ for list attrs. A value is a dtype's name, an integer, `true`, `false`, or `'` and a percent-
# encoded string. In a table that amends another, a line that starts with `-` takes kernels away.

REMOVED = "-"
MAX_KERNELS_PER_LINE = 10_000

_VALUE = r"(?:-?\d{1,20}|[a-z]\w*|'[\w%.~-]*)"
_ALLOWED = rf"(?:{_VALUE}(?:\|{_VALUE})*)?"
_LINE = re.compile(
    rf"(?P<op>\w[\w>.]*) (?P<device>{'|'.join(DEVICES)})"
    rf"(?P<constraints>(?: \w+=(?:\{{{_ALLOWED}(?:,{_ALLOWED})+\}}|{_ALLOWED})){{0,32}})"
    r"(?P<host_memory>(?: @\w+)*)(?: !(?P<priority>-?\d{1,10}))?",
    re.ASCII,
)
_BOOLEANS = {"true": True, "false": False}
_DTYPES = frozenset(DTYPE_NAMES.values())

# For each constrained attr, the alternatives between the braces.
_Choices = tuple[frozenset[str], ...]
_T = TypeVar("_T")


def parse_line(line: str) -> list[Kernel]:
    """The kernels that a line stands for. Raises `ValueError` if it is malformed."""
    found = _LINE.fullmatch(line)
    if not found:
        raise ValueError(f"{line[:60]!r} is not a kernel")
    choices = {
        attr: [tuple(_parse_value(text) for text in one.split("|") if text) for one in values.strip("{}").split(",")]
        for attr, _, values in (field.partition("=") for field in found["constraints"].split())
    }
    if math.prod(map(len, choices.values())) > MAX_KERNELS_PER_LINE:
        raise ValueError(f"{line[:60]!r} stands for more than {MAX_KERNELS_PER_LINE:,} kernels")
    host_memory = tuple(field[1:] for field in found["host_memory"].split())
    priority = int(found["priority"] or 0)
    return [
        Kernel(found["op"], found["device"], dict(zip(choices, allowed, strict=True)), host_memory, priority)
        for allowed in itertools.product(*choices.values())
    ]


def format_kernels(kernels: Iterable[Kernel]) -> list[str]:
    """Few, sorted lines that stand for exactly these kernels, whatever their order."""
    families: dict[tuple[str, str, tuple[str, ...], str], Counter[_Choices]] = {}
    for kernel in kernels:
        attrs = tuple(sorted(kernel.constraints))
        tail = "".join(f" @{arg}" for arg in kernel.host_memory) + (f" !{kernel.priority}" if kernel.priority else "")
        row = tuple(frozenset(["|".join(map(_format_value, kernel.constraints[attr]))]) for attr in attrs)
        families.setdefault((kernel.op, kernel.device, attrs, tail), Counter())[row] += 1
    lines = []
    for (op, device, attrs, tail), rows in families.items():
        while rows:  # a kernel that is registered twice goes round again
            for row in merge_rows(set(rows), len(attrs)):
                fields = "".join(f" {attr}={_braces(choices)}" for attr, choices in zip(attrs, row, strict=True))
                lines.append(f"{op} {device}{fields}{tail}")
            rows -= Counter(set(rows))
    return sorted(lines)


def merge_rows(rows: set[tuple[frozenset[_T], ...]], width: int) -> set[tuple[frozenset[_T], ...]]:
    """Join rows that differ in one column alone, a column at a time. A row stands for the product of its columns."""
    for column in range(width):
        joined: dict[tuple[frozenset[_T], ...], set[_T]] = {}
        for row in rows:
            joined.setdefault(row[:column] + row[column + 1 :], set()).update(row[column])
        rows = {(*rest[:column], frozenset(choices), *rest[column:]) for rest, choices in joined.items()}
    return rows


def _braces(choices: frozenset[str]) -> str:
    text = ",".join(sorted(choices))
    return f"{{{text}}}" if len(choices) > 1 else text


def _format_value(value: Value) -> str:
    if isinstance(value, int):
        return str(value).lower()
    return value if value in _DTYPES else "'" + quote(value, safe="")


def _parse_value(text: str) -> Value:
    if text[0] == "'":
        return unquote(text[1:])
    return _BOOLEANS.get(text, text) if text[0].isalpha() else int(text)


class KernelTable:
    """Kernels by op, made from such lines. An op's lines are parsed when it is first asked for."""

    def __init__(self, lines: Iterable[str]) -> None:
        self.lines = tuple(lines)
        self.fingerprint = zlib.crc32("\n".join(self.lines).encode())
        self._by_op: dict[str, list[str]] = {}
        self._parsed: dict[str, tuple[Kernel, ...]] = {}
        for line in self.lines:
            self._by_op.setdefault(line.partition(" ")[0].removeprefix(REMOVED), []).append(line)

    @classmethod
    def of(cls, kernels: Iterable[Kernel]) -> KernelTable:
        return cls(format_kernels(kernels))

    def __iter__(self) -> Iterator[Kernel]:
        for op in sorted(self._by_op):
            yield from self.kernels_for(op)

    def ops(self) -> list[str]:
        """Every op with a kernel on some device, sorted."""
        return [op for op in sorted(self._by_op) if self.knows(op)]

    def knows(self, op: str) -> bool:
        """Whether the op has a kernel on any device."""
        lines = self._by_op.get(op, ())
        removes = any(line.startswith(REMOVED) for line in lines)
        return bool(self.kernels_for(op) if removes else lines)

    def kernels_for(self, op: str) -> tuple[Kernel, ...]:
        """The op's kernels on every device. One that is registered twice is listed twice."""
        if op not in self._parsed:
            kernels: Counter[Kernel] = Counter()
            for line in self._by_op.get(op, ()):
                if line.startswith(REMOVED):
                    kernels.subtract(parse_line(line.removeprefix(REMOVED)))
                else:
                    kernels.update(parse_line(line))
            self._parsed[op] = tuple(kernels.elements())
        return self._parsed[op]

    def find(self, op: str, device_type: str, attrs: Attrs) -> Kernel | None:
        """The kernel that serves a node: TensorFlow's `FindKernelRegistration`. Of a tie, the first."""
        return next(iter(self.best_matches(op, device_type, attrs)), None)

    def best_matches(self, op: str, device_type: str, attrs: Attrs) -> tuple[Kernel, ...]:
        """The kernels with the best claim to a node. If `attrs` is complete, TensorFlow raises on more than one."""
        matching = [kernel for kernel in self.kernels_for(op) if kernel.matches(attrs)]
        if own := [kernel for kernel in matching if kernel.device == device_type]:
            top = max(kernel.priority for kernel in own)
            return tuple(kernel for kernel in own if kernel.priority == top)
        if device_type.endswith("_JIT"):  # a compiler, not a device: DEFAULT kernels do not serve it
            return ()
        return tuple(kernel for kernel in matching if kernel.device == "DEFAULT")

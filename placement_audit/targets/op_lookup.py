"""What a device accepts for an op, in the form that people look it up: dtypes, not registrations."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable
from typing import NamedTuple

from placement_audit.support.iterables import grouped
from placement_audit.targets.kernels import DTYPE_NAMES, Kernel, Value
from placement_audit.targets.table import KernelTable, merge_rows

_FAMILIES = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128", "int", "uint", "bool")


class Signature(NamedTuple):
    """Every combination of these attr values has a kernel, which keeps these arguments in host memory."""

    attrs: tuple[tuple[str, tuple[Value, ...]], ...]
    host_memory: tuple[str, ...]

    def __str__(self) -> str:
        accepts = "; ".join(f"{attr}: {', '.join(map(_spell, values))}" for attr, values in self.attrs) or "any dtype"
        return f"{accepts} (host memory: {', '.join(self.host_memory)})" if self.host_memory else accepts


class KernelChange(NamedTuple):
    op: str
    removed: list[Signature]
    added: list[Signature]


def signatures(table: KernelTable, op: str, device_type: str = "GPU") -> list[Signature]:
    """Empty if the device cannot run the op."""
    return _merged(_cases(table, op, device_type))


def supported(table: KernelTable) -> dict[str, list[Signature]]:
    """Every op that the GPU can run."""
    return {op: found for op in table.ops() if (found := signatures(table, op))}


def changes(old: KernelTable, new: KernelTable, ops: Iterable[str] | None = None) -> list[KernelChange]:
    """How the GPU's support differs, for these ops or for all."""
    found = []
    for op in sorted({*old.ops(), *new.ops()}) if ops is None else ops:
        before, after = _cases(old, op, "GPU"), _cases(new, op, "GPU")
        if before != after:
            found.append(KernelChange(op, _merged(before - after), _merged(after - before)))
    return found


def _cases(table: KernelTable, op: str, device_type: str) -> set[Signature]:
    """One signature for each combination of values that a kernel serves."""
    kernels = [kernel for kernel in table.kernels_for(op) if kernel.device in (device_type, "DEFAULT")]
    cases = set()
    for kernel in kernels:
        preferred = [other for other in kernels if _rank(other) > _rank(kernel)]
        preferred = [other for other in preferred if other.constraints.keys() <= kernel.constraints.keys()]
        for values in itertools.product(*kernel.constraints.values()):
            attrs = dict(zip(kernel.constraints, values, strict=True))
            if not any(other.matches(attrs) for other in preferred):
                host_memory = kernel.host_memory if device_type != "CPU" else ()
                cases.add(Signature(tuple((attr, (value,)) for attr, value in attrs.items()), host_memory))
    return cases


def _rank(kernel: Kernel) -> tuple[bool, int]:
    return kernel.device != "DEFAULT", kernel.priority


def _merged(cases: set[Signature]) -> list[Signature]:
    merged = []
    for family in grouped(cases, lambda case: (tuple(dict(case.attrs)), case.host_memory)):
        names = list(dict(family[0].attrs))
        for row in merge_rows({tuple(frozenset(values) for _, values in case.attrs) for case in family}, len(names)):
            columns = (tuple(sorted(values, key=_order)) for values in row)
            merged.append(family[0]._replace(attrs=tuple(zip(names, columns, strict=True))))
    return sorted(merged, key=lambda signature: (len(signature.host_memory), str(signature)))


def _order(value: Value) -> tuple[int, int, str]:
    """Floats first, and within a family the narrow before the wide."""
    text = str(value)
    family = next((i for i, prefix in enumerate(_FAMILIES) if text.startswith(prefix)), len(_FAMILIES))
    return family, len(text), text


def _spell(value: Value) -> str:
    return value if isinstance(value, str) and value in DTYPE_NAMES.values() else json.dumps(value)

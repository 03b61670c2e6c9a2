"""Refuse a graph that is too large or too deep, before any of it is built."""

from __future__ import annotations

from collections.abc import Mapping

from placement_audit.errors import AuditError
from placement_audit.ir.trace import MAX_NESTING, Function

MAX_OPS = 2_000_000  # ResNet50's training step has about 15,000


def check_limits(functions: Mapping[str, Function], entry: str) -> None:
    sizes: dict[str, int] = {}

    def size(name: str, depth: int) -> int:
        if depth > MAX_NESTING:
            raise AuditError(f"Functions are recursive, or nest more than {MAX_NESTING} deep, which is the limit.")
        if name not in sizes:
            nodes = functions[name].nodes
            total = len(nodes)
            for node in nodes:
                for callee in node.kind.callees:
                    total += size(callee, depth + 1)
            sizes[name] = total
        return sizes[name]

    if size(entry, 0) > MAX_OPS:
        raise AuditError(f"With its calls inlined, the graph has more than {MAX_OPS:,} ops, which is the limit.")

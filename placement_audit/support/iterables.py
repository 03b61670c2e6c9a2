"""Deduplicate, group and search, always in the order in which the items come, so that output is stable."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def unique(items: Iterable[Item | None]) -> tuple[Item, ...]:
    """Each item once, and None left out."""
    return tuple(item for item in dict.fromkeys(items) if item is not None)


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def reachable(starts: Iterable[Item], neighbours: Callable[[Item], Iterable[Item]]) -> Iterator[Item]:
    """The starts and all that they lead to, each once, nearest first."""
    pending = list(dict.fromkeys(starts))
    seen = set(pending)
    for item in pending:
        yield item
        for other in neighbours(item):
            if other not in seen:
                seen.add(other)
                pending.append(other)

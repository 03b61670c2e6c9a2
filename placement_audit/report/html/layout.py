"""Lay the outline out for SVG: layers down the left, and beside each whatever it sends to the CPU.

One block to a row keeps the picture narrow and the layout linear. Links that skip rows run in lanes on the left, as
in a commit graph.
"""

from __future__ import annotations

import itertools
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from placement_audit.graph.trace import LayerInfo
from placement_audit.report import summary
from placement_audit.report.records import PlacedOp, ReportRecord
from placement_audit.report.summary import LayerRow
from placement_audit.support import phrases
from placement_audit.support.iterables import grouped, unique

MAX_UNFOLDED = 14  # a model with no more layers than this is drawn whole
MAX_SINGLED_OUT = 8
MAX_STAGES = 10
MAX_SOURCES = 8  # layers followed through one op that belongs to none
MAX_LANES = 8

_TOP, _ROW_GAP, _LANE = 24, 16, 11  # pixels
_NAME_WIDTH, _CAPTION_WIDTH, _STATUS_WIDTH, _SIDE_TEXT_WIDTH = 32, 29, 16, 30  # characters of the monospaced font


class Block:
    """One layer, a fold of several, or a part of the step that is in no layer. `trouble` is drawn beside it."""

    def __init__(self, rows: Sequence[LayerRow], trouble: Sequence[PlacedOp]) -> None:
        first, stages = rows[0], {_stage(row) for row in rows}
        self.folded = len(rows) > 1
        self.status = min((row.status for row in rows), key=summary.STATUSES.index)
        self.device = summary.one_device({row.device for row in rows if row.device})
        self.side = _side(trouble) if trouble else None
        name, caption = first.name, first.kind
        if self.folded:
            name, caption = f"{stages.pop()}*" if len(stages) == 1 else f"{name} …", f"{len(rows):,} layers"
            if self.status != "clean":
                caption += f", {sum(row.status != 'clean' for row in rows):,} with findings"
            elif kinds := Counter(row.kind for row in rows if row.kind).most_common():
                caption += f": {', '.join(kind for kind, _ in kinds)}"
        self.name = _fit(name, _NAME_WIDTH, keep_end=True)
        self.caption = _fit(caption, _CAPTION_WIDTH + (_STATUS_WIDTH if self.status == "clean" else 0))
        self.tooltip = " to ".join(dict.fromkeys((first.name, rows[-1].name))) + f"; {caption}"


class SideBox(NamedTuple):
    """The box beside a block: the ops that run on the CPU, or cannot run at all."""

    role: str
    ops: str
    caption: str
    tooltip: str
    crossing: str  # the size on the arrow; empty where nothing is known to cross
    thickness: float


class Drawing:
    """The blocks, and the links between them as SVG path data: their `lines`, and their arrows' `heads`."""

    box_width, box_height, bridge, side_width = 340, 42, 130, 250

    def __init__(self, report: ReportRecord, rows: Sequence[LayerRow]) -> None:
        self.blocks, links = outline(report, rows)
        lanes = _lanes(sorted((tail, head) for tail, head in links if head != tail + 1))
        self.left = left = 2 + (_LANE * (max(lanes.values()) + 2) if lanes else 0)
        self.has_sides = any(block.side for block in self.blocks)
        self.width = left + self.box_width + (self.bridge + self.side_width if self.has_sides else 0) + 6
        self.height = self.top_of(len(self.blocks)) - _ROW_GAP + 6
        self.lines, self.heads, self.links_left_out = "", "", 0
        for tail, head in sorted(links):
            if head == tail + 1:
                x, y = left + self.box_width // 2, self.top_of(head)
                self.lines += f"M{x} {y - _ROW_GAP}V{y - 5}"
                self.heads += f"M{x} {y}l-4 -6h8z"
            elif tail in lanes:
                x, start, end = left - _LANE * (lanes[tail] + 2), self.top_of(tail) + 30, self.top_of(head) + 12
                turn = 6 if end > start else -6
                self.lines += f"M{left} {start}H{x + 6}q-6 0 -6 {turn}V{end - turn}q0 {turn} 6 {turn}H{left - 5}"
                self.heads += f"M{left} {end}l-6 -4v8z"
            else:
                self.links_left_out += 1

    def top_of(self, row: int) -> int:
        return _TOP + row * (self.box_height + _ROW_GAP)


def outline(report: ReportRecord, rows: Sequence[LayerRow]) -> tuple[list[Block], set[tuple[int, int]]]:
    """The blocks in the model's order, and the pairs of them that the forward pass connects."""
    # A container's own ops, such as a residual sum, lie between its layers: they are drawn as connections.
    containers = {layer.parent for layer in report.layer_records}
    rows = [row for row in rows if row.name not in containers or row.status != "clean" or row.device == "CPU"]
    by_layer: dict[str | None, list[PlacedOp]] = defaultdict(list)
    for op in report.op_records:
        by_layer[op.layer].append(op)
    runs = not summary.never_runs(report)
    folds = list(_folds(rows, _singled_out(report, rows)))
    blocks = [Block(fold, [op for row in fold for op in _trouble(row, by_layer[row.name], runs)]) for fold in folds]
    block_of = {row.name: number for number, fold in enumerate(folds) for row in fold}
    loose = _loose_blocks(by_layer[None], summary.best_status(report), runs)
    return blocks + [block for block in loose if block.side or not blocks], _links(report, block_of)


def _trouble(row: LayerRow, ops: Sequence[PlacedOp], runs: bool) -> list[PlacedOp]:
    """Host work is drawn only where it is all that the layer does, as when the user pinned it to the CPU."""
    flagged = [op for op in ops if op.role in ("conflict", "unknown") or (runs and op.role == "fallback")]
    return flagged or [op for op in ops if row.device == "CPU" and op.role == "host-work" and op.bytes]


def _loose_blocks(ops: Sequence[PlacedOp], best: str, runs: bool) -> Iterator[Block]:
    parts = grouped(ops, summary.phase_name)
    for members in parts:
        is_whole = len(parts) == 1 and members[0].phase in ("forward", None)
        name = "the step" if is_whole else summary.phase_name(members[0])
        layer = LayerInfo(name, f"{phrases.count(len(members), 'op')} in no layer")
        row = summary.summarise(layer, members, (), best, runs=runs)
        yield Block([row], _trouble(row, members, runs) if row.status != best else ())


def _singled_out(report: ReportRecord, rows: Sequence[LayerRow]) -> set[str]:
    """Every finding's first layer comes before any finding's second."""
    if len(rows) <= MAX_UNFOLDED:
        return {row.name for row in rows}
    serious = [finding.layers for finding in report.findings if finding.severity != "note"]
    named = [name for turn in range(3) for layers in serious for name in layers[turn : turn + 1]]
    off_device = [row.name for row in rows if row.status == "clean" and row.device == "CPU"]
    return {*unique(named + off_device)[:MAX_SINGLED_OUT], rows[0].name, rows[-1].name}


def _folds(rows: Sequence[LayerRow], alone: set[str]) -> Iterator[list[LayerRow]]:
    """A fold is cut into the stages that its names show, such as conv2_* and conv3_*, where those are few."""
    for single, group in itertools.groupby(rows, key=lambda row: row.name in alone):
        members = list(group)
        stages = [list(stage) for _, stage in itertools.groupby(members, key=_stage)]
        if single:
            yield from ([row] for row in members)
        else:
            yield from stages if len(stages) <= MAX_STAGES and len(members) >= 3 * len(stages) else [members]


def _stage(row: LayerRow) -> str:
    match = re.match(r"[^/]*/|[^_]*_", row.name)
    return match[0] if match else row.name


def _links(report: ReportRecord, block_of: dict[str, int]) -> set[tuple[int, int]]:
    forward = {op.name: op for op in report.op_records if op.phase in ("forward", None)}
    tails: dict[str, list[str]] = defaultdict(list)
    for edge in report.edge_records:
        if edge.kind == "data" and edge.head in forward and edge.tail in forward:
            tails[edge.head].append(edge.tail)
    # For each op, the blocks whose output it carries: its own, or for an op in no block, those that feed it.
    carries = {name: {block_of[op.layer]} for name, op in forward.items() if op.layer in block_of}
    links: set[tuple[int, int]] = set()
    for name, op in forward.items():
        sources = {block for tail in tails.get(name, ()) for block in carries.get(tail, ())}
        if op.layer is None or op.layer not in block_of:
            carries[name] = set(sorted(sources)[-MAX_SOURCES:])
        else:
            links.update((source, block_of[op.layer]) for source in sources if source != block_of[op.layer])
    return links


def _lanes(skips: Sequence[tuple[int, int]]) -> dict[int, int]:
    """A lane for each block's skipping links, the shortest nearest the boxes. A link leaves below where one enters."""
    spans: dict[int, set[int]] = defaultdict(set)
    for tail, head in skips:
        low, high = sorted((2 * tail + 1, 2 * head))
        spans[tail].update(range(low, high + 1))
    taken: list[set[int]] = [set() for _ in range(MAX_LANES)]
    lanes = {}
    for tail in sorted(spans, key=lambda tail: len(spans[tail])):
        free = next((lane for lane, used in enumerate(taken) if used.isdisjoint(spans[tail])), None)
        if free is not None:
            lanes[tail] = free
            taken[free] |= spans[tail]
    return lanes


def _side(trouble: Sequence[PlacedOp]) -> SideBox:
    role = min((op.role for op in trouble), key=("conflict", "fallback", "unknown", "host-work").index)
    ops = sorted((op for op in trouble if op.role == role), key=lambda op: -op.bytes * (op.repeats or 1))
    types = unique(op.op for op in ops)
    crossing = sum(op.bytes * (op.repeats or 1) for op in ops) if role in ("fallback", "host-work") else 0
    endless = any(op.repeats is None for op in ops)
    repeats = max(op.repeats or 1 for op in ops)
    often = ", in a loop" if endless else f", {repeats:,} times" if repeats > 1 else ""
    caption = {
        "conflict": "makes the step raise",
        "fallback": f"{phrases.count(len(ops), 'op')} falling back{often}",
        "unknown": "could not be judged",
        "host-work": "expected work on the CPU",
    }[role]
    forms = [", ".join(types[:n]) + (f" +{len(types) - n}" if n < len(types) else "") for n in (4, 3, 2, 1)]
    longest = next((form for form in forms if len(form) <= _SIDE_TEXT_WIDTH), forms[-1])
    return SideBox(
        role=role,
        ops=_fit(longest, _SIDE_TEXT_WIDTH, keep_end=True),
        caption=_fit(caption, _SIDE_TEXT_WIDTH + 4),
        tooltip=phrases.join_truncated(types, 20),
        crossing=f"{'≥ ' if endless else ''}{phrases.size(crossing)}" if crossing else "",
        thickness=round(min(max(math.log10(max(crossing, 1)) - 2, 1.5), 6), 1),
    )


def _fit(words: str, width: int, *, keep_end: bool = False) -> str:
    """SVG does not clip or wrap text. Layers' names differ at their ends, so those lose their middle."""

    def columns(part: str) -> int:
        return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in part)

    words = phrases.printable(words)
    if columns(words) <= width:
        return words
    if not keep_end and ", " in words[: width - 1]:
        return _fit(words[: width - 1].rpartition(", ")[0], width - 3) + ", …"
    for kept in range(width - 1, 1, -1):
        tail = kept // 2 if keep_end else 0
        shortened = f"{words[: kept - tail]}…{words[len(words) - tail :]}"
        if columns(shortened) <= width:
            return shortened
    return "…"

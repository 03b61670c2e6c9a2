"""The lines of `log_device_placement`: which op was placed, or executed, on which device."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from placement_audit.troubleshoot.logs.messages import op_of
from placement_audit.troubleshoot.logs.normalize import unwrap, without_whitespace

MAX_NODES = 500_000
_MAX_WRAPPED = 1_000  # arguments of one eager op

_GAP = r"[\s>]{0,24}"
_DEVICE = r"/job:[\w/:-]{1,80}?/(?:device:(?P<type>[A-Z_]{2,16})|(?P<old_type>[cg]pu)):\d"
_LINE = re.compile(
    rf"(?:(?P<logged>\.cc:\d{{1,5}}\]{_GAP})|(?<![^\s>`\"])|(?<=PU:\d)|(?=Executing))"
    rf"(?:Executing{_GAP}op{_GAP}(?P<executed>[\w<>]{{1,200}}?){_GAP}in{_GAP}device"
    # TensorFlow 0.x gives no op type, and 1.x no colon after it.
    rf"|(?P<name>[\w.][\w./>-]{{0,1000}}):(?(logged)(?:{_GAP}\((?P<op>\w{{1,100}})\):?)?"
    rf"|{_GAP}\((?P<bare_op>\w{{1,100}})\):?)){_GAP}{_DEVICE}"
)
_OTHER_LINES = re.compile(
    r"\] (?:Ignoring device specification|Ignoring request to colocate)|Device mapping:|^/job:\S{1,100} -> device: "
)
_SYNONYMS = {"_DeviceArg": "_Arg", "_DeviceRetval": "_Retval"}
_NUMBERED = re.compile(r"args_\d")
_STEP = re.compile(r"__inference_(?:(?:train|test|predict|distributed)_function|(?:one|multi)_step_on_)")


class Placed(NamedTuple):
    name: str
    op: str
    device: str  # the type alone: "CPU", "GPU", or a plugin's own


class Executed(NamedTuple):
    name: str  # an op type, or a function's name
    device: str


@dataclass
class Placement:
    """The nodes of one instantiation of a function, or of one session's graph."""

    nodes: dict[str, Placed] = field(default_factory=dict)
    function: str | None = None  # what was executed next, if these are its nodes

    @property
    def is_step(self) -> bool:
        """Whether this is a train, test or predict step of Keras."""
        return bool(self.function and _STEP.match(self.function))

    @property
    def eager_op(self) -> Placed | None:
        """The op, if this is only the function that TensorFlow wraps around an eager one."""
        if len(self.nodes) > _MAX_WRAPPED:
            return None
        working = self._working or [node for node in self.nodes.values() if node.op == "VarHandleOp"]
        return working[0] if len(self.nodes) > len(working) == 1 and working[0].name == working[0].op else None

    @property
    def is_mapped_on_cpu(self) -> bool:
        """Whether this looks like a dataset's function, which is on the CPU as a whole and has numbered arguments."""
        return all(node.device == "CPU" for node in self._working) and any(map(_NUMBERED.match, self.nodes))

    @property
    def _working(self) -> list[Placed]:
        # The wrapper of VarHandleOp has no argument to mark its start, so it may have joined the function before it.
        return [node for node in self.nodes.values() if node.op not in ("_Arg", "_Retval", "VarHandleOp")]


def is_function(executed: str) -> bool:
    return executed.startswith("__")


def is_placement_line(line: str) -> bool:
    """Whether `log_device_placement` wrote this line."""
    return bool(("/job:" in line and _LINE.search(line)) or _OTHER_LINES.search(line))


def without_placement_lines(text: str) -> str:
    has_any = "): /job:" in text or "Executing" in text or "placer.cc" in text or "):/job:" in without_whitespace(text)
    return _LINE.sub(" ", text) if has_any else text


class _Stream:
    """One of the two copies of the log: standard error's, with its prefixes, or standard output's, without."""

    def __init__(self) -> None:
        self.executions: Counter[Executed] = Counter()
        self.size = 0
        self._closed: dict[tuple[Placed, ...], Placement] = {}
        self._open: dict[str, Placed] = {}
        self._past_arguments = False

    @property
    def placements(self) -> list[Placement]:
        unfinished = self._open and tuple(self._open.values()) not in self._closed
        return [*self._closed.values(), *([Placement(dict(self._open))] if unfinished else [])]

    def place(self, node: Placed) -> None:
        # A function's arguments are its first nodes.
        if node.name in self._open or (node.op == "_Arg" and self._past_arguments):
            self.close(None)
        if self.size + len(self._open) < MAX_NODES:
            self._open[node.name] = node
            self._past_arguments = self._past_arguments or node.op != "_Arg"

    def close(self, executed: Executed | None) -> None:
        if not self._open:
            return
        nodes = tuple(self._open.values())
        if nodes not in self._closed:
            self._closed[nodes] = Placement(self._open)
            self.size += len(nodes)
        placement = self._closed[nodes]
        if executed and not placement.function and _runs(executed, placement):
            placement.function = executed.name
        self._open, self._past_arguments = {}, False


def _runs(executed: Executed, placement: Placement) -> bool:
    """What was placed last may instead be a dataset's function, or the body of a call in an earlier function."""
    if wrapped := placement.eager_op:
        return wrapped.op == executed.name
    return is_function(executed.name) and (executed.device == "CPU" or not placement.is_mapped_on_cpu)


class PlacementLog:
    """The placements and executions that have been read so far."""

    def __init__(self) -> None:
        self._streams = {True: _Stream(), False: _Stream()}
        self._known: set[Placed | Executed] = set()
        self.unreadable = 0  # lines too damaged to read
        self.overflowed = False

    @property
    def placements(self) -> list[Placement]:
        both = [stream.placements for stream in self._streams.values()]
        return max(both, key=lambda placements: sum(len(placement.nodes) for placement in placements))

    @property
    def executions(self) -> Counter[Executed]:
        return max((stream.executions for stream in self._streams.values()), key=len)

    def read(self, cleaned: str) -> bool:
        """Take in whole lines. Returns whether any of them was new."""
        compact = without_whitespace(cleaned)
        expected = compact.count("):/job:") + min(compact.count("Executingop"), compact.count("indevice/job:"))
        if not expected and "placer.cc" not in cleaned:
            return False
        lines = list(_LINE.finditer(cleaned))
        if len(lines) < expected:  # wrapped in the middle of words
            lines = max(lines, list(_LINE.finditer(unwrap(cleaned))), key=len)
            self.unreadable += max(expected - len(lines), 0)
        before = len(self._known)
        for line in lines:
            self._take(line)
        return len(self._known) > before

    def repeat(self, line: str, times: int) -> None:
        """Count further copies of a line that `read` has seen."""
        for match in _LINE.finditer(line):
            if match["executed"]:
                self._streams[bool(match["logged"])].executions[Executed(match["executed"], _device(match))] += times

    def _take(self, line: re.Match[str]) -> None:
        if len(self._known) >= MAX_NODES:
            self.overflowed = True
            return
        stream = self._streams[bool(line["logged"])]
        if name := line["executed"]:
            executed = Executed(name, _device(line))
            self._known.add(executed)
            stream.executions[executed] += 1
            for each in self._streams.values():
                each.close(executed)
        else:
            name = line["name"]
            op = line["op"] or line["bare_op"] or op_of(name)
            node = Placed(name, _SYNONYMS.get(op, op), _device(line))
            self._known.add(node)
            stream.place(node)
            self.overflowed = self.overflowed or stream.size >= MAX_NODES


def _device(line: re.Match[str]) -> str:
    return line["type"] or line["old_type"].upper()

"""Parse a colocation message: its headline, its table of op types and its members."""

from __future__ import annotations

import re
from itertools import chain, islice
from typing import NamedTuple

from placement_audit import targets
from placement_audit.troubleshoot.logs import messages
from placement_audit.troubleshoot.logs.messages import Message

_KNOWN_DEVICES = {"CPU", "GPU", "DML", "XPU", "TPU", "IPU", "NPU", "HPU", "SYCL", "XLA_CPU", "XLA_GPU", "TPU_SYSTEM"}
_MAX_ROWS = 2_000
_MAX_GAP_LENGTH = 300
_ITALICS = {"Arg": "_Arg", "Retval": "_Retval"}  # Markdown takes the underscore for markup
_TABLE_HEADS = re.compile(r"possible_?devices_?=\[[^\]]{0,2000}\]|typesand(?:supported)?devices:?(?!:?RootMember)")
_AFTER_TABLE = re.compile(r"Colocationmembers|\[\[|Registeredkernels")
_MEMBERS_HEAD = re.compile(r"Colocationmembers[^:]{0,80}:")
_OP_TYPE = re.compile(r"_?[A-Z][A-Za-z0-9_]{1,80}")
_MEMBER = re.compile(
    rf"\((?P<op>_?[A-Z]\w{{1,80}})\)(?:{messages.DEVICE})?(?:frameworkassigneddevice=(?P<assigned>{messages.DEVICE}))?"
)
_NODE_NAME = re.compile(r"[\w./-]{1,1000}")
_HEADLINE_NODE = r"^Cannotassignadevice(?:foroperation|tonode)(?:u?'([^']{1,1000})'|([\w./-]{1,1000}):)"
_HEADLINE_OP = r"Op:(\w{1,80}?)Nodeattrs|\[\[(?:Node:|\{\{node|node)[^=\[\]]{1,1000}=(\w{1,80})\["
_WANTED = (
    rf"requiredincompatibledevice'?({messages.DEVICE})",
    rf"explicitlyassignedto'?({messages.DEVICE})",
    rf"devicespecification'?({messages.DEVICE})",
    rf"(?:assigned|resource|requested)_?device_?name_?='({messages.DEVICE})",
    rf"frameworkassigneddevice=({messages.DEVICE})",
    r"nosupportedkernelfor([A-Z_]{2,16})devices",
)


class Member(NamedTuple):
    name: str
    op: str
    assigned: bool


class ColocationGroup:
    def __init__(self, message: Message) -> None:
        self.message = message
        self.headline_node = message.find(_HEADLINE_NODE)
        self.headline_op = message.find(_HEADLINE_OP)
        # The device types by op type, for the last node of that type.
        self.supported, self.table_is_whole = _table(message)
        self.members = _members(message)
        wanted = next(filter(None, map(message.find, _WANTED)), None)
        columns = filter(messages.is_accelerator, chain(*self.supported.values()))
        # Where the group has to be, such as "GPU:0" or "GPU".
        self.device = messages.short_device(wanted) if wanted else next(columns, "GPU")
        self.device_type = messages.device_type(self.device)
        self.culprits = tuple(sorted(op for op, devices in self.supported.items() if self.device_type not in devices))

    @property
    def nodes(self) -> list[Member]:
        """The members, and a node named after each op type whose members were cut off."""
        listed = {member.op for member in self.members}
        return [*self.members, *(Member(op, op, op == "_Arg") for op in self.supported if op not in listed)]

    @property
    def is_warning(self) -> bool:
        """Whether soft placement moved the group, so that the program went on."""
        return self.message.text.startswith("Failedtoplace") or self.message.before.endswith("thiscolocationgroup:")

    @property
    def is_pinned(self) -> bool | None:
        """Whether a member already lives on the device, so that soft placement cannot move the group."""
        if self.message.find(r"assigned_?device_?name_?='/|frameworkassigneddevice="):
            return True
        return False if self.message.find(r"assigned_?device_?name_?=''") else None


def _table(message: Message) -> tuple[dict[str, tuple[str, ...]], bool]:
    """The rows, and whether both ends of the table were pasted."""
    text = message.text
    heads = list(_TABLE_HEADS.finditer(text))
    position = heads[-1].end() if heads else 0
    after = _AFTER_TABLE.search(text, position)
    end = after.start() if after else len(text)
    own = set(re.findall(r"device:([A-Z_]{2,16}):", text[:5000]))
    device = "|".join(sorted(_KNOWN_DEVICES | own, key=lambda name: (-len(name), name)))
    # The lookahead tells the CPU of "Add:CPUMul:GPU" from that of "/device:CPU:0".
    pattern = re.compile(rf":((?:{device}){{1,12}})(?!:)")
    rows: dict[str, tuple[str, ...]] = {}
    for row in islice(pattern.finditer(text, position, end), _MAX_ROWS):
        if rows and row.start() - position > _MAX_GAP_LENGTH:
            break
        if op := _op_type(message, position, row.start(), follows_table=bool(rows or heads)):
            rows[op] = tuple(re.findall(device, row[1]))
        position = row.end()
    if rows and len(text) - position < len("XLA_GPU") and _cpu_comes_first(rows):
        rows.popitem()  # the row itself may have been cut short
    return rows, bool(rows and heads and (text.startswith("Op:", position) or (after and position == end)))


def _op_type(message: Message, start: int, end: int, *, follows_table: bool) -> str | None:
    """The op type that ends this stretch, which may also hold a line break, an ellipsis or the poster's own words."""
    stretch = message.text[max(start, end - 100) : end]
    stretch = _ITALICS.get(stretch, stretch)
    is_one_word = message.whole.last_word(message.start + start, message.start + end) == message.text[start:end]
    if follows_table and is_one_word and _OP_TYPE.fullmatch(stretch):
        return stretch
    table = targets.resolve("metal").kernels
    endings = (stretch[at:] for at, letter in enumerate(stretch) if letter.isupper() or letter == "_")
    return next(filter(table.knows, endings), None)


def _cpu_comes_first(rows: dict[str, tuple[str, ...]]) -> bool:
    firsts = [devices[0] for devices in rows.values() if any(map(messages.is_accelerator, devices))]
    return firsts.count("CPU") > len(firsts) / 2 and not any(map(messages.is_accelerator, list(rows.values())[-1]))


def _members(message: Message) -> tuple[Member, ...]:
    head = _MEMBERS_HEAD.search(message.text)
    if not head:
        return ()
    members: dict[str, Member] = {}
    position = head.end()
    for match in _MEMBER.finditer(message.text, position):
        name = message.text[position : match.start()]
        if not _NODE_NAME.fullmatch(name):
            break
        members[name] = Member(name, match["op"], bool(match["assigned"]))
        position = match.end()
    return tuple(members.values())

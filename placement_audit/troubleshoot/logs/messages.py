"""Cut a whitespace-free text into TensorFlow's messages, and read the parts that several kinds of them share."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from placement_audit.report.model import Finding
from placement_audit.support.iterables import unique
from placement_audit.troubleshoot.logs.normalize import WhitespaceFreeText

# TensorFlow's messages, like every pattern in this package that reads them, are matched without their whitespace.
DEVICE = (
    r"(?:/job:[\w-]{1,40})?(?:/replica:\d{1,5})?(?:/task:\d{1,5})?"
    r"/(?:device:)?(?!job:|replica:|task:|device:)[A-Za-z_]{2,16}:\d{0,2}"
)

# Scopes that TensorFlow's own functions open, inside the layer that calls them.
_OP_SCOPE = re.compile(
    r"(?:gradient_tape|gradients|(?:Stateful)?PartitionedCall|Func|while|body|cond|then|else|einsum|Tensordot|resize"
    r"|bincount|transform|rotation_matrix|embedding_lookup|TensorArray\w*|Initializer|random_uniform|stateless_\w+|stateful_\w+"
    r"|[A-Z]\w*|\w+_grad|_\d+)(?:_\d+)?"
)
_OPTIMIZER = re.compile(
    r"(?:^|/)(?:ada(?:m|max|grad|delta|factor)|adam_?w|AdamWeightDecay|nadam|sgd|rmsprop|ftrl|lion|lamb|muon|momentum"
    r"|GradientDescent|loss_scale_optimizer)(?:_\d+)*/",
    re.IGNORECASE,
)


def device_type(device: str) -> str:
    """Such as "GPU", from "/job:localhost/replica:0/task:0/device:GPU:0" or "/gpu:1"."""
    return short_device(device).partition(":")[0]


def short_device(device: str) -> str:
    """Such as "GPU:0"."""
    return device.rpartition("/")[2].removeprefix("device:").upper().rstrip(":")


def is_accelerator(device: str) -> bool:
    """Whether ops can be placed on this type of device, other than the CPU. The XLA ones exist without a usable GPU."""
    return device not in ("", "CPU", "DEFAULT") and not device.startswith("XLA_")


def scope_of(name: str) -> str:
    return name.rpartition("/")[0]


def op_of(name: str) -> str:
    """A node is named after its op, unless the user named it."""
    return re.sub(r"_\d+$", "", name.rpartition("/")[2])


def is_gradient(name: str) -> bool:
    return "gradient_tape/" in name or "gradients/" in name


def in_optimizer(name: str) -> bool:
    return not is_gradient(name) and bool(_OPTIMIZER.search(name))


def layer_of(name: str) -> str | None:
    """The innermost scope that looks like a layer's. Keras names each node after the layers that made it."""
    if in_optimizer(name):
        return None
    scopes = [scope for scope in name.split("/")[:-1] if scope and not _OP_SCOPE.fullmatch(scope)]
    return scopes[-1] if scopes else None


def layers_of(node_names: Iterable[str]) -> tuple[str, ...]:
    return unique(map(layer_of, node_names))


MAX_MESSAGES = 5_000
_MAX_MESSAGE_LENGTH = 1 << 20
_TRACEBACK_ROOM = 12_000

# The parts of a colocation message, in their order. Any of them may be the first that was pasted.
_COLOCATION_PARTS = (
    "Cannotassignadevice|Failedtoplacethegraphwithout",
    "Couldnotsatisfyexplicitdevice",
    "wascolocatedwithagroupofnodes|wasexplicitlyassignedto|becausenosupportedkernelfor",
    "ColocationDebugInfo",
    "Colocationgrouphadthefollowing",
    r"RootMember\(",
    r"possible_?devices_?=\[",
    "Colocationmembers(?:,|and)user",
)
_FIRST_PART_OF_TABLE = _COLOCATION_PARTS.index("ColocationDebugInfo")
COLOCATION = "colocation"
CANNOT_COLOCATE = "Cannotcolocatenodes"  # another message, which has such tables too
_BARE_ROWS = re.compile(r":(?:GPUCPU|CPUGPU|DMLCPU|CPUDML)(?=[A-Z_]|$)")

TRACEBACK = "Traceback(mostrecentcalllast)"
EXCEPTION_PHRASES = ("Error:", "Exception:", "KeyboardInterrupt")
_EXCEPTION = re.compile("|".join(EXCEPTION_PHRASES))
_MAX_EXCEPTIONS = 1_000

_FRAME = re.compile(
    r'File"(?P<quoted>[^"]{1,300})",line(?P<line>\d{1,6})'
    r"|File(?P<bare>[~/A-Z][^\"():]{0,2}:?[^\"():]{1,300}\.py):(?P<bare_line>\d{1,6}),in"
    r"|(?:CellIn\[|InputIn\[|(?<!\")<ipython-input-)(?P<cell>\d{1,6})"
    r"(?:\],line|\],in<cellline:|-\w{1,40}<.{0,600}?--)(?P<cell_line>\d{1,6})"
)
_DEFINED_AT = re.compile(r"\(defined(?:at|@)(?P<quoted>[^()]{1,300}):(?P<line>\d{1,6})\)")
_LIBRARY = re.compile(
    r"(?:site|dist)-packages|lib/?python\d|^<(?:frozen|string)|placement_audit|[Ll]ib(?!\w{0,40}\.py)[a-z_]+\.py"
)
_NODE = re.compile(r"\[\[(?:\{\{)?(?:[Nn]ode:?)?([\w./-]{1,500})|\{\{node([\w./-]{1,500})\}\}")
_TYPE_ATTR = re.compile(r"[\[,:](\w{1,40})=DT_([A-Z]{3,10}\d{0,3})")
_DTYPES = {"FLOAT": "float32", "DOUBLE": "float64", "HALF": "float16"}
_KERNEL = re.compile(r"device='(\w{1,20})'((?:;\w{1,40}in\[[\w,]{0,1000}\]){0,8})")
_DEVICE_LIST = re.compile(r"availabledevices(?:are)?\[([^\[\]]{0,4000})\]|Registereddevices:\[([\w,]{0,200})\]")


@dataclass(frozen=True)
class Message:
    """One message: from the phrase that starts it to the start of the next."""

    kind: str  # `COLOCATION`, or the pattern that starts it
    whole: WhitespaceFreeText
    start: int
    end: int

    @cached_property
    def text(self) -> str:
        return self.whole.text[self.start : self.end]

    def find(self, pattern: str, within: int = _MAX_MESSAGE_LENGTH) -> str:
        """The first group that matched, or the whole match, or nothing."""
        match = re.compile(pattern).search(self.text, 0, within)
        return next(filter(None, match.groups() or [match[0]]), "") if match else ""

    def about(self, finding: Finding, op: str = "", node: str = "") -> Finding:
        """The finding at the user's line, and with the op type and the node at fault where the text names them."""
        op_types, nodes = (op,) if op else finding.op_types, (node,) if node else finding.ops
        return replace(finding, source=self.source, op_types=op_types, ops=nodes, layers=layers_of(nodes))

    @property
    def before(self) -> str:
        return self.whole.text[max(self.start - _TRACEBACK_ROOM, 0) : self.start]

    @property
    def node(self) -> str:
        match = _NODE.search(self.text, 0, 20_000)
        return (match[1] or match[2]) if match else ""

    @property
    def dtypes(self) -> dict[str, str]:
        """The type attrs of the node that the message is about."""
        pairs = reversed(_TYPE_ATTR.findall(self.text, 0, 20_000))
        return {attr: _DTYPES.get(dtype, dtype.lower()) for attr, dtype in pairs}

    @property
    def kernels(self) -> list[tuple[str, str]]:
        """The device type and the constraints of each registered kernel that is listed."""
        return _KERNEL.findall(self.text)

    @property
    def available(self) -> tuple[str, ...]:
        """The devices that the process has, such as "GPU:0", or their types; none where the message has no list."""
        match = _DEVICE_LIST.search(self.text)
        return tuple(map(short_device, filter(None, (match[1] or match[2] or "").split(",")))) if match else ()

    def lacks(self, device: str) -> bool:
        """Whether it lists the devices, and none is of this type."""
        return bool(self.available) and device not in map(device_type, self.available)

    @property
    def source(self) -> str | None:
        """The user's line: where the node was defined, or else the last frame of theirs in the traceback above."""
        defined = _DEFINED_AT.finditer(self.whole.text, self.start, min(self.end, self.start + 4000))
        frames = _FRAME.finditer(self.whole.text, self.start - len(self.before), self.start)
        for frame in (*defined, *reversed(list(frames))):
            parts = frame.groupdict()
            if parts.get("cell"):
                return f"<ipython-input-{parts['cell']}-cell>:{parts['cell_line']}"
            group = "quoted" if parts["quoted"] else "bare"
            if not _LIBRARY.search(parts[group]):
                path = self.whole.spaced(*frame.span(group))
                closing = ">" if path.startswith("<") and not path.endswith(">") else ""
                return f"{path}{closing}:{parts['line'] or parts['bare_line']}"
        return None


def last_exception(text: WhitespaceFreeText, start: int = 0) -> str | None:
    """The name of the last Python exception from this position on. A bare "Error:" counts only after a traceback."""
    for match in reversed(list(_EXCEPTION.finditer(text.text, start))[-_MAX_EXCEPTIONS:]):
        name = text.last_word(max(match.start() - 100, 0), match.end()).rstrip(":").rpartition(".")[2]
        if name not in ("Error", "Exception") or text.text.startswith(TRACEBACK, start):
            return name
    return None


def split(whole: WhitespaceFreeText, patterns: Iterable[str]) -> list[Message]:
    """Each distinct message on colocation, or that starts with one of the patterns; `MAX_MESSAGES` + 1 at most."""
    starts = list(_starts(whole.text, patterns))
    ends = [start for start, _ in starts[1:]] + [len(whole.text)]
    distinct: dict[str, Message] = {}
    for (start, kind), end in zip(starts, ends, strict=False):
        end = min(end, start + _MAX_MESSAGE_LENGTH)
        if (text := whole.text[start:end]) not in distinct:
            distinct[text] = Message(kind, whole, start, end)
            if len(distinct) > MAX_MESSAGES:
                break
    return list(distinct.values())


def _starts(text: str, patterns: Iterable[str]) -> Iterator[tuple[int, str]]:
    found = sorted(
        (match.start(), each) for each in (*_COLOCATION_PARTS, *patterns) for match in re.finditer(each, text)
    )
    kind, reached = "", len(_COLOCATION_PARTS)  # a part that is not past the one reached starts a new message
    if rows := _BARE_ROWS.search(text, 0, found[0][0] if found else len(text)):  # a table whose heading was cut off
        reached -= 2
        yield max(rows.start() - 2000, 0), COLOCATION
    for start, pattern in found:
        if pattern not in _COLOCATION_PARTS:
            kind, reached = pattern, len(_COLOCATION_PARTS)
            yield start, kind
        elif (part := _COLOCATION_PARTS.index(pattern)) < _FIRST_PART_OF_TABLE or kind != CANNOT_COLOCATE:
            if part <= reached:
                yield start, COLOCATION
            kind, reached = COLOCATION, part

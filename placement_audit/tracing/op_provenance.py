"""Record, for each op as it is made, the layer, the source line and the part of the step that made it."""

from __future__ import annotations

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

from placement_audit.compat import graph_building, hooks
from placement_audit.compat.frames import is_generated, location, owner_of
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Graph, Layer, Operation, Variable, is_a
from placement_audit.graph.trace import Phase

EVERY = 200  # ops

_listener: ContextVar[Callable[[int], None]] = ContextVar("listener", default=lambda ops: None)


@contextlib.contextmanager
def reported_to(listener: Callable[[int], None]) -> Iterator[None]:
    """Tell `listener` now and then how many ops have been traced."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@dataclass(slots=True)
class OpProvenance:
    """Where an op comes from, as far as the stack inside the function being traced shows."""

    layer: Layer | None = None
    inner_source: str | None = None  # the user's line inside that layer
    outer_source: str | None = None  # the user's line that led to the layer
    library_source: str | None = None
    phase: Phase | None = None
    variable: Variable | None = None  # the weight being updated


# Where several are on the stack, the later in this list tells what the op is for.
_PHASES: tuple[Phase | None, ...] = (None, "forward", "loss", "optimizer", "backward", "metric")


class _CodeRole(NamedTuple):
    """What any frame of some code tells of the ops made under it."""

    kind: graph_building.FrameKind | Literal["line", "custom gradient"] | None
    local: str  # the variable that holds what the frame works on
    phase: int  # a position in `_PHASES`


class OriginRecorder:
    def __init__(self) -> None:
        self.layers: dict[int, Layer] = {}  # every layer that made an op, inner ones first
        self.by_graph: dict[Graph | None, dict[str, OpProvenance]] = defaultdict(dict)  # and by the op's name
        self._last = OpProvenance()
        self._count = 0
        self._taped: dict[int, tuple[object, OpProvenance]] = {}
        self._codes: dict[int, _CodeRole] = {}  # by id, since hashing a code object reads all of it
        self._code_objects: list[CodeType] = []  # keeps those ids in use
        self._lines: dict[tuple[int, int], tuple[str, str]] = {}

    def recording(self) -> contextlib.AbstractContextManager[None]:
        return graph_building.watching_ops(self._created, self._taping_op, self._taping_function)

    def add(self, graph: Graph, ops: Iterable[Operation]) -> None:
        """Record that the code now on the stack made these ops."""
        self._last = self._read_stack(inspect.currentframe())
        for op in ops:
            self.by_graph[graph][op.name] = self._last
            self._count += 1
            if not self._count % EVERY:
                _listener.get()(self._count)

    def _created(self, original: Callable[..., None], graph: Graph, op: Operation, *args: Any, **kwargs: Any) -> None:
        original(graph, op, *args, **kwargs)
        self.add(graph, (op,))

    def _taping_op(
        self, original: Callable[..., None], op_type: str, inputs: object, attrs: object, outputs: object
    ) -> None:
        # The tape hands this very tuple to the gradient function, and nothing else that identifies the op.
        if attrs and not tf.executing_eagerly():
            self._taped[id(attrs)] = attrs, self._last
        original(op_type, inputs, attrs, outputs)

    def _taping_function(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if len(args) < 4 or tf.executing_eagerly():
            return original(*args, **kwargs)
        forward, backward = self._read_stack(inspect.currentframe()), args[3]

        def differentiate(*gradients: Any, forward: OpProvenance = forward, **options: Any) -> Any:
            return backward(*gradients, **options)

        return original(*args[:3], differentiate, *args[4:], **kwargs)

    def _read_stack(self, frame: FrameType | None) -> OpProvenance:
        seen, rank = OpProvenance(), 0
        codes = self._codes
        while frame is not None:
            kind, local, phase = codes.get(id(frame.f_code)) or self._learn(frame)
            if phase > rank:
                rank = phase
            if kind is None:
                pass
            elif kind == "function":
                break
            elif kind == "line":
                self._note_line(seen, frame)
            elif kind in ("layer", "operation", "update"):
                self._note_subject(seen, kind, frame.f_locals.get(local))
            elif (forward := self._differentiated(kind, frame.f_locals.get(local))) is not None:
                if forward.phase is None:
                    forward.phase = "loss"  # a custom step's own arithmetic, since a gradient flows through it
                sources = forward.inner_source, forward.outer_source, forward.library_source
                return OpProvenance(forward.layer, *sources, phase="backward")
            frame = frame.f_back
        seen.phase = _PHASES[rank]
        return seen

    def _note_subject(self, seen: OpProvenance, kind: str, subject: Any) -> None:
        if kind == "update":
            seen.variable = subject
        elif kind == "operation":  # a call of `keras.ops` in a Functional model, or the inside of a layer's call
            if seen.layer is None and not seen.inner_source and not is_a(subject, "Layer"):
                seen.inner_source = hooks.lines.get(id(subject))
        elif not _is_metric(type(subject)):
            self.layers.setdefault(id(subject), subject)
            seen.layer = subject if seen.layer is None else seen.layer

    def _learn(self, frame: FrameType) -> _CodeRole:
        self._code_objects.append(frame.f_code)
        return self._codes.setdefault(id(frame.f_code), _role_of(frame))

    def _differentiated(self, kind: str, subject: Any) -> OpProvenance | None:
        """The origin of the forward op whose gradient a frame computes. `subject` is what the frame works on."""
        if kind == "tape gradient":
            return self._taped.get(id(subject), (None, None))[1]
        if kind == "graph gradient":
            return None if subject is None else self.by_graph[subject.graph].get(subject.name)
        forward: OpProvenance = subject
        return forward

    def _note_line(self, seen: OpProvenance, frame: FrameType) -> None:
        key = id(frame.f_code), frame.f_lineno
        owner, source = self._lines.get(key) or self._lines.setdefault(key, written_at(frame))
        if owner == "library":
            seen.library_source = seen.library_source or source
        elif owner == "user" and seen.layer is None:
            seen.inner_source = seen.inner_source or source
        elif owner == "user":
            seen.outer_source = seen.outer_source or source


def _is_metric(cls: type) -> bool:
    """Keras 2's metrics are layers."""
    return hasattr(cls, "merge_state") and hasattr(cls, "result")


def _role_of(frame: FrameType) -> _CodeRole:
    path, name = frame.f_code.co_filename, frame.f_code.co_name.removeprefix("tf__")
    if frame.f_globals is globals() and name == "differentiate":
        return _CodeRole("custom gradient", "forward", 0)
    if is_generated(path) and (original := graph_building.line_before_autograph(frame)):
        path = original[0]  # on TensorFlow 2.16, AutoGraph converts tf-keras itself
    path = path.replace("\\", "/")
    if is_generated(path) or owner_of(path) != "framework":
        return _CodeRole("line", "", _PHASES.index(graph_building.phase_of_override(name)))
    known = graph_building.known_frame(path, name)
    phase = _PHASES.index(graph_building.phase_of_framework_code(path, name))
    return _CodeRole(known.kind, known.local, phase) if known else _CodeRole(None, "", phase)


def written_at(frame: FrameType) -> tuple[str, str]:
    """Whose line a frame is at, and which: for AutoGraph's output, the line that it was made from."""
    path, line = frame.f_code.co_filename, frame.f_lineno
    if is_generated(path):
        original = graph_building.line_before_autograph(frame)
        if original is None:
            return "framework", ""
        path, line = original
    return owner_of(path), location(path, line)

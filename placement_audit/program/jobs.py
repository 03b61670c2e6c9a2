"""What the parent asks the child process to do with a program, and the events that the child sends it.

Besides those defined here, an event may be an exception for the parent to raise, the `Report` or `Comparison` on a
single model, a `Finding` of wrong numbers in a real run, or that run's `Target`.
"""

from __future__ import annotations

import contextlib
import enum
import os
import pickle
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path

from placement_audit import errors
from placement_audit.graph.trace import Step
from placement_audit.program.source import Program
from placement_audit.report.model import Finding, Report

DEFAULT_TIMEOUT = 900  # seconds
FIXED_MODEL = "fixed.keras"  # in the scratch folder


@dataclass(frozen=True)
class Run:
    """Run it for real, with the placement log on."""

    program: Program
    steps: int | None = None
    rewrite: bool = False


@dataclass(frozen=True, kw_only=True)
class GuardedJob:
    program: Program
    target: str | None = None
    rewrite: bool = False
    timeout: float = DEFAULT_TIMEOUT
    modules: tuple[str, ...] = ()  # these define a saved model's custom layers
    unsafe: bool = False
    unconfined: bool = False
    outputs: tuple[str, ...] = ()  # the files that the command will write, and that the program must not depend on
    step: Step | None = None
    batch_size: int | None = None


@dataclass(frozen=True, kw_only=True)
class Check(GuardedJob):
    """Audit every step."""

    observe: bool = False
    verify: bool = False


@dataclass(frozen=True, kw_only=True)
class FixJob(GuardedJob):
    """Fix the model of the first `fit`."""

    allow_changes: bool = False


@dataclass(frozen=True, kw_only=True)
class Compare(GuardedJob):
    """Run the model of the first `fit` on the CPU and on the GPU."""

    batch_sizes: tuple[int, ...] | None = None


class Milestone(enum.Enum):
    REWRITES_ENABLED = enum.auto()  # the program has called `enable_rewrites()`
    MODEL_FOUND = enum.auto()  # the program has given its model, so the timeout no longer applies
    GRAPH_READ = enum.auto()  # a real run has searched a function for the plugin's defects
    FINISHED = enum.auto()  # the child ended in good order, and has told all that it knows


@dataclass(frozen=True)
class ProgressEvent:
    text: str


@dataclass(frozen=True)
class StepAudited:
    name: str
    report: Report
    kind: Step
    source: str | None
    identity: Hashable  # equal for steps with the same ops, devices and findings
    is_fit: bool = False
    is_derived: bool = False  # the program did not run it: `--step` asked for it


@dataclass(frozen=True)
class FoundAcrossSteps:
    """A finding that needs several steps in one process."""

    finding: Finding
    identity: Hashable  # of the step that suffers


@dataclass(frozen=True)
class Unchecked:
    text: str
    may_hide_steps: bool = True  # then the report is at best unknown


@dataclass(frozen=True)
class Stopped:
    """The program did not reach its end."""

    reason: str  # the end of a sentence
    traceback: str = ""
    failed: bool = False  # the program raised or exited with an error, as opposed to being stopped


@dataclass(frozen=True)
class FixedModel:
    """The result of `--fix`. The model itself is in the scratch folder."""

    summary: str
    report: Report
    loads_uncompiled: bool


@dataclass(frozen=True)
class TensorFlowImported:
    log_level: str  # the TF_CPP_MIN_LOG_LEVEL that the script chose


class EventFile:
    """Either end of the file. The child's workers write to it too."""

    def __init__(self, scratch: Path) -> None:
        self._path = scratch / "events"
        self._offset = 0
        self._notes: set[str] = set()

    def send(self, event: object) -> None:
        data = pickle.dumps(event)
        with self._path.open("ab") as stream:  # opened each time, since a script may close descriptors
            os.write(stream.fileno(), data)

    def note(self, text: str, may_hide_steps: bool = True) -> None:
        if text not in self._notes:
            self._notes.add(text)
            self.send(Unchecked(text, may_hide_steps))

    @contextlib.contextmanager
    def noting_faults(self, task: str) -> Iterator[None]:
        faults: list[str] = []
        with errors.reported(task, faults):
            yield
        for text in faults:
            self.note(text)

    def receive(self) -> list[object]:
        """The whole events that have come since the last call."""
        events: list[object] = []
        with contextlib.suppress(FileNotFoundError, EOFError, pickle.UnpicklingError), self._path.open("rb") as stream:
            stream.seek(self._offset)
            while True:
                events.append(pickle.load(stream))
                self._offset = stream.tell()
        return events

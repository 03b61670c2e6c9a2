"""Run a job in a child process: relay its output, collect its events, pass on signals, and bound its time."""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import re
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from placement_audit.program.jobs import EventFile, GuardedJob, Milestone, Run
from placement_audit.support import process as processes
from placement_audit.troubleshoot.logs.placement_log import is_placement_line

SILENCING_LEVELS = ("1", "2", "3")  # of TF_CPP_MIN_LOG_LEVEL
MAX_LINE_BYTES = 1 << 24
GRACE_SECONDS = 15  # for an interrupted script to save its work, or a late one to say where it is
QUIET_SECONDS = 0.1
MAX_READS_AFTER_THE_END = 64  # more than a pipe holds; a daemon that got away could write for ever

_SEVERITY = re.compile(rb"\d{4}-\d\d-\d\d [\d:.]{8,20}: ([IWEF]) |([IWEF])\d{4} [\d:.]{8,30} ")
_EAGER_PLACEMENT = re.compile(rb"\] Executing op \S{1,300} in device /job:")
_LOG_PREAMBLE = b"WARNING: All log messages before absl::InitializeLog()"
_CONTINUATION = (
    b"To enable the following instructions",
    b"To enable them in other operations",
    b"Skipping registering",
)


@dataclass
class Relay:
    """One of the child's two streams."""

    show: Callable[[bytes], None]  # gets the lines that the user should see
    read: Callable[[bytes], object] = lambda block: None  # gets all
    log_level: str = "0"
    _pending: bytes = b""

    def take(self, data: bytes) -> None:
        whole, newline, self._pending = (self._pending + data).rpartition(b"\n")
        self._pass_on(whole + newline)
        if len(self._pending) > MAX_LINE_BYTES:
            self.flush()

    def flush(self) -> None:
        """Pass on an unfinished line. When the stream falls quiet, that is a prompt or a progress bar."""
        pending, self._pending = self._pending, b""
        self._pass_on(pending)

    def _pass_on(self, block: bytes) -> None:
        self.read(block)
        self.show(b"".join(line for line in block.splitlines(keepends=True) if self._is_wanted(line)))

    def _is_wanted(self, line: bytes) -> bool:
        if _EAGER_PLACEMENT.search(line) or is_placement_line(line.decode(errors="replace")):
            return False
        if self.log_level not in SILENCING_LEVELS:
            return True
        severity = _SEVERITY.match(line)
        if severity is None:
            return not line.startswith((_LOG_PREAMBLE, *_CONTINUATION))
        return b"IWEF".index(severity[1] or severity[2]) >= int(self.log_level)


def write_to(descriptor: int, data: bytes) -> None:
    """Write all of `data`, unless nobody reads it any more: the child must not be left to block."""
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(descriptor, data) :]


_Event = TypeVar("_Event")


@dataclass
class Outcome:
    events: list[object] = field(default_factory=list)
    status: int = 0  # negative for a signal
    signal: int = 0  # the last that this process received meanwhile
    deadline: float = math.inf
    killed: bool = False  # at the deadline

    def all(self, kind: type[_Event]) -> list[_Event]:
        return [event for event in self.events if isinstance(event, kind)]

    def first(self, kind: type[_Event]) -> _Event | None:
        return next(iter(self.all(kind)), None)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    # The name is short since sockets are made inside, whose paths macOS limits to 104 bytes.
    with tempfile.TemporaryDirectory(prefix="pa-", ignore_cleanup_errors=True) as folder:
        yield Path(folder).resolve()


def supervise(
    job: Run | GuardedJob, scratch: Path, relays: Sequence[Relay], on_event: Callable[[object], None], stdout: int = 2
) -> Outcome:
    """Call this from the main thread. `relays` take the child's descriptors 1 and 2.

    The child also gets copies of `stdout` and of standard error, for what must reach the user directly.
    """
    (scratch / "job").write_bytes(pickle.dumps(job))
    outcome, channel = Outcome(), EventFile(scratch)
    is_guarded = isinstance(job, GuardedJob)
    if isinstance(job, GuardedJob):
        outcome.deadline = time.monotonic() + job.timeout + GRACE_SECONDS

    def collect() -> None:
        for event in channel.receive():
            if event is Milestone.MODEL_FOUND and not outcome.signal:
                outcome.deadline = math.inf
            outcome.events.append(event)
            on_event(event)

    streams = [os.dup(stdout), os.dup(2)]
    pipes = {"stdin": subprocess.DEVNULL if is_guarded else None, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with processes.started("program.child", [scratch, *streams], pass_fds=streams, **pipes) as process:
        assert process.stdout and process.stderr
        with process.stdout, process.stderr, _forwarding_signals(process, outcome, 0 if is_guarded else GRACE_SECONDS):
            _pump(process, {process.stdout.fileno(): relays[0], process.stderr.fileno(): relays[1]}, outcome, collect)
    collect()
    if error := outcome.first(Exception):
        raise error
    outcome.status = process.returncode
    return outcome


@contextlib.contextmanager
def _forwarding_signals(process: subprocess.Popen[bytes], outcome: Outcome, grace: float) -> Iterator[None]:
    """The script is in a session of its own, so the terminal's signals reach it only through here."""

    def interrupt(number: int, frame: Any) -> None:
        outcome.deadline = 0 if outcome.signal else time.monotonic() + grace
        outcome.signal = number
        processes.signal_all(process, number if grace else signal.SIGKILL)

    def suspend(number: int, frame: Any) -> None:
        processes.signal_all(process, signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        processes.signal_all(process, signal.SIGCONT)

    handlers = {
        **dict.fromkeys((signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT), interrupt),
        signal.SIGTSTP: suspend,
    }
    with contextlib.ExitStack() as stack:
        for number, handler in handlers.items():
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


def _pump(
    process: subprocess.Popen[bytes], relays: dict[int, Relay], outcome: Outcome, collect: Callable[[], None]
) -> None:
    """Relay both streams, given by descriptor, until the script has ended and they are empty."""
    while process.poll() is None:
        _relay_once(relays, QUIET_SECONDS, collect)
        if time.monotonic() > outcome.deadline:
            outcome.killed = True
            processes.signal_all(process, signal.SIGKILL)
    processes.signal_all(process, signal.SIGKILL)  # whatever it left running
    for _ in range(MAX_READS_AFTER_THE_END):
        if not _relay_once(relays, 0, collect):
            break


def _relay_once(relays: dict[int, Relay], patience: float, collect: Callable[[], None]) -> bool:
    """Returns whether either stream had any output."""
    blocks = {ready: os.read(ready, 1 << 16) for ready in select.select(relays, [], [], patience)[0]}
    collect()  # an event that was sent before this output may say how to filter it
    for descriptor, data in blocks.items():
        if data:
            relays[descriptor].take(data)
        else:
            relays.pop(descriptor).flush()
    if not blocks:
        for relay in relays.values():
            relay.flush()
    return bool(blocks)

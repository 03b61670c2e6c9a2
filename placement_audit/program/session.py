"""The child's side of a guarded job: what the guards and the steps share, and how the audit ends in good order."""

from __future__ import annotations

import _thread
import ast
import contextlib
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any, NoReturn, TextIO

from placement_audit.compat.frames import owner_of, user_place
from placement_audit.compat.patch import patch
from placement_audit.errors import AuditError
from placement_audit.program.guards.broker import Broker
from placement_audit.program.guards.overlay import Leftovers, Overlay, direct
from placement_audit.program.jobs import Check, EventFile, GuardedJob, Milestone, Stopped
from placement_audit.program.loop_watcher import LoopWatcher
from placement_audit.program.source import compile_plainly
from placement_audit.support import process

_exit = os._exit  # as it is before the program's calls of it are watched
_INSTALLS_OR_ASKS = re.compile(r"`[!%]*(pip3?|conda|nvidia-smi|ls|pwd)\b")


class Session:
    """One guarded process: the program's own, or a worker that it has spawned."""

    def __init__(self, job: GuardedJob, scratch: Path, terminal: TextIO, *, is_worker: bool) -> None:
        self.job = job
        self.scratch = scratch
        self.terminal = terminal  # leads straight to the user
        self.channel = EventFile(scratch)
        self.broker = Broker(scratch)
        self.overlay = Overlay(str(scratch), self._may_create_files, self.broker)
        self.loops = LoopWatcher(self.stop, self.channel.note)
        self.before_end: list[Callable[[], None]] = []
        self.is_timed = True
        self.has_completed = False  # the program has run to its end
        self._main_process = None if is_worker else os.getpid()
        self._stepped_in: int | None = None  # the process in which a step last began
        self._leftovers = Leftovers(self.overlay)

    def start(self) -> None:
        patch(SourceFileLoader, "get_code", self._code_of_module)
        patch(os, "_exit", self._on_os_exit)
        if self._main_process:
            _thread.start_new_thread(self._stop_at_timeout, (_thread.get_ident(),))
        self._refuse_if_named(self.job.program.arguments)

    def compile(self, source: str | bytes, filename: str) -> CodeType:
        if self._replaced_model():
            nodes = ast.walk(ast.parse(source, filename))
            self._refuse_if_named(str(node.value) for node in nodes if isinstance(node, ast.Constant))
        # `fix` may save a function's bytecode, which must then be the user's own.
        compiler = self.loops.index.compile if isinstance(self.job, Check) else compile_plainly
        return compiler(source, filename)

    def begin_step(self) -> None:
        """From the first step on, new files go to the scratch folder and nothing goes out."""
        if self._stepped_in != os.getpid():
            if self._may_create_files():
                self._leftovers.at_first_step()
            (self.scratch / "stepped").touch()
            self._stepped_in = os.getpid()
            if os.getpid() != self._main_process and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
                # A pool ends its workers so, and their last step is still open. Only the main thread can set a handler.
                with contextlib.suppress(ValueError):
                    signal.signal(signal.SIGTERM, lambda number, frame: os._exit(128 + number))

    def has_stepped(self) -> bool:
        with direct():
            return self._stepped_in is not None or (self.scratch / "stepped").exists()

    def skip(self, text: str, may_hide_steps: bool) -> None:
        """Note a notebook's command that was not run."""
        if not _INSTALLS_OR_ASKS.match(text):
            self.overlay.mark_incomplete()
        self.channel.note(text, may_hide_steps)

    def withhold(self, text: str) -> None:
        """Note something that the program takes for done, and that is not."""
        self.overlay.mark_incomplete()
        self.channel.note(text, may_hide_steps=False)

    def stop(self, what: str) -> NoReturn:
        """End the audit at the running line. `what` says what the program does there, such as "would write to …"."""
        self._end_with(Stopped(f"at {user_place()} the program {what}."))

    def end(self) -> NoReturn:
        """Tell the parent all that is left, and exit at once: no handler of the program's runs."""
        self.flush()
        if self.has_completed:
            self._leftovers.at_end()
        self.channel.send(Milestone.FINISHED)
        _exit(0)

    def audit_open_steps(self) -> None:
        """Call what is in `before_end`. That may happen twice, since an exit handler can run more steps."""
        audits, self.before_end = self.before_end, []  # an audit that ends the session must not be called again
        for audit in audits:
            with self.channel.noting_faults("Auditing the last step"):
                audit()
        self.before_end = audits

    def flush(self) -> None:
        self.audit_open_steps()
        self.loops.note_unreached()
        process.flush_output()

    def on_reading(self, path: str) -> None:
        """The guards call this for each file that the program reads."""
        for output in self.job.outputs:
            with direct(), contextlib.suppress(OSError):
                if os.path.samefile(path, output):  # noqa: PTH121 (it may be bytes)
                    self._refuse_output(output, f"reads it at {user_place()}")

    def _end_with(self, event: Stopped | AuditError) -> NoReturn:
        with direct(False):
            self.channel.send(event)
            if os.getpid() != self._main_process:
                os.killpg(0, signal.SIGKILL)
            self.end()

    def _replaced_model(self) -> str | None:
        return next((name for name in self.job.outputs if name.endswith(".keras") and Path(name).exists()), None)

    def _refuse_if_named(self, texts: Iterable[str]) -> None:
        """`--fix` ends the program at its first `fit`, so what it would read or write after that is not seen."""
        if output := self._replaced_model():
            mention = re.compile(rf"(?:^|[/=]){re.escape(Path(output).name)}$")
            if any(map(mention.search, texts)):
                self._refuse_output(output, "names it")

    def _refuse_output(self, output: str, why: str) -> NoReturn:
        self.before_end.clear()
        self._end_with(AuditError(f"{output} is never overwritten, since the program {why}: give another name."))

    def _may_create_files(self) -> bool:
        return os.getpid() == self._main_process and not self.has_stepped()

    def _on_os_exit(self, original: Callable[..., object], status: int) -> NoReturn:
        if os.getpid() == self._main_process:
            if status:
                self.channel.send(Stopped(f"at {user_place()} the program exited with status {status}.", failed=True))
            self.end()
        if self._stepped_in == os.getpid():  # else all that a forked worker knows is its parent's
            self.flush()
        _exit(status)

    def _code_of_module(self, original: Callable[..., object], loader: SourceFileLoader, name: str) -> Any:
        path = loader.get_filename(name)
        self.on_reading(path)
        package = self.job.program.name.partition(".")[0] if self.job.program.kind == "module" else None
        if owner_of(path) == "user" or name.partition(".")[0] == package:
            return self.compile(loader.get_data(path), path)
        return original(loader, name)

    def _stop_at_timeout(self, main_thread: int) -> None:
        time.sleep(self.job.timeout)
        if self.is_timed:
            place = user_place(sys._current_frames().get(main_thread))  # noqa: SLF001
            reason = f"the program was at {place} when its {self.job.timeout:g} s were up; --timeout allows more."
            self.channel.send(Stopped(reason))
            _exit(0)  # the main thread may be in the middle of a trace, so nothing more can be audited

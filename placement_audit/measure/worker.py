"""A fresh process that calls functions for this one. It is sent graphs and values, never a user's Python classes."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import re
import socket
import subprocess
import tempfile
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from placement_audit.errors import AuditError
from placement_audit.support import phrases, process

START_SECONDS = 600  # the first import of TensorFlow after an install can take minutes

_CLUTTER = re.compile(r"\{\{function_node \S{1,300}\}\} |^\s*\(\d+\) ")
_PREAMBLES = ("Graph execution error", "Detected at node", "File ", "<stack traces", "root error(s)")

Result = TypeVar("Result")


@dataclass(eq=False)
class Failure(Exception):
    """A job raised an error in the worker, or did not return."""

    message: str
    died: bool = False  # the worker went with it
    timed_out: bool = False

    @classmethod
    def of(cls, error: Exception) -> Failure:
        return cls(f"{type(error).__name__}: {getattr(error, 'message', error)}")

    def __str__(self) -> str:
        """The first line that says something, for a message of ours."""
        if re.search(r"callback (?:with key=)?pyfunc_", self.message):
            return "it calls Python through tf.py_function, and Python cannot be sent there"
        lines = (_CLUTTER.sub("", line).strip() for line in self.message.splitlines())
        first = next((line for line in lines if line and not any(words in line for words in _PREAMBLES)), "no message")
        return textwrap.shorten(phrases.without_folder(first), 240, placeholder=" …").rstrip(".")


class Worker(contextlib.ExitStack):
    """Starts on entry. A process that has died is replaced at the next job.

    Each process first calls `prepare`, which raises `AuditError` if it is of no use. One that has not finished a job
    after `timeout` seconds is ended.
    """

    def __init__(self, prepare: Callable[[], None], environment: Mapping[str, str], timeout: float | None) -> None:
        super().__init__()
        self._prepare, self.timeout = prepare, timeout
        self._environment = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", **environment}  # the caller shares a CUDA card
        self._environment.pop("TF_CPP_VLOG_FILENAME", None)

    def __enter__(self) -> Worker:
        self.restart()
        return self

    def restart(self) -> None:
        """Start a fresh process, in place of any earlier one, and do not wait for it."""
        self.close()
        self._log = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        ours, theirs = (end.detach() for end in socket.socketpair())
        self._connection = self.enter_context(Connection(ours))
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": self._log}
        child = process.started("measure.worker", [theirs], pass_fds=[theirs], env=self._environment, **streams)
        self._process = self.enter_context(child)
        self._send(self._prepare)
        self._is_preparing = True

    def run(self, job: Callable[..., Result], *arguments: object) -> Result:
        """Call a module-level function there. Raises `Failure`."""
        if not self._is_preparing and self._process.poll() is not None:
            self.restart()
        if self._is_preparing:
            self._is_preparing = False
            self._await_start()
        self._send(functools.partial(job, *arguments))
        result: Result = self._receive(self.timeout)
        return result

    def log(self, start: int = 0) -> str:
        """What the latest process has written to standard error, from this byte on."""
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size - start, start).decode(errors="replace")

    def _await_start(self) -> None:
        try:
            self._receive(START_SECONDS)
        except Failure as failure:
            kind, _, reason = failure.message.partition(": ")
            unexplained = f"TensorFlow does not start ({failure}); `placement-audit doctor` says why."
            raise AuditError(reason if kind == AuditError.__name__ else unexplained) from None

    def _send(self, job: Callable[[], object]) -> None:
        self._log_read = os.fstat(self._log.fileno()).st_size  # where the log stood when the latest job was sent
        with contextlib.suppress(OSError):  # a process that is dead already is noticed when it does not answer
            self._connection.send(job)

    def _receive(self, timeout: float | None) -> Any:
        try:
            if not self._connection.poll(timeout):
                self.close()
                raise Failure(f"it did not finish in {timeout:g} seconds", died=True, timed_out=True)
            answer = self._connection.recv()
        except (EOFError, OSError):
            ending = process.ending(self._process.wait())
            last_line = self.log(self._log_read).strip().rpartition("\n")[2]
            answer = Failure(f"the process {ending}" + (f" after: {last_line}" if last_line else ""), died=True)
        if isinstance(answer, Failure):
            raise answer
        return answer


def main(descriptor: str) -> None:
    """In the child: do each job that arrives, until the parent closes the connection."""
    connection = Connection(int(descriptor))
    with contextlib.suppress(EOFError):
        while job := connection.recv_bytes():
            try:
                answer = pickle.loads(job)()  # loading it imports its module, which may fail too
            except Exception as error:
                answer = Failure.of(error)
            connection.send(answer)

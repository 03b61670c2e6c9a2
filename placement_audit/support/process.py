"""Start a Python process that cannot outlive this one, and nor can whatever it starts."""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from placement_audit.errors import AuditError

# Finds this package wherever the parent did, without leaving its folder or the working directory on the child's path.
_BOOT = """\
import sys
path = [entry for entry in sys.path if entry]
sys.path[:] = [*path, sys.argv.pop(1)]
import placement_audit.{module} as child
from placement_audit.support import process
sys.path[:] = path
process.end_with_parent(int(sys.argv.pop(1)))
child.main(*sys.argv[1:])
"""


@contextlib.contextmanager
def started(
    module: str, arguments: Sequence[object], *, pass_fds: Sequence[int], **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """Run `main(*arguments)` of a module of this package. Leaving the block kills it and all its descendants.

    The parent's copies of `pass_fds` are closed.
    """
    if os.name != "posix":
        raise AuditError("Real runs need macOS or Linux; on Windows, use WSL.")
    watched, lifeline = os.pipe()
    root = Path(__file__).parents[2]
    # -u unbuffers C's stdout too, so the placer's lines arrive whole.
    command = [sys.executable, "-u", "-c", _BOOT.format(module=module), *map(str, (root, watched, *arguments))]
    try:
        process = subprocess.Popen(command, pass_fds=(watched, *pass_fds), start_new_session=True, **options)
    except OSError as error:
        os.close(lifeline)
        raise AuditError(f"Cannot start {sys.executable}: {error.strerror or error}.") from error
    finally:
        for descriptor in (watched, *pass_fds):
            os.close(descriptor)
    try:
        yield process
    finally:
        signal_all(process, signal.SIGKILL)
        process.wait()
        os.close(lifeline)


def signal_all(process: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a group of zombies
        os.killpg(process.pid, number)


def end_with_parent(watched: int) -> None:
    """In the child. The pipe closes when the parent dies, however it does."""

    def watch() -> None:
        with contextlib.suppress(OSError):  # a script may close descriptors that it does not know
            os.read(watched, 1)
            os.killpg(0, signal.SIGKILL)

    os.set_inheritable(watched, False)
    _thread.start_new_thread(watch, ())  # unseen by a script that lists or joins its threads


def flush_output() -> None:
    """Before an exit that skips Python's own."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # the program may have closed it
            stream.flush()


def ending(status: int) -> str:
    """How a process ended, such as "was killed by SIGABRT"."""
    if status >= 0:
        return f"exited with status {status}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"

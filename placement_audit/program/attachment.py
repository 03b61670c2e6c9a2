"""Attach to the child process before the program starts, and to TensorFlow once the program has imported it.

TensorFlow is not imported here, since the program may set variables for it first.
"""

from __future__ import annotations

import atexit
import os
import sys
import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from placement_audit.compat.patch import ImportWatcher, patch, when_imported
from placement_audit.program.guards import confinement, interaction, native_libraries, outbound, python_files
from placement_audit.program.jobs import EventFile, GuardedJob, Milestone, Run, TensorFlowImported
from placement_audit.program.session import Session
from placement_audit.tracing.saved_model import require_tensorflow_backend
from placement_audit.transforms import gate

_LEVEL = "TF_CPP_MIN_LOG_LEVEL"


def watch_for_line(channel: EventFile) -> None:
    """Tell the parent if the program calls `enable_rewrites()`, so that no advice asks for that."""

    def tell(original: Any, /, *args: Any, **kwargs: Any) -> None:
        channel.send(Milestone.REWRITES_ENABLED)
        original(*args, **kwargs)

    patch(gate.Rewrites, "__init__", tell)


def watch_placement(job: Run, channel: EventFile) -> None:
    def install() -> None:
        from placement_audit.program.placement_logging import RunWatcher

        RunWatcher(channel, job.steps).install()

    keeper = _LogLevelKeeper(channel)
    sys.meta_path.insert(0, keeper)
    if job.rewrite:
        gate.enable_rewrites()
    if "tensorflow" in sys.modules:  # a sitecustomize may have imported it
        keeper.find_spec("tensorflow.")
    _once_tensorflow_is_imported(["tensorflow"], install)


@dataclass
class _LogLevelKeeper:
    """Many scripts silence TensorFlow's log before importing it. The parent hides those lines instead."""

    channel: EventFile
    is_done: bool = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name.startswith("tensorflow.") and not self.is_done:  # its first part is found before any native code loads
            self.is_done = True
            self.channel.send(TensorFlowImported(os.environ.get(_LEVEL, "0")))
            os.putenv(_LEVEL, "0")  # native code sees this, and `os.environ` does not


def guard(session: Session) -> None:
    """Call this once, before the program starts."""
    (session.scratch / "t").mkdir(exist_ok=True)
    tempfile.tempdir = os.environ["TMPDIR"] = str(session.scratch / "t")
    sys.dont_write_bytecode = True
    is_confined = not session.job.unconfined and confinement.refuses_connections()
    python_files.install(session)
    native_libraries.install(session)
    outbound.install(session, is_confined=is_confined)
    interaction.install(session)
    session.start()
    _guard_spawned_workers(session)

    def install_hooks() -> None:
        from placement_audit.program.steps import hooks

        hooks.install(session)

    when_imported("keras", require_tensorflow_backend)
    _once_tensorflow_is_imported(["tensorflow", "keras", "tf_keras"], install_hooks)


def _once_tensorflow_is_imported(awaited: Collection[str], action: Callable[[], None]) -> None:
    """The action waits while any of `awaited`, or a module of this package, is in the middle of its import."""

    def act_if_imported() -> None:
        if hasattr(sys.modules.get("tensorflow"), "function"):
            watcher.__exit__()
            action()

    watcher = ImportWatcher(awaited, act_if_imported, after_own_imports=True)
    watcher.__enter__()
    act_if_imported()


def _guard_spawned_workers(session: Session) -> None:
    """Guard the workers that start as a fresh Python, as on a Mac. A forked one inherits the guards.

    A worker unpickles its preparation data before it imports the program, so the guards travel in that.
    """

    class Guards:
        def __reduce__(self) -> tuple[Any, ...]:
            return _start_worker, (session.job, session.scratch)

    def prepare(original: Any, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {**original(*args, **kwargs), "placement_audit": Guards()}

    for name in ("multiprocessing.spawn", "joblib.externals.loky.backend.spawn"):
        when_imported(name, lambda spawn: patch(spawn, "get_preparation_data", prepare))


def _start_worker(job: GuardedJob, scratch: Path) -> None:
    session = Session(job, scratch, sys.stderr, is_worker=True)
    guard(session)
    atexit.register(session.flush)

"""The child process of `check`, `run` and `compare`: read the job, run the program, and say how it ended."""

from __future__ import annotations

import atexit
import faulthandler
import io
import os
import pickle
import re
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

from placement_audit.compat.errors import tensorflow_is_missing
from placement_audit.compat.frames import describe
from placement_audit.errors import AuditError
from placement_audit.fixes.model_files import restore_optimizer
from placement_audit.program import attachment, source
from placement_audit.program.guards import confinement
from placement_audit.program.jobs import EventFile, FixJob, Run, Stopped
from placement_audit.program.session import Session
from placement_audit.support import phrases
from placement_audit.tracing import saved_model

_REFUSAL = re.compile(r"Permission denied|Operation not permitted|Couldn.t connect to server")
_UNCONFINED = (
    "This system cannot keep native code from changing your files: {reason}. "
    "So a program is run only with --unconfined, which guards what Python does and no more."
)


def main(folder: str, stdout: str, stderr: str) -> None:
    """`stdout` and `stderr` are descriptors that lead straight to the user. 1 and 2 lead to the parent."""
    scratch = Path(folder)
    job = pickle.loads((scratch / "job").read_bytes())
    streams = _reopened(sys.stdout, int(stdout)), _reopened(sys.stderr, int(stderr))
    faulthandler.enable(2)
    attachment.watch_for_line(EventFile(scratch))
    if isinstance(job, Run):
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__ = streams  # type: ignore[misc]
        _run_for_real(job, EventFile(scratch))
    else:
        _run_guarded(Session(job, scratch, streams[1], is_worker=False))


def _reopened(stream: Any, descriptor: int) -> io.TextIOWrapper:
    """Unbuffered, so that a native abort loses nothing that was printed."""
    os.set_inheritable(descriptor, False)
    raw = io.FileIO(descriptor, "w", closefd=False)
    return io.TextIOWrapper(raw, stream.encoding, stream.errors, write_through=True)


def _run_for_real(job: Run, channel: EventFile) -> None:
    attachment.watch_placement(job, channel)
    try:
        if job.program.kind == "module":
            source.run_module(job.program)
        else:
            source.run_script(job.program)
    except SystemExit:
        raise
    except BaseException as error:
        _drop_own_frames(error)
        if isinstance(error, AuditError) and error.__traceback__ is None:  # the program never started
            channel.send(error)
            return
        summary = f"{type(error).__name__}: {error}".strip().partition("\n")[0][:200].rstrip(".: ")
        channel.send(Stopped(f"raised {summary}", "".join(traceback.format_exception(error)), failed=True))
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)


def _run_guarded(session: Session) -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        if not session.job.unconfined:
            confinement.confine(session.scratch, session.broker.folder)
    except confinement.CannotConfine as reason:
        session.channel.send(AuditError(_UNCONFINED.format(reason=reason)))
        return
    attachment.guard(session)
    threading.excepthook = lambda failure: _report_ending(session, failure.exc_value)
    try:
        _run_program(session)
        session.has_completed = True
    except BaseException as error:
        session.has_completed = _is_success(error)
        _report_ending(session, error)
    # What Python does on its way out. Nothing can be traced once Keras's own exit handlers have run.
    threading._shutdown()  # type: ignore[attr-defined]  # noqa: SLF001
    session.audit_open_steps()
    atexit._run_exitfuncs()  # noqa: SLF001
    session.end()


def _run_program(session: Session) -> None:
    job, program = session.job, session.job.program
    custom_objects = saved_model.import_custom_objects(job.modules)
    if program.kind == "script":
        source.run_script(program, session.compile)
    elif program.kind == "notebook":
        source.run_notebook(program, session.compile, session.skip)
    elif program.kind == "module":
        source.run_module(program)
    elif program.kind == "function":
        _take(session, *source.call_function(program, session.compile))
    else:
        model = saved_model.load(program.name, job.unsafe, custom_objects)
        if isinstance(job, FixJob) and (loss := restore_optimizer(model, program.name, job.allow_changes)):
            print(phrases.inert(loss), file=session.terminal)
        _take(session, model)


def _take(session: Session, subject: object, *inputs: Any) -> None:
    """Do the job on a subject that the user has named, and end."""
    from placement_audit.program.steps import hooks, keras_calls  # without TensorFlow, this says what to install

    keras_calls.take_model(hooks.install(session), subject, inputs, None)


def _is_success(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and error.code in (None, 0)


def _report_ending(session: Session, error: BaseException | None) -> None:
    if error is None or _is_success(error):
        return
    if isinstance(error, ModuleNotFoundError) and error.name in ("tensorflow", "keras"):
        session.channel.send(tensorflow_is_missing())
    elif isinstance(error, SystemExit):
        session.channel.send(Stopped(f"the program exited with {error.code!r}.", failed=True))
    elif isinstance(error, AuditError) and not session.has_stepped():
        session.channel.send(AuditError(str(error)))
    else:
        reason = f"the program raised {describe(error)}"
        if not session.job.unconfined and _REFUSAL.search(str(error)):
            reason += " Here native code can neither write files nor connect; --unconfined lets it."
        _drop_own_frames(error)
        session.channel.send(Stopped(reason, "".join(traceback.format_exception(error)), failed=True))


def _drop_own_frames(error: BaseException) -> None:
    """Start its traceback at the program's first frame."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith((f"{__package__}.", "runpy")):
        frames = frames.tb_next
    error.__traceback__ = frames

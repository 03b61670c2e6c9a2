"""Attach to TensorFlow and Keras when the program imports them: it may set variables before it does."""

from __future__ import annotations

import atexit
import functools
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TextIO

from placement_audit.compat.patch import ImportWatcher, patch, when_imported
from placement_audit.fixes.model_files import restore_optimizer
from placement_audit.program.jobs import FixJob, GuardedJob
from placement_audit.program.session import Session
from placement_audit.support import phrases
from placement_audit.tracing import saved_model

if TYPE_CHECKING:
    from placement_audit.program.steps.hooks import StepHooks


_FRAMEWORKS = ("tensorflow", "keras", "tf_keras")


class Attachment:
    """Making one puts the session's guards in place."""

    def __init__(self, session: Session, terminal: TextIO) -> None:
        self._session = session
        self._terminal = terminal
        self._hooks: StepHooks | None = None
        self._is_attaching = False
        self._paths = session.install_guards()
        ImportWatcher(_FRAMEWORKS, self._attach, after_own_imports=True).__enter__()
        self._attach()  # a sitecustomize may have imported them

    def import_custom_objects(self) -> dict[str, Any]:
        return saved_model.import_custom_objects(self._session.job.modules)

    def load_saved_model(self, custom_objects: dict[str, Any]) -> Any:
        job = self._session.job
        model = saved_model.load(job.program.name, job.unsafe, custom_objects)
        if isinstance(job, FixJob) and (loss := restore_optimizer(model, job.program.name, job.allow_changes)):
            print(phrases.inert(loss), file=self._terminal)
        return model

    def take(self, subject: object, *inputs: Any) -> NoReturn:
        """Do the job on a subject that the user has named, and end."""
        import placement_audit.compat.tensorflow  # noqa: F401 (without TensorFlow, this says what to install)

        assert self._hooks is not None
        self._hooks.single_model.take(subject, inputs, None)

    def _attach(self) -> None:
        if hasattr(keras := sys.modules.get("keras"), "Model"):
            saved_model.require_tensorflow_backend(keras)
        if self._is_attaching or not hasattr(sys.modules.get("tensorflow"), "function"):
            return
        self._is_attaching = True
        try:
            from placement_audit.program.steps.hooks import StepHooks

            self._hooks = self._hooks or StepHooks(self._session, self._paths, self._terminal)
            self._hooks.attach_to_keras()
        finally:
            self._is_attaching = False


_SPAWNING_MODULES = ("multiprocessing.spawn", "joblib.externals.loky.backend.spawn")


def guard_spawned_workers(job: GuardedJob, scratch: Path) -> None:
    """Guard the workers that start as a fresh Python, as on a Mac. A forked one inherits the guards.

    A worker unpickles its preparation data before it imports the program, so the guards travel in that.
    """

    def prepare(original: Any, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {**original(*args, **kwargs), "placement_audit": _Guards(job, scratch)}

    def adapt(module: str) -> None:
        patch(sys.modules[module], "get_preparation_data", prepare)

    for module in _SPAWNING_MODULES:
        when_imported(module, functools.partial(adapt, module))


class _Guards:
    def __init__(self, job: GuardedJob, scratch: Path) -> None:
        self._arguments = job, scratch

    def __reduce__(self) -> tuple[Any, ...]:
        return _start_worker, self._arguments


def _start_worker(job: GuardedJob, scratch: Path) -> None:
    session = Session(job, scratch, is_worker=True)
    Attachment(session, sys.stderr)
    guard_spawned_workers(job, scratch)
    atexit.register(session.flush)

"""Attach to TensorFlow and Keras when the program imports them: it may set variables before it does."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, NoReturn, TextIO

from placement_audit.hooks.import_hooks import ImportWatcher
from placement_audit.inputs import saved_model
from placement_audit.program.session import Session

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
        return saved_model.load(job.program.name, job.unsafe, custom_objects)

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

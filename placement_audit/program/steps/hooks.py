"""Put in place all that catches a program's steps. Import this once the program has imported TensorFlow."""

from __future__ import annotations

from typing import TextIO

from placement_audit.compat.keras import keras_of, loaded_kerases
from placement_audit.compat.program_calls import ConcreteFunction
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.tf_functions import Function
from placement_audit.program.guards import tensorflow_files
from placement_audit.program.guards.native_paths import NativePaths
from placement_audit.program.session import Session
from placement_audit.program.steps.auditor import StepAuditor
from placement_audit.program.steps.eager_recorder import EagerRecorder
from placement_audit.program.steps.function_calls import FunctionCalls
from placement_audit.program.steps.keras_calls import KerasCalls
from placement_audit.program.steps.single_model import SingleModel
from placement_audit.program.steps.state import state


class StepHooks:
    def __init__(self, session: Session, paths: NativePaths, terminal: TextIO) -> None:
        tensorflow_files.install(paths, lambda: state.is_auditing)
        auditor = StepAuditor(session)
        self.single_model = SingleModel(auditor, terminal)
        self._recorder = EagerRecorder(auditor)
        self._keras_calls = KerasCalls(auditor, self._recorder, self.single_model)
        self._attached: set[str] = set()
        FunctionCalls(auditor, self._recorder)
        session.loops.is_model = _is_model
        session.before_end += [self._recorder.close_all, auditor.audit_across_steps]

    def attach_to_keras(self) -> None:
        """Attach to each Keras that has been imported since the last call."""
        for keras in loaded_kerases():
            if keras.package not in self._attached:
                self._attached.add(keras.package)
                self._recorder.attach(keras)
                self._keras_calls.attach(keras)


def _is_model(value: object) -> bool:
    """Whether calling it may be a step: a layer, a function, a `tf.Module`, or a loaded SavedModel."""
    if keras_of(value) is not None:
        return not hasattr(value, "update_state")  # Keras 2's metrics are layers
    cls = type(value)
    is_loaded = cls.__module__.startswith("tensorflow") and cls.__name__ in ("_UserObject", "_SignatureMap")
    return is_loaded or issubclass(cls, (Function, ConcreteFunction, tf.Module))

"""Stand in for the loop of `fit`: call the callbacks for a few epochs, and make up a history for all."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from placement_audit.compat.classes import is_a, is_framework_class
from placement_audit.compat.keras import adapter_for
from placement_audit.compat.types import Model, Nest
from placement_audit.program.loops.watcher import LoopWatcher
from placement_audit.program.steps import placeholders

# The callbacks hear of the first epochs, within both of these limits, and of the last.
MAX_EPOCHS_CALLED = 10
MAX_CALLBACK_SECONDS = 2.0
MAX_HISTORY = 1_000_000  # epochs


class Logged(NamedTuple):
    """The specs of what each step returns."""

    train: Nest
    has_validation: bool
    validation: Nest


def pretend_to_fit(
    model: Model, given: Mapping[str, Any], logged: Logged, steps: int | None, loops: LoopWatcher
) -> Any:
    """`given` holds the arguments of `fit` by name. Returns its `History`."""
    first = given.get("initial_epoch") or 0
    epochs = range(first, min(given.get("epochs", 1), first + MAX_HISTORY))
    callbacks = callback_list(model, given, add_history=True, epochs=given.get("epochs", 1), steps=steps)
    model.stop_training = False
    called: list[int] = []
    logs: dict[str, Any] = {}
    with _saving_after_each_batch(callbacks.callbacks):
        callbacks.on_train_begin()
        for epoch in _epochs_to_call(epochs):
            logs = _call_epoch(callbacks, epoch, logged, (epoch - first + 1) / len(epochs))
            called.append(epoch)
            if model.stop_training:
                epochs = range(first, epoch + 1)
                break
        callbacks.on_train_end(logs)
    if len(called) < len(epochs):
        _fill_in(model.history, called, epochs)
    for callback in callbacks.callbacks:
        skipped = ("epoch",) * (len(called) < len(epochs)) + ("batch",) * (steps != 1)
        own = [name for cls in type(callback).__mro__ if not is_framework_class(cls) for name in vars(cls)]
        hooks = [name for name in own if name.startswith("on_") and any(word in name for word in skipped)]
        loops.skipped_calls_of(callback, hooks, "the rest of `fit` was skipped")
    return model.history


def callback_list(model: Model, given: Mapping[str, Any], **options: Any) -> Any:
    cls, callbacks = adapter_for(model).api.callbacks.CallbackList, given.get("callbacks")
    return callbacks if isinstance(callbacks, cls) else cls(callbacks, model=model, verbose=0, **options)


def call_evaluation(callbacks: Any, logs: dict[str, Any]) -> None:
    callbacks.on_test_begin()
    callbacks.on_test_batch_begin(0)
    callbacks.on_test_batch_end(0, dict(logs))
    callbacks.on_test_end(dict(logs))


def _epochs_to_call(epochs: range) -> Iterator[int]:
    deadline = time.monotonic() + MAX_CALLBACK_SECONDS
    for epoch in epochs[:-1][:MAX_EPOCHS_CALLED]:
        if time.monotonic() < deadline:
            yield epoch
    yield from epochs[-1:]


def _call_epoch(callbacks: Any, epoch: int, logged: Logged, progress: float) -> dict[str, Any]:
    logs = placeholders.logs(logged.train, progress)
    callbacks.on_epoch_begin(epoch)
    callbacks.on_train_batch_begin(0)
    callbacks.on_train_batch_end(0, dict(logs))
    if logged.has_validation:
        validation = placeholders.logs(logged.validation, progress)
        call_evaluation(callbacks, validation)
        logs.update({f"val_{name}": value for name, value in validation.items()})
    callbacks.on_epoch_end(epoch, logs)
    return logs


@contextlib.contextmanager
def _saving_after_each_batch(callbacks: list[Any]) -> Iterator[None]:
    """A checkpoint that waits for so many batches would never be written."""
    with contextlib.ExitStack() as stack:
        for callback in callbacks:
            if is_a(callback, "ModelCheckpoint") and isinstance(callback.save_freq, int):
                stack.callback(setattr, callback, "save_freq", callback.save_freq)
                callback.save_freq = 1
        yield


def _fill_in(history: Any, called: list[int], epochs: range) -> None:
    """Give the history a value for each epoch that was skipped, between those of its neighbours."""
    history.epoch = list(epochs)
    for name, values in history.history.items():
        values = values[-len(called) :]
        if len(values) == len(called) and all(isinstance(value, float | np.floating) for value in values):
            history.history[name] = np.interp(history.epoch, called, values).tolist()
        else:
            history.history[name] = [*values, *values[-1:] * (len(epochs) - len(values))]

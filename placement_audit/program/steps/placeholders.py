"""Stand in for steps that are not run: read no more of their data than is needed, and make up their results."""

from __future__ import annotations

import contextlib
import itertools
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from placement_audit.compat.keras import adapter_for
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Model, Nest, Spec, is_a, is_framework_class
from placement_audit.errors import AuditError
from placement_audit.program.loop_watcher import LoopWatcher
from placement_audit.program.steps.auditor import Audited, running
from placement_audit.tracing.specs import DEFAULT_BATCH_SIZE, is_stream, made_up, map_leaves, unpack

_HIGHER_IS_BETTER = re.compile(
    r"acc|auc|precision|recall|score|iou|f1|fbeta|fmeasure|dice|sensitivity|specificity|psnr"
)
_LACKS_A_DEVICE = re.compile(
    r"No OpKernel|No registered|Could not find device|Cannot assign a device|registered platform"
)


class Data(NamedTuple):
    """The inputs and the batch size that `audit` takes."""

    inputs: tuple[Any, ...]
    batch_size: int | None


def data_of(given: Mapping[str, Any], *, is_one_batch: bool = False) -> Data:
    """From the arguments of the call, by name. It takes one batch from a generator."""
    x: Any = given.get("x")
    y, weights = given.get("y"), given.get("sample_weight")
    if is_generator(x):
        batch = next(x, None)
        if batch is None:
            raise AuditError("The generator holds no batches.")
        x, y, weights = unpack(tuple(batch) if isinstance(batch, list) else batch)
        is_one_batch = True
    if is_stream(x):
        return Data((x,), None)
    if given.get("class_weight") and weights is None and y is not None:
        weights = np.broadcast_to(np.float32(1), [rows_of(x)])
    return Data((x, y, weights), rows_of(x) if is_one_batch else given.get("batch_size"))


def validation_data_of(given: Mapping[str, Any], training: Data) -> Data | None:
    data, size = given.get("validation_data"), given.get("validation_batch_size") or given.get("batch_size")
    if data is None or (isinstance(data, tuple | list) and not data):
        inputs = (*training.inputs[:2], given.get("sample_weight"))
        return Data(inputs, size) if given.get("validation_split") else None
    x, y, weights = unpack(tuple(data) if isinstance(data, list) else data)
    return data_of({"x": x, "y": y, "sample_weight": weights, "batch_size": size})


def is_generator(x: object) -> bool:
    return isinstance(x, Iterator) and not hasattr(x, "__getitem__")


def rows_of(x: Nest) -> int:
    leaves: list[Any] = []
    map_leaves(leaves.append, x)
    return next((int(leaf.shape[0] if hasattr(leaf, "shape") else len(leaf)) for leaf in leaves), 0)


def steps_of(data: Data) -> int | None:
    """The batches in an epoch, where that is known without reading them."""
    x = data.inputs[0]
    if isinstance(x, tf.data.Dataset):
        return max(int(x.cardinality()), 0) or None
    if is_stream(x):
        return len(x) if hasattr(x, "__len__") else None
    return -(-rows_of(x) // (data.batch_size or DEFAULT_BATCH_SIZE))


def first_batch_and_rows(x: Any, batch_size: int | None, steps: int | None) -> tuple[Nest, int]:
    """The inputs of the first batch that `predict` would read, and the number of samples that it would return."""
    if not is_stream(x):
        size, rows = batch_size or DEFAULT_BATCH_SIZE, rows_of(x)
        first = x if rows <= size else map_leaves(lambda leaf: _head(leaf, size), x)
        return list(first) if isinstance(x, list) else first, min(rows, size * steps if steps else rows)
    if hasattr(x, "__getitem__") and hasattr(x, "__len__") and len(x):
        first, last = (unpack(x[index])[0] for index in (0, min(len(x), steps or len(x)) - 1))
        return first, rows_of(first) * (min(len(x), steps or len(x)) - 1) + rows_of(last)
    inputs = (unpack(batch)[0] for batch in itertools.islice(x, steps))
    first = next(inputs, None)
    if first is None:
        raise AuditError("The data to predict holds no batches.")
    return first, rows_of(first) + sum(map(rows_of, inputs))


def repeated(outputs: Nest, rows_given: int, rows: int) -> Nest:
    """The outputs for `rows_given` samples, repeated as if for `rows`."""

    def extend(output: Any) -> Any:
        if output is None or not len(output.shape):
            return output
        indices = np.arange(output.shape[0] * rows // rows_given) % output.shape[0]
        return output[indices] if isinstance(output, np.ndarray) else tf.gather(output, indices)

    return tf.nest.map_structure(extend, outputs)


def _head(leaf: Any, size: int) -> Any:
    if isinstance(leaf, tf.SparseTensor):
        return tf.sparse.slice(leaf, [0] * leaf.shape.rank, [size, *leaf.shape[1:]])
    return leaf.iloc[:size] if hasattr(leaf, "iloc") else leaf.tocsr()[:size] if hasattr(leaf, "tocsr") else leaf[:size]


def tensors(specs: Nest, rows: int = 1) -> Nest:
    """Tensors that fit the specs, with values that a model could return."""

    def make(spec: Spec) -> Any:
        if not isinstance(spec, tf.TensorSpec | tf.RaggedTensorSpec | tf.SparseTensorSpec):
            return None
        if spec.dtype in (tf.resource, tf.variant):
            return None
        dense = tf.constant(made_up(spec, rows=rows, other=1), spec.dtype)
        if isinstance(spec, tf.RaggedTensorSpec):
            return tf.RaggedTensor.from_tensor(dense, ragged_rank=spec.ragged_rank)
        return tf.sparse.from_dense(dense) if isinstance(spec, tf.SparseTensorSpec) else dense

    with running():
        return tf.nest.map_structure(make, specs)


def run_if_possible(audited: Audited, run: Callable[[], Any], stand_in: Callable[[], Any]) -> Any:
    """Really run a step that does not train, unless it was traced for a GPU that is not here, or would crash on it."""
    if audited.can_run and not audited.trains:
        try:
            with running():
                return run()
        except tf.errors.OpError as error:
            if audited.outputs is None or not _LACKS_A_DEVICE.search(error.message):
                raise
            audited.can_run = False
    return stand_in()


def made_up_logs(specs: Nest, progress: float) -> dict[str, Any]:
    """What Keras would log when `progress`, from 0 to 1, of the training is done."""
    named = specs if isinstance(specs, dict) else {"loss": tf.TensorSpec([])}
    shapes = {name: getattr(getattr(spec, "shape", None), "dims", None) for name, spec in named.items()}
    values = {name: _metric(name, progress) for name in sorted(named, key=lambda name: name != "loss")}
    return {
        name: np.full([size.value or 1 for size in shape], value, "float32") if (shape := shapes[name]) else value
        for name, value in values.items()
    }


def _metric(name: str, progress: float) -> float:
    """A value that improves all along, so that the best checkpoint is the last and nothing stops early."""
    improves_upwards = _HIGHER_IS_BETTER.search(name.lower()) and "loss" not in name
    return 0.5 + 0.4 * progress if improves_upwards else 1.0 - 0.8 * progress


# The callbacks hear of the first epochs, within both of these limits, and of the last.
MAX_EPOCHS_CALLED = 10
MAX_CALLBACK_SECONDS = 2.0
MAX_HISTORY = 1_000_000  # epochs


def pretend_to_fit(
    model: Model,
    given: Mapping[str, Any],
    trained: Audited,
    validated: Audited | None,
    steps: int | None,
    loops: LoopWatcher,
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
            logs = _call_epoch(callbacks, epoch, trained, validated, (epoch - first + 1) / len(epochs))
            called.append(epoch)
            if model.stop_training:
                epochs = range(first, epoch + 1)
                break
        callbacks.on_train_end(logs)
    if len(called) < len(epochs):
        _fill_in(model.history, called, epochs)
    skipped = ("epoch",) * (len(called) < len(epochs)) + ("batch",) * (steps != 1)
    for callback in callbacks.callbacks:
        owners = [callback, *(cls for cls in type(callback).__mro__ if not is_framework_class(cls))]
        names = [name for owner in owners for name in vars(owner) if name.startswith("on_")]
        hooks = {name: getattr(callback, name) for name in names if any(word in name for word in skipped)}
        loops.skipped_calls_of(callback, hooks)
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


def _call_epoch(
    callbacks: Any, epoch: int, trained: Audited, validated: Audited | None, progress: float
) -> dict[str, Any]:
    logs = made_up_logs(trained.outputs, progress)
    callbacks.on_epoch_begin(epoch)
    callbacks.on_train_batch_begin(0)
    callbacks.on_train_batch_end(0, dict(logs))
    if validated:
        validation = made_up_logs(validated.outputs, progress)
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

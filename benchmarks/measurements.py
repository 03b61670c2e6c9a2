"""One measurement, in a process of its own: `python measurements.py NAME [ARGUMENT]` prints it as JSON."""

from __future__ import annotations

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from placement_audit import Target, audit
from placement_audit.predict.pipeline import predict
from placement_audit.predict.step_graph import place_step
from placement_audit.support.garbage_collection import collector_paused
from placement_audit.tracing import trace

keras, layers = tf.keras, tf.keras.layers
LABELS = np.zeros(8, "int64")


def resnet50() -> tuple[Any, Any]:
    return keras.applications.ResNet50(weights=None, input_shape=(32, 32, 3), classes=100), np.ones((8, 32, 32, 3), "f")


def bert_base() -> tuple[Any, Any]:
    """BERT-base's layers and sizes, written so that it builds on either Keras."""
    tokens = keras.Input([16], dtype="int32")
    x = layers.Dropout(0.1)(layers.LayerNormalization()(layers.Embedding(30522, 768)(tokens)))
    for _ in range(12):
        attended = layers.MultiHeadAttention(12, 64, dropout=0.1)(x, x)
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(attended))
        widened = layers.Dense(768)(layers.Dense(3072, "gelu")(x))
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(widened))
    return keras.Model(tokens, layers.Dense(2, "softmax")(layers.Dense(768, "tanh")(x[:, 0]))), np.ones(
        (8, 16), "int32"
    )


def lstm() -> tuple[Any, Any]:
    stack = [layers.Embedding(10_000, 128), layers.LSTM(128), layers.Dense(2, "softmax")]
    return keras.Sequential([keras.Input([100], dtype="int32"), *stack]), np.ones((8, 100), "int32")


MODELS: dict[str, Callable[[], tuple[Any, Any]]] = {"ResNet50": resnet50, "BERT-base": bert_base, "LSTM": lstm}


def compiled(name: str) -> tuple[Any, Any]:
    model, x = MODELS[name]()
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model, x


def timed(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def logged_step(name: str) -> dict[str, float]:
    tf.debugging.set_log_device_placement(True)
    with tempfile.TemporaryFile() as log:
        kept = os.dup(1), os.dup(2)
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        try:
            model, x = compiled(name)
            return {"seconds": timed(lambda: model.fit(x, LABELS, verbose=0))}
        finally:
            os.dup2(kept[0], 1)
            os.dup2(kept[1], 2)


def audited(name: str) -> dict[str, float]:
    model, x = compiled(name)
    return {
        "seconds": timed(lambda: str(audit(model, x, LABELS, target="metal"))),
        "further_target": timed(lambda: str(audit(model, x, LABELS, target="metal-1.1.0"))),
    }


def after_the_trace(ops: str) -> dict[str, float]:
    """A block of a real training step, called so often that inlining gives about this many ops."""
    model = keras.Sequential([keras.Input([8]), *(layers.Dense(8, name) for name in ("tanh", "elu") * 10)])
    optimizer = keras.optimizers.Adam()

    @tf.function
    def block(x: Any) -> Any:
        with tf.GradientTape() as tape:
            y = model(x)
        optimizer.apply_gradients(zip(tape.gradient(y, model.trainable_weights), model.trainable_weights, strict=True))
        return y

    def repeated(x: Any, times: int) -> Any:
        for _ in range(times):
            x = block(x)
        return x

    target, spec = Target.resolve("metal"), tf.TensorSpec([32, 8])
    one = len(place_step(trace(repeated, (spec, 1), target=target), target).nodes)
    traced = trace(repeated, (spec, round(int(ops) / one)), target=target)
    start = time.process_time()
    with collector_paused():
        report = predict(traced, target)
    str(report)
    return {"seconds": time.process_time() - start, "ops": len(report.op_records)}


def memory(megabytes: str) -> dict[str, float]:
    """Growth of the resident peak in an audit, as a share of the table. Needs Linux."""
    rows = int(megabytes) * 10**6 // (4 * 512)
    table = layers.Embedding(rows, 512, embeddings_initializer="ones")
    model = keras.Sequential([keras.Input([4], dtype="int32"), table, layers.Flatten(), layers.Dense(1)])
    model.compile(keras.optimizers.Adam(), "mse")
    with open("/proc/self/clear_refs", "w") as reset:  # noqa: PTH123
        reset.write("5")  # forget the peak so far: making the table may have needed twice its size
    before = _peak_bytes()
    audit(model, target="metal")
    return {"growth": (_peak_bytes() - before) / (int(megabytes) * 10**6)}


def _peak_bytes() -> int:
    with open("/proc/self/status") as status:  # noqa: PTH123
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


if __name__ == "__main__":
    measure = {each.__name__: each for each in (logged_step, audited, after_the_trace, memory)}[sys.argv[1]]
    print(f"\n{json.dumps(measure(sys.argv[2]))}", flush=True)
    os._exit(0)  # TensorFlow's buffered log lines would follow the result

"""The child of `training.py`: `COLUMN NAME...` trains each model for a few steps, and prints a line of JSON for it."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from typing import Any

import tensorflow as tf

from benchmarks.rewrites import timing_rewrites
from benchmarks.training_models import MODELS, keras
from tests.standin.counters import take_counts

STEPS = 3  # the first is traced, and the quicker of the others is kept


class Recorder(keras.callbacks.Callback):
    def on_train_begin(self, logs: Any = None) -> None:
        self.steps: list[dict[str, Any]] = []
        self.start = time.process_time()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        loss, seconds, counts = float(logs["loss"]), time.process_time() - self.start, take_counts()
        other = seconds - counts.kernel_seconds.total() - counts.copy_seconds
        self.steps.append({**counts._asdict(), "loss": loss, "seconds": seconds, "other_seconds": other})
        self.start = time.process_time()


def measure(name: str, with_the_line: bool) -> dict[str, Any]:
    keras.backend.clear_session()
    keras.mixed_precision.set_global_policy("float32")
    keras.utils.set_random_seed(0)
    build, batch = MODELS[name]
    recorder, spent = Recorder(), {}
    with contextlib.ExitStack() as stack:
        if with_the_line:
            from placement_audit import enable_rewrites

            spent = stack.enter_context(timing_rewrites())
            stack.enter_context(enable_rewrites())
        model, x, y = build(STEPS * batch + 1)  # as with most data, a short last batch leaves the size unknown
        model.fit(x, y, batch_size=batch, steps_per_epoch=STEPS, shuffle=False, verbose=0, callbacks=[recorder])
    return {
        **min(recorder.steps[1:], key=lambda step: step["seconds"]),
        "first_seconds": recorder.steps[0]["seconds"],
        "line_seconds": spent,
        "losses": [step["loss"] for step in recorder.steps],
        "sixteen_bits": keras.mixed_precision.global_policy().compute_dtype != "float32",
    }


def main(column: str, *names: str) -> None:
    tf.config.threading.set_intra_op_parallelism_threads(1)  # so that a kernel's time is its own thread's
    tf.config.threading.set_inter_op_parallelism_threads(1)  # idle threads spin, which would count as work
    for name in names:
        try:
            result = measure(name, column == "line")
        except Exception as error:  # a step that fails is a result
            result = {"error": f"{type(error).__name__}: {str(error)[-1500:]}"}
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)

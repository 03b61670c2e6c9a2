"""Measure what `enable_rewrites()` adds to a first step and to a cached call, on the stand-in GPU.

Times are CPU time: python -m benchmarks.rewrites
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

CALLS = 2_000


def _mlp(keras: Any) -> Any:
    return keras.Sequential([keras.Input((32,)), *(keras.layers.Dense(64, "relu") for _ in range(4))])


def _masked_lstm(keras: Any) -> Any:
    layers = keras.layers
    return keras.Sequential([keras.Input((20, 8)), layers.Masking(), layers.Bidirectional(layers.LSTM(16))])


def _transformer(keras: Any) -> Any:
    layers, inputs = keras.layers, keras.Input((16, 32))
    x = inputs
    for _ in range(4):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 8)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(32)(layers.Dense(64, "elu")(x)))
    return keras.Model(inputs, x)


def _application(name: str) -> Callable[[Any], Any]:
    return lambda keras: getattr(keras.applications, name)(weights=None, include_top=False, input_shape=(32, 32, 3))


MODELS = {
    "ReLU MLP": _mlp,
    "Masked LSTM": _masked_lstm,
    "Transformer": _transformer,
    "ResNet50": _application("ResNet50"),
    "ConvNeXtTiny": _application("ConvNeXtTiny"),
}


@contextlib.contextmanager
def timing_rewrites() -> Iterator[Counter[str]]:
    """Yields the CPU time of all "rewriting" so far, and of the "planning" within it: pricing, cutting and moving."""
    from placement_audit.compat.patch import patch
    from placement_audit.transforms.engine import rewriter, running

    spent: Counter[str] = Counter()

    def timed(part: str, original: Callable[..., Any], *arguments: Any) -> Any:
        start = time.thread_time()
        result = original(*arguments)
        spent[part] += time.thread_time() - start
        return result

    with (
        patch(running.Runner, "choose", functools.partial(timed, "rewriting")),
        patch(rewriter._Rewriter, "_plan", functools.partial(timed, "planning")),
    ):
        yield spent


def first_step(name: str) -> dict[str, float]:
    """CPU time of a first `fit`, and of the rewriting within it. ConvNeXt has no first step without the rewrites."""
    import numpy as np
    import tensorflow as tf

    import placement_audit

    model = MODELS[name](tf.keras)
    model.compile("adam", "mse")
    x, y = (np.ones((2, *shape[1:]), "float32") for shape in (model.inputs[0].shape, model.outputs[0].shape))
    start = time.thread_time()
    with timing_rewrites() as spent, placement_audit.enable_rewrites() as handle:
        enabling, start = time.thread_time() - start, time.process_time()
        model.fit(x, y, verbose=0)
        seconds = time.process_time() - start
    nodes = sum(change.nodes for change in handle.applied)
    return {"seconds": seconds, "rewriting": spent["rewriting"], "enabling": enabling, "nodes": nodes}


def cached_call() -> dict[str, float]:
    """Microseconds in the gate. A real call takes a hundred times as long, so the runtime's part is left out."""
    import tensorflow as tf
    from tensorflow.python.eager import context

    import placement_audit

    function = tf.function(tf.math.expm1).get_concrete_function(tf.ones(3))
    runtime, real = context.context(), context.Context.call_function

    def per_call() -> float:
        start = time.thread_time()
        for _ in range(CALLS):
            runtime.call_function(function.name, [], 1)
        return (time.thread_time() - start) / CALLS * 1e6

    context.Context.call_function = lambda *arguments: None
    bare = min(per_call() for _ in range(5))
    with placement_audit.enable_rewrites():
        gated = min(per_call() for _ in range(5))
    context.Context.call_function = real
    return {"microseconds": gated - bare}


def _on_standin(name: str, keras: int) -> dict[str, float]:
    from tests.standin import StandIn

    environment = {"TF_USE_LEGACY_KERAS": str(int(keras == 2))}
    result = StandIn(plugin_faults=True).python("-m", "benchmarks.rewrites", "--child", name, env=environment)
    if result.returncode:
        sys.exit(result.stderr[-3000:])
    return json.loads(result.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=MODELS, action="append")
    parser.add_argument("--keras", type=int, choices=(2, 3), default=3)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(first_step(options.child) if options.child in MODELS else cached_call()))
        return
    print("| Model | Nodes rewritten | First step, apart from rewriting | Rewriting | Added |\n|---|---|---|---|---|")
    for name in options.only or MODELS:
        run = _on_standin(name, options.keras)
        rest = run["seconds"] - run["rewriting"]
        cells = name, run["nodes"], f"{rest:.2f} s", f"{run['rewriting']:.2f} s", f"{run['rewriting'] / rest:.0%}"
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    print(f"\nThe line itself, once: {run['enabling']:.2f} s")
    print(f"A cached call: {_on_standin('call', options.keras)['microseconds']:.1f} µs")


if __name__ == "__main__":
    main()

"""Print the seconds that `fix` takes on the MLP or the Transformer. With public names alone, any release runs it."""

from __future__ import annotations

import sys
import time

import keras
import numpy as np
from keras import layers

from placement_audit import fix


def mlp() -> tuple[keras.Model, np.ndarray]:
    """Half a million parameters."""
    hidden = [layers.Dense(128, "selu") for _ in range(30)]
    model = keras.Sequential([keras.Input([64]), *hidden, layers.Dense(10, "softmax")])
    return model, np.random.default_rng(0).normal(size=(32, 64)).astype("float32")


def transformer() -> tuple[keras.Model, np.ndarray]:
    tokens = keras.Input([32], dtype="int32")
    x = layers.Embedding(1000, 64)(tokens)
    for _ in range(3):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(128, "gelu")(x)))
    model = keras.Model(tokens, layers.Dense(10, "softmax")(layers.GlobalAveragePooling1D()(x)))
    return model, np.random.default_rng(0).integers(1000, size=(32, 32), dtype="int32")


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    model, x = {"MLP": mlp, "Transformer": transformer}[sys.argv[1]]()
    model.compile("adam", "sparse_categorical_crossentropy")
    start = time.perf_counter()
    result = fix(model, x, np.arange(len(x)) % 10, target="metal")
    seconds = time.perf_counter() - start
    if result.report.verdict != "clean":
        sys.exit(f"The model was not fixed:\n{result.report}")
    print(seconds)

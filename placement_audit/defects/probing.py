"""What the defects' probes share. Each is handed the `tensorflow` module, so that importing the records stays quick."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

from placement_audit.defects.record import ProbeUnavailable

Results = tuple[Any, Any]


def sample(tf: ModuleType, *shape: int, dtype: str = "float32") -> Any:
    """Fixed numbers of both signs. The GPU's random ops are not used, since they are under test too."""
    numbers = [math.sin(1.7 * index + len(shape)) for index in range(math.prod(shape))]
    return tf.constant(numbers, dtype, shape)


def against_cpu(tf: ModuleType, function: Callable[..., Any], *inputs: Any) -> Results:
    """The function's result as a graph on the default device, and op by op on the CPU, where nothing is fused."""
    with tf.device("CPU"):
        expected = function(*inputs).numpy()
    return as_graph(tf, function)(*inputs).numpy(), expected


def as_graph(tf: ModuleType, function: Callable[..., Any]) -> Any:
    """A `tf.function` of its own, so that it is optimized with the options and the environment of this moment."""
    return tf.function(lambda *inputs: function(*inputs), autograph=False)


def keras_of(tf: ModuleType, major: int) -> Any:
    """The Keras module of this major release."""
    if (3 if hasattr(tf.keras, "ops") else 2) == major:
        return tf.keras
    try:
        keras = importlib.import_module("tf_keras" if major == 2 else "keras")
    except ImportError:
        keras = None
    if keras is None or hasattr(keras, "ops") != (major == 3):
        raise ProbeUnavailable(f"Keras {major} is not installed")
    return keras

"""Have TensorFlow build other ops than it is asked for, while one thread traces one layer.

A layer can reach an op by many names (`tf.nn.elu`, `keras.activations.elu`, a reference taken at import), but all
of them pass through one private name in TensorFlow. That name is patched inside `intercepted`, for that thread alone.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import tensorflow as tf

from placement_audit.compat.errors import private_imports
from placement_audit.compat.patch import all_patched
from placement_audit.compat.tf_functions import Function
from placement_audit.compat.types import Spec

with private_imports():
    from tensorflow.python.autograph.core import ag_ctx
    from tensorflow.python.autograph.core.converter import ConversionOptions
    from tensorflow.python.autograph.impl.api import converted_call
    from tensorflow.python.eager.polymorphic_function.autograph_util import py_func_from_autograph
    from tensorflow.python.ops import (
        gen_array_ops,
        gen_image_ops,
        gen_linalg_ops,
        gen_math_ops,
        gen_nn_ops,
        gen_random_ops,
        gen_stateless_random_ops_v2,
    )
    from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

Replacement = Callable[..., Any]  # takes the op's arguments, and returns `NotImplemented` to let the op be built

_DISPATCHER = "_dispatcher_for_"  # an op that is exported as generated asks this hook first, with packed arguments
_GATES: dict[str, tuple[Any, str]] = {
    "Einsum": (gen_linalg_ops, "einsum"),
    "Elu": (gen_nn_ops, f"{_DISPATCHER}elu"),
    "Selu": (gen_nn_ops, f"{_DISPATCHER}selu"),
    "Softsign": (gen_nn_ops, f"{_DISPATCHER}softsign"),
    "Softplus": (gen_nn_ops, "softplus"),
    "Exp": (gen_math_ops, "exp"),
    "Expm1": (gen_math_ops, f"{_DISPATCHER}expm1"),
    "ResizeNearestNeighbor": (gen_image_ops, "resize_nearest_neighbor"),
    "SpaceToBatchND": (gen_array_ops, f"{_DISPATCHER}space_to_batch_nd"),
    "BatchToSpaceND": (gen_array_ops, f"{_DISPATCHER}batch_to_space_nd"),
    "BiasAdd": (gen_nn_ops, "bias_add"),
    "Conv2D": (gen_nn_ops, "conv2d"),
    "Conv3D": (gen_nn_ops, "conv3d"),
    "ResourceGather": (BaseResourceVariable, "sparse_read"),
    "ResourceGatherNd": (BaseResourceVariable, "gather_nd"),
    "GatherV2": (gen_array_ops, "gather_v2"),
    "ResourceApplyAdaMax": (tf.compat.v2.raw_ops, "ResourceApplyAdaMax"),
    "RandomUniform": (gen_random_ops, "random_uniform"),
    "RandomStandardNormal": (gen_random_ops, "random_standard_normal"),
    "StatelessRandomUniformV2": (gen_stateless_random_ops_v2, "stateless_random_uniform_v2"),
    "StatelessRandomNormalV2": (gen_stateless_random_ops_v2, "stateless_random_normal_v2"),
    "PartitionedCall": (Function, "__call__"),
}


_left_alone: ContextVar[frozenset[str]] = ContextVar("left_alone", default=frozenset())


@contextlib.contextmanager
def intercepted(replacements: Mapping[str, Replacement]) -> Iterator[None]:
    """Build `replacements[op](...)` in place of each op. Eager ops are left alone: they fall back one by one."""
    with all_patched((*_GATES[op], functools.partial(_gate, op, build)) for op, build in replacements.items()):
        yield


@contextlib.contextmanager
def suspended(ops: Iterable[str] = _GATES) -> Iterator[None]:
    """Replace none of these ops. By default that is all, for a trace that stands for an eager run."""
    token = _left_alone.set(_left_alone.get().union(ops))
    try:
        yield
    finally:
        _left_alone.reset(token)


def inline(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Trace a nested `tf.function` as part of its caller: without XLA, and not from a trace made earlier."""
    if "api_implements" in function._attributes:  # Keras 2 selects the fused RNN kernel by such a call
        return NotImplemented
    if function.input_signature:
        pairs = zip(args, function.input_signature, strict=False)
        args = (*(_conform(value, spec) for value, spec in pairs), *args[len(function.input_signature) :])
    if not function._autograph:
        return function.python_function(*args, **kwargs)
    with ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED):
        return py_func_from_autograph(function.python_function)(*args, **kwargs)


def call_as_converted(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """From an `unconverted` function, call another as its own caller would have: through AutoGraph, if it is on."""
    if ag_ctx.control_status_ctx().status != ag_ctx.Status.ENABLED:
        return function(*args, **kwargs)
    return converted_call(function, args, kwargs, options=ConversionOptions(recursive=True, optional_features=None))


def _conform(value: object, spec: Spec) -> Any:
    return tf.convert_to_tensor(value, spec.dtype) if isinstance(spec, tf.TensorSpec) else value


def _gate(op: str, replacement: Replacement, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if op in _left_alone.get() or tf.executing_eagerly():
        return original(*args, **kwargs)
    arguments = args[0] if _GATES[op][1].startswith(_DISPATCHER) else args
    if any(type(value).__name__.endswith("KerasTensor") for value in tf.nest.flatten(list(arguments))):
        return original(*args, **kwargs)
    with suspended([] if replacement is inline else [op]):  # a replacement may use the op that it replaces
        result = replacement(*arguments, **kwargs)
    return original(*args, **kwargs) if result is NotImplemented else result

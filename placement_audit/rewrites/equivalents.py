"""The ops that can be built out of others, and what to build for each."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from placement_audit.compat.devices import is_eager_tensor
from placement_audit.compat.interception import Replacement, inline, intercepted
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.variables import is_pinned
from placement_audit.errors import AuditError
from placement_audit.targets import resolve
from placement_audit.transforms.engine import templates
from placement_audit.transforms.op import Refusal
from placement_audit.transforms.ops.building_blocks import widen
from placement_audit.transforms.ops.elementwise import SELU_SCALE

Elementwise = Callable[[Any], Any]


@dataclass(frozen=True)
class Equivalent:
    title: str
    op_types: frozenset[str]  # those that are gone afterwards
    replacements: Mapping[str, Replacement]
    elementwise: Elementwise | None = None  # a function that builds the op, for the verifier to probe
    keeps_update: bool = True  # False if it changes the code that updates the weights


def _registered(*op_types: str) -> dict[str, Replacement]:
    return {op_type: functools.partial(_from_registry, op_type) for op_type in op_types}


def _from_registry(op_type: str, /, *args: Any, **kwargs: Any) -> Any:
    """Build the registry's formula while the layer is traced, so that TensorFlow differentiates it."""
    arguments = inspect.signature(getattr(tf.raw_ops, op_type)).bind(*args, **kwargs).arguments
    try:
        outputs = templates.call(op_type, resolve("metal"), **arguments)
    except Refusal:
        return NotImplemented
    return outputs[0] if outputs else tf.no_op()  # `tf.function` orders an update's own assignments


def _exponential_unit(op_type: str, slope: float, features: Any, name: str | None = None) -> Any:
    """The formula gets no large input: its exponential would overflow, and make the gradient NaN."""
    given = tf.convert_to_tensor(features)
    x = widen(given)
    return tf.cast(tf.where(x < 0, _from_registry(op_type, tf.minimum(x, 0)), x * slope), given.dtype)


def _activation(op: str, original: Elementwise, slope: float | None = None) -> Equivalent:
    title = f"compute {op.lower()} with ops that the GPU has"
    replacements = _registered(op) if slope is None else {op: functools.partial(_exponential_unit, op, slope)}
    return Equivalent(title, frozenset({op, f"{op}Grad"}), replacements, original)


def _einsum(inputs: Any, equation: str, name: str | None = None) -> Any:
    """A diagonal is left alone: its replacement needs a further rewrite, which only `enable_rewrites` makes."""
    terms = equation.replace(".", "").replace("->", ",").split(",")
    if any(len(set(term)) < len(term) for term in terms):
        return NotImplemented
    return _from_registry("Einsum", inputs, equation)


def _exp(x: Any, name: str | None = None) -> Any:
    """`exp(x)` in a form that Grappler does not fuse with a following `- 1`."""
    x = tf.convert_to_tensor(x)
    if not x.dtype.is_floating:
        return NotImplemented
    root = tf.exp(x * 0.5)
    return root * root


def _groups(x: Any, kernel: Any, data_format: str) -> int:
    """0 if a width is unknown."""
    channels, width = (x.shape[data_format.index("C")], kernel.shape[-2]) if x.shape.rank else (None, None)
    return int(channels // width) if channels and width else 0


def _conv2d_by_group(input: Any, filter: Any, *args: Any, **kwargs: Any) -> Any:
    x, kernel = tf.convert_to_tensor(input), tf.convert_to_tensor(filter)
    is_grouped = _groups(x, kernel, kwargs.get("data_format") or "NHWC") > 1
    return _from_registry("Conv2D", x, kernel, *args, **kwargs) if is_grouped else NotImplemented


def _conv3d_by_group(input: Any, filter: Any, *args: Any, **kwargs: Any) -> Any:
    """Without XLA, no device has a kernel for a 3-D convolution in groups."""
    x, kernel = tf.convert_to_tensor(input), tf.convert_to_tensor(filter)
    layout = kwargs.get("data_format") or "NDHWC"
    groups, axis = _groups(x, kernel, layout), layout.index("C")
    if groups < 2:
        return NotImplemented
    pairs = zip(tf.split(x, groups, axis), tf.split(kernel, groups, -1), strict=True)
    return tf.concat([tf.nn.conv3d(*pair, *args, **kwargs) for pair in pairs], axis)


def _dense_read(variable: Any, indices: Any, name: str | None = None) -> Any:
    """The gradient of a product is dense. That of `convert_to_tensor` or `identity` stays sparse."""
    if not variable.trainable or not variable.dtype.is_floating or is_pinned(variable):
        return NotImplemented
    return tf.gather(variable * 1.0, indices)


def _dense_read_nd(variable: Any, indices: Any, name: str | None = None) -> Any:
    """Also for a frozen table, since a target may lack ResourceGatherNd itself."""
    if is_pinned(variable):
        return NotImplemented
    return tf.gather_nd(variable * 1.0 if variable.dtype.is_floating else variable.read_value(), indices)


def _dense_gather(params: Any, indices: Any, axis: Any, batch_dims: int = 0, name: str | None = None) -> Any:
    params = tf.convert_to_tensor(params)  # Keras 3 passes its own kind of variable
    source = None if is_eager_tensor(params) else params.op
    while source is not None and source.type in ("Identity", "Cast"):
        source = source.inputs[0].op
    if source is None or source.type != "ReadVariableOp" or not params.dtype.is_floating:
        return NotImplemented
    return tf.gather(params * 1.0, indices, axis=axis, batch_dims=batch_dims)


def _plain_bias(value: Any, bias: Any, data_format: str | None = None, name: str | None = None) -> Any:
    x = tf.convert_to_tensor(value)
    if data_format and data_format.startswith("NC"):
        bias = tf.reshape(bias, tf.concat([[-1], tf.fill([tf.rank(x) - 2], 1)], 0))
    return tf.raw_ops.AddV2(x=x, y=bias)


_UNGROUPED = {"Conv2D": _conv2d_by_group, "Conv3D": _conv3d_by_group}

# Saved files hold these names, so none may go. New ops come through `enable_rewrites` alone.
EQUIVALENTS = {
    "einsum": Equivalent("compute Einsum as a matrix product", frozenset({"Einsum"}), {"Einsum": _einsum}),
    "elu": _activation("Elu", tf.nn.elu, slope=1.0),
    "selu": _activation("Selu", tf.nn.selu, slope=SELU_SCALE),
    "softplus": _activation("Softplus", tf.nn.softplus),
    "softsign": _activation("Softsign", tf.nn.softsign),
    "expm1": Equivalent(
        "compute exp(x) - 1 in a form that does not become Expm1",
        frozenset({"Expm1"}),
        {**_registered("Expm1"), "Exp": _exp},
        lambda x: tf.math.expm1(tf.minimum(x, 50.0)) + tf.exp(tf.minimum(x, 50.0)),
    ),
    "nearest": Equivalent(
        "upsample by repeating pixels",
        frozenset({"ResizeNearestNeighbor", "ResizeNearestNeighborGrad"}),
        _registered("ResizeNearestNeighbor"),
    ),
    "dilated": Equivalent(
        "dilate the convolution by rearranging its input with ops that the GPU has",
        frozenset({"SpaceToBatchND", "BatchToSpaceND"}),
        _registered("SpaceToBatchND", "BatchToSpaceND"),
    ),
    "grouped": Equivalent("compute the grouped convolution without XLA", frozenset(), _UNGROUPED),
    "no-xla": Equivalent("run the compiled function without XLA", frozenset(), _UNGROUPED),
    "adamax": Equivalent(
        "compute the Adamax update with ops that the GPU has",
        frozenset({"ResourceApplyAdaMax"}),
        _registered("ResourceApplyAdaMax"),
        keeps_update=False,
    ),
    "dense-gradient": Equivalent(
        "give the table a dense gradient",
        frozenset(),
        {"ResourceGather": _dense_read, "ResourceGatherNd": _dense_read_nd, "GatherV2": _dense_gather},
        keeps_update=False,
    ),
    "unfused": Equivalent("keep the plugin from fusing these layers' ops", frozenset(), {"BiasAdd": _plain_bias}),
}


def replacing(op_types: Iterable[str]) -> tuple[str, ...]:
    """The names of the equivalents that do away with any of these ops."""
    culprits = set(op_types)
    return tuple(name for name, equivalent in EQUIVALENTS.items() if equivalent.op_types & culprits)


def check_names(names: Iterable[str]) -> None:
    for name in names:
        if name not in EQUIVALENTS:
            raise AuditError(f"There is no rewrite named {name!r}; choose from {', '.join(EQUIVALENTS)}.")


def equivalent_ops(*names: str) -> Any:
    """Inside a `tf.function`, build the named ops out of others. A context manager, and a decorator too."""
    check_names(names)
    replacements = {op: build for name in names for op, build in EQUIVALENTS[name].replacements.items()}
    return intercepted({"PartitionedCall": inline, **replacements} if names else {})

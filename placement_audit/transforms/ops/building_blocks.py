"""Building blocks for replacements: elementwise arithmetic, and moving data along axes.

Grappler rewrites arithmetic after placement, so some natural forms are avoided here and in the families: it turns
`exp(x) - 1` into Expm1, `log(1 + x)` into Log1p, `x * 0` into zeros, and a division by a constant into a product.
Metal's own division may be one unit off in the last place, so no index and no whole number is taken from a quotient.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from placement_audit.compat.lazy import Tensor, np, tf
from placement_audit.targets.defects.reported import MAX_PADDED_RANK
from placement_audit.transforms.op import Op, Refusal
from placement_audit.transforms.registry import FLOATS, op_rewrite

# For an op that would crash. Its replacement is traced once, whatever the shapes.
crash_rewrite = functools.partial(op_rewrite, fixes="crash", dtypes=("float32",), uses_shapes=False)


def arguments_of(op: Op, tensors: Sequence[Tensor]) -> dict[str, Any]:
    """The op's attrs and inputs, by name."""
    return {**op.attrs, **dict(zip(op.inputs, tensors, strict=True))}


def taken_by(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in arguments.items() if name in parameters}


def run(op_type: str, arguments: Mapping[str, Any], **changes: Any) -> Any:
    """Call one of `tf.raw_ops` with those of the arguments that it takes."""
    function = getattr(tf.raw_ops, op_type)
    return function(**taken_by(function, arguments) | changes)


def require_floats(op: Op) -> None:
    if op.dtype not in FLOATS:
        raise Refusal(f"the GPU cannot compute in {op.dtype}")


def widen(x: Tensor) -> Tensor:
    """A 16-bit float as float32, and anything else as it is."""
    return tf.cast(x, tf.float32) if x.dtype in (tf.float16, tf.bfloat16) else x


def in_float32(formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Make a replacement compute in float32 and round once, to the dtype of the op's output."""

    @functools.wraps(formula)
    def replacement(op: Op, *inputs: Tensor) -> Tensor:
        require_floats(op)
        return tf.cast(formula(op, *map(widen, inputs)), op.outputs[0].dtype)

    return replacement


def where(condition: Tensor, if_true: Tensor | float, if_false: Tensor | float) -> Tensor:
    """`tf.where`, with a number on either side taking the other side's dtype."""
    dtype = next((side.dtype for side in (if_true, if_false) if tf.is_tensor(side)), tf.float32)  # type: ignore[union-attr]
    return tf.where(condition, tf.convert_to_tensor(if_true, dtype), tf.convert_to_tensor(if_false, dtype))


def fraction(x: Tensor) -> Tensor:
    return x - tf.floor(x)


def log1p(x: Tensor) -> Tensor:
    """Precise near 0, which the plugin's Log1p is not. There it integrates x / (1 + sx) by Gauss's rule."""
    first, second = (0.5 / s / (x + 1 / s) for s in (0.5 - 12**-0.5, 0.5 + 12**-0.5))
    return where(tf.abs(x) < 0.095, x * (first + second), tf.math.log(x - -1.0))  # of an Add, Grappler makes Log1p


Size = Tensor  # or an int


def sizes(x: Tensor, rank: int | None = None) -> list[Size]:
    """Give the rank if the op allows only one, since the trace may not tell it."""
    static = x.shape if rank is None else x.shape.with_rank(rank)
    if static.rank is None:
        raise Refusal("the rank of an input is unknown")
    dynamic: Tensor = None if static.is_fully_defined() else tf.shape(x)
    return [dynamic[axis] if size is None else size for axis, size in enumerate(static)]


def elements_of(op: Op, name: str, vector: Tensor, count: int) -> list[Size]:
    """The first elements of an integer input, read in row-major order."""
    known = tf.nest.flatten(op.value(name))
    flat = tf.cast(tf.reshape(vector, [-1]), tf.int32)
    return [known[i] if i < len(known) and known[i] is not None else flat[i] for i in range(count)]


def larger(a: Size, b: Size) -> Size:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else tf.maximum(a, b)


def smaller(a: Size, b: Size) -> Size:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else tf.minimum(a, b)


def as_float(size: Size) -> Tensor:
    return tf.cast(size, tf.float32)


def positions(count: Size) -> Tensor:
    """0 to `count - 1` in float32, because the GPU leaves integer arithmetic to the CPU."""
    return tf.constant(np.arange(count, dtype="float32")) if isinstance(count, int) else tf.range(as_float(count))


def as_indices(x: Tensor) -> Tensor:
    """In int64, because a constant int32 tensor stays in host memory, and is copied to the GPU at every step."""
    return tf.constant(x.astype("int64")) if isinstance(x, np.ndarray) else tf.cast(x, tf.int64)


def within(indices: Tensor, limits: Tensor, lowest: int = 0) -> Tensor:
    """The indices, once the CPU has found each from `lowest` to below its limit. The GPU's kernels do not look."""
    with tf.device("CPU"):
        wide = tf.cast(indices, tf.int64)
        is_valid = tf.reduce_all((wide >= lowest) & (wide < tf.cast(limits, tf.int64)))
        check = tf.raw_ops.Assert(condition=is_valid, data=["An index is out of range. The limits are", limits])
    with tf.control_dependencies([check]):
        return tf.identity(indices)


def points_within(points: Tensor, shape: Tensor) -> Tensor:
    """Like `within`, for indices whose last axis runs over the first axes of a tensor."""
    return within(points, shape[: tf.shape(points)[-1]])


def slice_axis(x: Tensor, axis: int, start: Size, stop: Size, step: int | None = None) -> Tensor:
    return x[(*[slice(None)] * axis, slice(start, stop, step))]


def pad(x: Tensor, margins: Sequence[Sequence[Size]], value: Tensor | float = 0) -> Tensor:
    """`tf.pad`, never above rank 4, where Metal is reported to corrupt large tensors."""
    padded = [axis for axis, pair in enumerate(margins) if not all(isinstance(n, int) and n == 0 for n in pair)]
    if not padded or len(margins) <= MAX_PADDED_RANK:
        return tf.pad(x, margins, constant_values=value) if padded else x
    shape = sizes(x, len(margins))
    while padded:
        # An axis takes in the unpadded ones after it, and its margins grow by their size. Three such fit in one Pad.
        chosen, padded = padded[: MAX_PADDED_RANK - 1], padded[MAX_PADDED_RANK - 1 :]
        spans = list(zip(chosen, [*chosen[1:], len(shape)], strict=True))
        x = tf.reshape(x, [math.prod(shape[start:stop]) for start, stop in [(0, chosen[0]), *spans]])
        merged = [[n * math.prod(shape[start + 1 : stop]) for n in margins[start]] for start, stop in spans]
        x = tf.pad(x, [[0, 0], *merged], constant_values=value)
        shape = [size + sum(margins[axis]) if axis in chosen else size for axis, size in enumerate(shape)]
    return tf.reshape(x, shape)


def pad_axis(x: Tensor, axis: int, before: Size, after: Size) -> Tensor:
    return pad(x, [[before, after] if other == axis else [0, 0] for other in range(x.shape.rank)])


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    return tf.concat(list(parts), axis) if len(parts) > 1 else parts[0]


def window_layout(size: Size, span: int, stride: int, padding: str) -> tuple[Size, Size, Size]:
    """How many windows fit along an axis, and the padding before and after it."""
    if padding == "VALID":
        return larger((size - span + stride) // stride, 0), 0, 0
    count = (size + stride - 1) // stride
    total = larger((count - 1) * stride + span - size, 0)
    return count, total // 2, total - total // 2

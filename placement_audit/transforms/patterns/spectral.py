"""Spectrograms and other work on complex numbers, for which the GPU has no kernel at all.

No single op can move to the GPU while its neighbours take complex tensors. So every complex64 tensor of a function
becomes a pair of float32 ones, or none does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from placement_audit.compat.lazy import Tensor, np, tf
from placement_audit.graph.op_facts import SHAPE_READERS
from placement_audit.transforms.cases import Draw
from placement_audit.transforms.op import Refusal
from placement_audit.transforms.ops.building_blocks import pad_axis, run, sizes, slice_axis, where
from placement_audit.transforms.registry import function_rewrite

if TYPE_CHECKING:
    from placement_audit.transforms.engine.body import Body

MAX_LENGTH = 1024  # a matrix then takes 4 MiB, and at twice this the products take longer than the CPU's transform


class Pair(NamedTuple):
    real: Tensor
    imag: Tensor


def _checked(length: object) -> int:
    if not isinstance(length, int):
        raise Refusal("the length of a Fourier transform is not known before the function runs")
    if not 0 < length <= MAX_LENGTH:
        raise Refusal(f"a Fourier transform has a length of {length:,}, and the limit is {MAX_LENGTH:,}")
    return length


def _waves(length: int, rows: int, columns: int) -> tuple[Any, Any]:
    """The cosines and sines of 2π row column / length, as NumPy matrices."""
    angles = np.outer(np.arange(rows), np.arange(columns)) % length * (2 * np.pi / length)
    return np.round(np.cos(angles), 15), np.round(np.sin(angles), 15)


def _times(x: Tensor, matrix: Any, axis: int) -> Tensor:
    """Multiply each vector along a negative axis by a matrix."""
    rank = len(sizes(x))
    order = list(range(rank))
    order[axis], order[-1] = order[-1], order[axis]
    x = tf.transpose(x, order) if axis != -1 else x
    *batch, length = sizes(x)
    y = tf.reshape(tf.reshape(x, [-1, length]) @ np.float32(matrix), [*batch, matrix.shape[1]])
    return tf.transpose(y, order) if axis != -1 else y


def _resized(x: Tensor, lengths: Sequence[int]) -> Tensor:
    """Crop the last axes to these lengths. A shorter one is an error in TensorFlow, unless it is empty."""
    others = len(sizes(x)) - len(lengths)
    for axis, length in enumerate(lengths, others):
        if 0 < (x.shape[axis] or 0) < length:
            raise Refusal("the input of a Fourier transform is shorter than its length")
        x = slice_axis(pad_axis(x, axis, 0, length if x.shape[axis] == 0 else 0), axis, 0, length)
    return tf.ensure_shape(x, [*[None] * others, *lengths])


def _transform(z: Pair, axes: Sequence[int], inverse: bool) -> Pair:
    for axis in axes:
        length = _checked(sizes(z.real)[axis])
        cos, sin = _waves(length, length, length)
        waves = Pair(cos / length, sin / length) if inverse else Pair(cos, -sin)
        z = _product(z, waves, functools.partial(_times, axis=axis))
    return z


def _fourier(op_type: str, x: Any, given_lengths: Tensor = None) -> Any:
    rank, inverse = int(op_type[-2]) if op_type.endswith("D") else 1, op_type.startswith("I")
    if given_lengths is None:
        return _transform(x, range(-rank, 0), inverse)
    known = tf.get_static_value(given_lengths)
    *others, last = map(_checked, [None] if known is None else known.tolist())
    bins = last // 2 + 1
    if not inverse:
        x, (cos, sin) = _resized(x, [*others, last]), _waves(last, last, bins)
        return _transform(Pair(_times(x, cos, -1), _times(x, -sin, -1)), range(-rank, -1), inverse)
    z = _transform(Pair(*(_resized(part, [*others, bins]) for part in x)), range(-rank, -1), inverse)
    cos, sin = _waves(last, bins, last)
    # Each bin stands for its mirror image too, except the first and, at an even length, the last.
    frequency = np.arange(bins)[:, None]
    weight = np.where((frequency > 0) & (2 * frequency < last), 2 / last, 1 / last)
    return _times(z.real, cos * weight, -1) - _times(z.imag, sin * weight, -1)


_COMPLEX = "complex64"
_TRANSFORMS = tuple(f"{kind}FFT{rank}" for kind in ("", "I", "R", "IR") for rank in ("", "2D", "3D"))
# These do the same to the real and the imaginary parts, apart from each other.
_LINEAR = frozenset(
    {"Add", "AddN", "AddV2", "Sub", "Neg", "Sum", "Mean", "ZerosLike", "Fill", "SelectV2", "Identity", "StopGradient"}
    | {"EnsureShape", "Reshape", "ExpandDims", "Squeeze", "Transpose", "BroadcastTo", "Tile", "Pad", "PadV2", "Roll"}
    | {"Slice", "StridedSlice", "StridedSliceGrad", "ConcatV2", "Pack", "Unpack", "Split", "SplitV", "GatherV2"}
    | {"ReverseV2", "UnsortedSegmentSum"}
)
_CALLED_AXIS = ("reduction_indices", "dim", "split_dim", "squeeze_dims")  # in `tf.raw_ops`


def _product(a: Pair, b: Pair, times: Callable[[Tensor, Tensor], Tensor] = lambda x, y: x * y) -> Pair:
    return Pair(times(a.real, b.real) - times(a.imag, b.imag), times(a.real, b.imag) + times(a.imag, b.real))


def _conjugate(z: Pair) -> Pair:
    return Pair(z.real, -z.imag)


def _scaled(z: Pair) -> tuple[Tensor, Pair]:
    """The larger part's size, and the number divided by it, whose square neither overflows nor underflows."""
    size = tf.maximum(tf.abs(z.real), tf.abs(z.imag))
    return size, Pair(tf.math.divide_no_nan(z.real, size), tf.math.divide_no_nan(z.imag, size))


def _magnitude(z: Pair) -> Tensor:
    size, unit = _scaled(z)
    finite = size * tf.sqrt(tf.square(unit.real) + tf.square(unit.imag))
    return where(size < float("inf"), finite, size)


def _quotient(a: Pair, b: Pair, divide: Callable[[Tensor, Tensor], Tensor]) -> Pair:
    size, unit = _scaled(b)
    norm = size * (tf.square(unit.real) + tf.square(unit.imag))
    return Pair(*(divide(part, norm) for part in _product(a, _conjugate(unit))))


def _from_real(x: Tensor) -> Pair:
    return Pair(x, tf.zeros_like(x))


def _complex(real: Tensor, imag: Tensor) -> Pair:
    shape = tf.broadcast_dynamic_shape(tf.shape(real), tf.shape(imag))
    return Pair(tf.broadcast_to(real, shape), tf.broadcast_to(imag, shape))


_FORMULAS: Mapping[str, Callable[..., Any]] = {
    "Complex": _complex,
    "Real": lambda z: z.real,
    "Imag": lambda z: z.imag,
    "Conj": _conjugate,
    "ComplexAbs": _magnitude,
    "OnesLike": lambda z: _from_real(tf.ones_like(z.real)),
    "Mul": _product,
    "Square": lambda z: _product(z, z),
    "RealDiv": lambda a, b: _quotient(a, b, tf.divide),
    "DivNoNan": lambda a, b: _quotient(a, b, tf.math.divide_no_nan),
    "Reciprocal": lambda z: _quotient(_from_real(tf.constant(1.0)), z, tf.divide),
}
_MATRIX_PRODUCTS = ("MatMul", "BatchMatMulV2")
SPLIT_OPS = frozenset({*_FORMULAS, *_LINEAR, *SHAPE_READERS, *_TRANSFORMS, *_MATRIX_PRODUCTS, "Cast", "Const"})


def _on_parts(op_type: str, attrs: Mapping[str, Any], inputs: Mapping[str, Any], part: int) -> list[Tensor]:
    """Run the op itself on the real parts, or on the imaginary ones."""

    def chosen(value: object) -> Any:
        return (
            list(map(chosen, value)) if isinstance(value, list) else value[part] if isinstance(value, Pair) else value
        )

    named = {"axis" if name in _CALLED_AXIS else name: chosen(value) for name, value in {**attrs, **inputs}.items()}
    return list(tf.nest.flatten(run(op_type, named)))


def _compute(op_type: str, attrs: Mapping[str, Any], inputs: Mapping[str, Any]) -> Any:
    values = list(inputs.values())
    if op_type in _FORMULAS:
        return _FORMULAS[op_type](*values)
    if op_type in _TRANSFORMS:
        return _fourier(op_type, *values)
    if op_type == "Cast":
        (x,) = values
        return tf.cast(x.real, attrs["DstT"]) if isinstance(x, Pair) else _from_real(tf.cast(x, tf.float32))
    if op_type in _MATRIX_PRODUCTS:
        flags = [attrs.get(f"transpose_{name}") or attrs.get(f"adj_{other}", False) for name, other in ("ax", "by")]
        factors = [_conjugate(z) if attrs.get(f"adj_{name}") else z for name, z in zip("xy", values, strict=True)]
        return _product(factors[0], factors[1], lambda x, y: tf.matmul(x, y, *flags))
    if op_type in SHAPE_READERS:
        return _on_parts(op_type, attrs, inputs, 0)
    return list(zip(_on_parts(op_type, attrs, inputs, 0), _on_parts(op_type, attrs, inputs, 1), strict=True))


def _build(*arguments: Any) -> list[Tensor]:
    """Takes the flat tensors; the op type, its attrs, each input's name and which of it is complex; and the shapes."""
    *tensors, op_type, attrs, layout, shapes = arguments
    remaining = iter(tensors)
    inputs = {}
    for name, is_list, complex_flags in layout:
        group = [Pair(next(remaining), next(remaining)) if flag else next(remaining) for flag in complex_flags]
        inputs[name] = group if is_list else group[0]
    results = tf.nest.flatten(_compute(op_type, dict(attrs), inputs))
    return [tf.ensure_shape(result, shape) for result, shape in zip(results, shapes, strict=True)]


def _constant(serialized: bytes) -> Pair:
    value = tf.make_ndarray(tf.make_tensor_proto(0).FromString(serialized))
    return Pair(tf.constant(value.real), tf.constant(value.imag))


def _example(draw: Draw) -> tuple[Any, ...]:
    """The reference is in float64, since in float32 the CPU's transforms of TensorFlow 2.13 are the less exact ones."""
    length, frame = draw.integer(24, 40), draw.integer(6, 12)

    def filtered(audio: Tensor, gains: Tensor, dtype: str = "float32") -> list[Tensor]:
        audio, gains = tf.ensure_shape(audio, [None, length]), tf.ensure_shape(gains, [frame // 2 + 1])
        spectrum = tf.signal.stft(tf.cast(audio, dtype), frame, 3, frame)
        spectrum *= tf.cast(gains, spectrum.dtype)
        results = [tf.abs(spectrum), tf.signal.irfft(spectrum, [frame]), tf.math.imag(tf.signal.fft2d(spectrum))]
        gradients = tf.gradients(list(map(tf.tanh, results)), [audio, gains])
        return [tf.cast(tf.convert_to_tensor(each), "float32") for each in (*results, *gradients)]

    arrays = draw.floats((draw.batch(), length), -0.1, 0.1, plain=True), draw.floats([frame // 2 + 1], plain=True)
    return filtered, arrays, tf.function(lambda audio, gains: filtered(audio, gains, "float64"), autograph=False)


@function_rewrite(
    "complex-numbers",
    is_a_choice=True,
    triggers=(*_TRANSFORMS, "Complex"),
    ops=(*_TRANSFORMS, "Complex", "ComplexAbs", "Real", "Imag", "Conj"),
    takes_along=lambda op, dtype: op in SPLIT_OPS and (dtype == "complex64" or op == "Cast"),
    title="compute with real and imaginary parts apart, and Fourier transforms as matrix products",
    bound=f"a length of {MAX_LENGTH:,}",
    differs="where a complex result is infinite or NaN, it can be the other of the two",
    example=_example,
)
def split_complex_numbers(body: Body) -> None:
    from placement_audit.compat.graphs import is_list, op_def  # these import TensorFlow

    def is_complex(reference: str) -> bool:
        return body.dtype(reference) == _COMPLEX

    nodes = [node for node in body.in_order() if any(map(is_complex, [*body.inputs(node), *body.outputs(node)]))]
    if any(map(body.is_pinned, nodes)) or body.target.kernels.find("Mul", "GPU", {"T": _COMPLEX}):
        return
    if any(map(is_complex, [*body.arguments, *body.definition.ret.values()])):
        raise Refusal("a complex tensor enters or leaves the function")
    parts: dict[str, list[str]] = {}
    for node in nodes:
        op = body.op(node)
        if (
            node.op not in SPLIT_OPS
            or op.attrs.get("DstT") in ("complex128", "bool")
            or op.attrs.get("SrcT") == "complex128"
        ):
            raise Refusal(f"a complex tensor reaches {node.op}")
        inputs = [part for reference in body.inputs(node) for part in parts.get(reference, [reference])]
        lists = {argument.name for argument in op_def(node.op).input_arg if is_list(argument)}
        layout = tuple((name, name in lists, tuple(x.dtype == _COMPLEX for x in xs)) for name, xs in op.inputs.items())
        gives_pairs = op.outputs[0].dtype == _COMPLEX
        shapes = tuple(output.shape for output in op.outputs for _ in range(1 + gives_pairs))
        build: Callable[..., Any] = _build
        parameters: tuple[Any, ...] = node.op, tuple(op.attrs.items()), layout, shapes
        if node.op == "Const":
            build, parameters = _constant, (node.attr["value"].tensor.SerializeToString(),)
        results = body.compute(build, node, inputs, *parameters)
        body.remove(node, () if gives_pairs else results, [result.partition(":")[0] for result in results])
        if gives_pairs:
            parts |= {output: results[2 * port : 2 * port + 2] for port, output in enumerate(body.outputs(node))}
        if node.op in _TRANSFORMS or node.op == "Complex":
            body.applied(node)

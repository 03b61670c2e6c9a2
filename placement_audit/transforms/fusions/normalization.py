"""Batch, layer and group normalization, and their gradients, as the plugin's `FusedBatchNormV3` and its gradient."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from placement_audit.compat.lazy import Tensor, tf
from placement_audit.graph.op_facts import RESHAPES
from placement_audit.graph.sizes import is_static
from placement_audit.transforms.cases import Draw
from placement_audit.transforms.fusions.dataflow import Dataflow, Operand, Term, require
from placement_audit.transforms.fusions.gradients import MEAN_WEIGHT, SEED, Backward, backward_passes
from placement_audit.transforms.fusions.matching import Found, Pattern, call, constant
from placement_audit.transforms.fusions.shortcuts import drop_needless_sums
from placement_audit.transforms.fusions.sizes import Dims, SizedMaker, Sizes, aligned, axes_of, static

_X, _MEAN, _BETA = Pattern("x"), Pattern("mean"), Pattern("beta")
_ROOT = call("Rsqrt", Pattern("variance") + constant("epsilon")).named("root")
_SCALE = (_ROOT | _ROOT * Pattern("gamma")).named("scale")
_SHIFT = -_MEAN * _SCALE
_EXPANDED = _X * _SCALE + (_BETA - _MEAN * _SCALE | _SHIFT | _SHIFT + _BETA)
_CENTRED = (_X - _MEAN).named("centred") * _SCALE
_BATCH_MEAN = call("StopGradient", Pattern("inner mean")).named("stopped") | Pattern("inner mean")
_DEVIATION = call("SquaredDifference", _X, _BATCH_MEAN) | call("Square", _X - _BATCH_MEAN)
# TensorFlow 2.22 takes the mean's rounding error out of the variance, and keeps that from going below 0.
_CORRECTED = call(
    "Maximum", (Pattern("raw", "Mean") - call("Square", Pattern("drift", "Mean"))).named("corrected"), Pattern("floor")
)
_FORWARD, _BACKWARD = "FusedBatchNormV3", "FusedBatchNormGradV3"


@dataclass
class _Normalization:
    y: Term
    found: Found
    dims: Dims
    kept: tuple[int, ...]  # the axes along which the statistics differ
    is_training: bool  # the statistics are those of x

    @property
    def per_channel(self) -> Dims:
        return tuple(size if axis in self.kept else 1 for axis, size in enumerate(self.dims))

    @property
    def affine(self) -> list[Term]:
        return [self.found[name] for name in ("gamma", "beta") if name in self.found]

    def spans_channels(self, term: Term) -> bool:
        return term.shape is not None and aligned(term.shape, len(self.dims)) == static(self.per_channel)

    @property
    def kernel_scales(self) -> bool:
        """Whether the kernel can apply gamma and beta. Computed ones may depend on the statistics that it gives."""
        return all(self.spans_channels(x) and is_static(x.shape) and _is_given(x) for x in self.affine)


def _is_given(term: Term) -> bool:
    return term.past(*RESHAPES, "Cast").op in ("ReadVariableOp", "Const", "_Arg")


def fuse_normalizations(flow: Dataflow) -> None:
    drop_needless_sums(flow)
    sizes = Sizes()
    for root in flow.of_type("Rsqrt"):
        if root.dtype == "float32" and (norm := next(_normalizations(root, sizes), None)):
            with flow.attempt():
                _Kernels(norm, sizes).fuse()
    for term in flow.added:
        if term.op in (_FORWARD, _BACKWARD) and any(output.readers for output in term.readers):
            flow.applied(term)


def _normalizations(root: Term, sizes: Sizes) -> Iterator[_Normalization]:
    products = [each for each in root.readers if each.op == "Mul"]
    products += [each for product in products for each in product.readers if each.op == "Mul"]
    sums = [each for product in products for each in product.readers]
    for pattern, candidates in (_EXPANDED, sums), (_CENTRED, products):
        for y in candidates:
            for found in pattern.matches(y, {}):
                dims = sizes.of(found["x"]) if found["root"] is root and y.device == root.device else None
                if dims and (norm := _of_batch(y, found, dims) or _with_given_statistics(y, found, dims)):
                    yield norm


def _of_batch(y: Term, found: Found, dims: Dims) -> _Normalization | None:
    mean, variance = found["mean"].past(*RESHAPES), found["variance"].past(*RESHAPES)
    if correction := _correction(variance, len(dims)):
        variance, found = correction["raw"], {**found, **correction}
    if not mean.op == variance.op == "Mean" or mean.is_held or mean.inputs[0].past() is not found["x"]:
        return None
    axes, whole = axes_of(mean, len(dims)), next(_DEVIATION.matches(variance.inputs[0], found), None)
    if not axes or not whole or axes != axes_of(variance, len(dims)) or whole["inner mean"].past(*RESHAPES) is not mean:
        return None
    norm = _Normalization(y, whole, dims, tuple(axis for axis in range(len(dims)) if axis not in axes), True)
    statistics = [whole[name] for name in ("mean", "variance", "inner mean")]
    # After a Reshape, two unknown sizes might have changed places.
    is_aligned = all(norm.spans_channels(x) and (x.op != "Reshape" or is_static(x.shape)) for x in statistics)
    return norm if is_aligned and all(_broadcasts_into(x, dims) for x in norm.affine) else None


def _correction(variance: Term, rank: int) -> Found | None:
    """The parts of a variance whose correction is 0 but for rounding."""
    found = _CORRECTED.match(variance)
    if not found or found["floor"].past("Cast").number != 0:
        return None
    square, drift = found["raw"].inputs[0], found["drift"]
    is_of_deviations = square.op == "Square" and square.inputs[0] is drift.inputs[0]
    return found if is_of_deviations and axes_of(drift, rank) == axes_of(found["raw"], rank) else None


def _broadcasts_into(term: Term, dims: Dims) -> bool:
    if term.shape is None or len(term.shape) > len(dims):
        return False
    return all(size in (1, whole) for size, whole in zip(aligned(term.shape, len(dims)), dims, strict=True))


def _with_given_statistics(y: Term, found: Found, dims: Dims) -> _Normalization | None:
    if not _broadcasts_into(found["mean"], dims):
        return None
    kept = tuple(axis for axis, size in enumerate(aligned(found["mean"].shape or (), len(dims))) if size != 1)
    norm = _Normalization(y, found, dims, kept, False)
    return norm if norm.spans_channels(found["variance"]) and norm.kernel_scales else None


def _backward_passes(norm: _Normalization) -> list[Backward]:
    """Nothing else may need what the kernel keeps to itself, as a gradient of the gradient does."""
    found = norm.found
    x, mean, variance, gamma, dy = 1.37, 0.59, 0.83, 1.71 if "gamma" in found else 1.0, SEED
    epsilon = found["epsilon"].number or 0.0
    require(epsilon >= 0)
    root = (variance + epsilon) ** -0.5
    given = {"x": x, "mean": mean, "inner mean": mean, "variance": variance, "gamma": gamma, "root": root}
    values = {found[name]: value for name, value in given.items() if name in found}
    values |= {found["mean"].past(*RESHAPES): mean} if norm.is_training else {}
    values |= {found["beta"]: 0.43} if "beta" in found else {}
    if "drift" in found:
        tests = (each for each in found["corrected"].readers if each.op == "GreaterEqual")
        values |= {found["drift"]: 0.0} | {
            each: 1.0 for each in tests if each.inputs == [found["corrected"], found["floor"]]
        }
    direct = dy * gamma * root
    by_variance = -direct * (x - mean) ** 2 * root**2 * MEAN_WEIGHT
    by_mean = -(direct + (0 if "stopped" in found else by_variance)) * MEAN_WEIGHT
    dx = direct + by_mean + by_variance if norm.is_training else direct
    parameters = {found["gamma"]: dy * (x - mean) * root} if "gamma" in found else {}
    parameters |= {found["beta"]: dy} if "beta" in found and norm.kernel_scales else {}
    factors = found["scale"], found.get("centred", found["x"])
    return backward_passes(norm.y, factors, values, dx, parameters, hidden=found["root"])


class _Kernels:
    """The kernel takes rank 4, with the channels last or second, so x is viewed as that."""

    def __init__(self, norm: _Normalization, sizes: Sizes) -> None:
        self.norm, self.make, self.flow = norm, SizedMaker(norm.y, sizes), norm.y.flow
        self.passes = _backward_passes(norm)
        self.is_narrow = self._can_narrow()
        dims, kept = norm.dims, norm.kept
        others = tuple(axis for axis in range(len(dims)) if axis not in kept)
        self.others, self.order = [dims[axis] for axis in others], tuple(range(len(dims)))
        if not norm.is_training and self.passes:  # this gradient wants the channels last
            self.order = others + kept
        elif kept and kept[-1] - kept[0] >= len(kept):
            self.order = kept + others
        start = self.order.index(kept[0]) if kept else len(dims)
        self.ordered = tuple(dims[axis] for axis in self.order)
        outer, inner = math.prod(self.ordered[:start]), math.prod(self.ordered[start + len(kept) :])
        self.channels = (math.prod(norm.per_channel),)
        layout = b"NHWC" if inner == 1 else b"NCHW"
        self.view: Dims = (outer, 1, 1, *self.channels) if inner == 1 else (outer, *self.channels, inner, 1)
        if len(dims) == 4 and len(kept) == 1 and start == layout.index(b"C"):
            self.view = self.ordered
        self.attrs = {"epsilon": norm.found["epsilon"].number, "data_format": layout, "is_training": norm.is_training}

    def _can_narrow(self) -> bool:
        """Keras casts 16 bits to float32 and back, which the kernel does by itself."""
        x, kernels = self.norm.found["x"], self.flow.body.target.kernels
        dtype, results = x.attrs.get("SrcT"), [self.norm.y, *(each.dx for each in self.passes if each.dx)]
        return (
            dtype in ("float16", "bfloat16")
            and self.norm.kernel_scales
            and all(kernels.find(op, "GPU", {"T": dtype, "U": "float32"}) for op in (_FORWARD, _BACKWARD))
            and all(each.dy.attrs.get("SrcT") == dtype and not each.others for each in self.passes)
            and all(r.op == "Shape" or r.attrs.get("DstT") == dtype for each in results for r in each.readers)
        )

    def _viewed(self, term: Term) -> Term:
        term = term.inputs[0] if self.is_narrow else term
        if self.order != tuple(sorted(self.order)):
            term = self.make("Transpose", term, self.order, shape=static(self.ordered))
        return term if self.view is self.ordered else self.make.reshaped(term, self.view)

    def _restored(self, make: SizedMaker, term: Term) -> Term:
        term = term if self.view is self.ordered else make.reshaped(term, self.ordered)
        if self.order != tuple(sorted(self.order)):
            back = tuple(map(self.order.index, sorted(self.order)))
            term = make("Transpose", term, back, shape=static(self.norm.dims))
        return make("Cast", term, DstT="float32") if self.is_narrow else term

    def _vector(self, term: Term | None, default: float = 0.0) -> Term:
        if term is None:
            return self.make("Fill", self.channels, default, shape=static(self.channels))
        return self.make.reshaped(term.past(*RESHAPES), self.channels)

    def _kernel(self, make: SizedMaker, op: str, *inputs: Term) -> list[Term]:
        shapes = [static(self.view), *[static(self.channels)] * (4 if op == _FORWARD else 2), None, None]
        return make.outputs(op, inputs, shapes, **self.attrs)

    def fuse(self) -> None:
        norm, make, found = self.norm, self.make, self.norm.found
        inside = found if norm.kernel_scales else {}
        x, scale = self._viewed(found["x"]), self._vector(inside.get("gamma"), 1.0)
        if norm.is_training:
            given = [make("Const", shape=(0,), dtype="float32", value=())] * 2
        else:
            given = [self._vector(found["mean"]), self._vector(found["variance"])]
        y, mean, variance, *saved = self._kernel(make, _FORWARD, x, scale, self._vector(inside.get("beta")), *given)
        y = normalized = self._restored(make, y)
        for op, name in ("Mul", "gamma"), ("AddV2", "beta"):
            y = make(op, y, found[name]) if name in found and not inside else y
        operands = [x, scale, *(saved[:2] if norm.is_training else given), saved[2]]
        edits = [(norm.y, y), *(edit for each in self.passes for edit in self._gradients(each, operands, normalized))]
        edits += self._statistics(mean, variance) if norm.is_training else []
        for old, new in edits:
            casts = [each for each in old.readers if each.op == new.op == "Cast"]
            self.flow.replace(old, new)
            for cast in casts:
                self.flow.replace(cast, new.inputs[0])

    def _gradients(self, backward: Backward, operands: Sequence[Term], normalized: Term) -> Iterator[tuple[Term, Term]]:
        norm, dy, gamma = self.norm, backward.dy, self.norm.found.get("gamma")
        make = SizedMaker(backward.anchor, self.make.sizes)
        scaled = make("Mul", dy, gamma) if gamma and not norm.kernel_scales else dy
        dx, of_gamma, of_beta, *_ = self._kernel(make, _BACKWARD, self._viewed(scaled), *operands)
        if backward.dx:
            yield backward.dx, make.total([self._restored(make, dx), *backward.others])
        for parameter, old in backward.parameters.items():
            new, dims = of_gamma if parameter is gamma else of_beta, make.sizes.of(parameter) or ()
            if not norm.kernel_scales:
                spread = aligned(dims, len(norm.dims))
                axes = tuple(axis for axis, size in enumerate(spread) if size == 1)
                new = make("Sum", make("Mul", normalized, dy), axes, shape=spread, keep_dims=True)
            yield old, make.reshaped(new, dims)

    def _statistics(self, mean: Term, variance: Term) -> Iterator[tuple[Term, Term]]:
        for name, new in ("mean", mean), ("variance", self.make("RealDiv", variance, self._bessel())):
            old = self.norm.found[name].past(*RESHAPES)
            kept = tuple(self.norm.dims[axis] for axis in self.norm.kept)
            yield old, self.make.reshaped(new, kept if len(old.shape or ()) == len(kept) else self.norm.per_channel)

    def _bessel(self) -> Operand:
        """The kernel's variance is larger than Keras 3's by this factor. Layers share the count of the unknown rows."""
        make, rows = self.make, math.prod(self.others)
        known = math.prod(size for size in static(self.others) if size is not None)
        if rows == known:
            return rows / max(rows - 1, 1)
        count = make("Cast", rows // known, DstT="float32")
        fewer = make("Sub", count, 1 / known)
        return make("RealDiv", count, fewer if known > 1 else make("Maximum", fewer, 1.0))


def example(draw: Draw) -> tuple[Any, ...]:
    """In training and frozen, and across the features with an epsilon that cuDNN would not take."""
    channels = draw.integer(2, 4)
    moving = [tf.Variable(draw.floats([channels], 1, 2, plain=True)) for _ in range(2)]

    def normalize(x: Tensor, gamma: Tensor, beta: Tensor) -> list[Tensor]:
        x = tf.ensure_shape(x, [None, 3, channels])
        given = gamma, beta = [tf.ensure_shape(each, [channels]) for each in (gamma, beta)]
        results = []
        for axes, size, epsilon in ([0, 1], 1.0, 1e-3), (None, 1.0, 1e-3), ([2], 1e-3, 1e-6):
            scaled = x * size
            statistics = tf.nn.moments(scaled, axes, keepdims=axes == [2]) if axes else [v.read_value() for v in moving]
            for variable, batch in zip(moving, statistics, strict=True) if axes == [0, 1] else ():
                variable.assign(variable * 0.75 + batch * 0.25)
            y = tf.nn.batch_normalization(scaled, *statistics, beta, gamma, epsilon)
            results += [y, *tf.gradients(y * tf.tanh(x), [x, *given])]
        return [*results, *(variable.read_value() for variable in moving)]

    vectors = (draw.floats([channels], plain=True) for _ in range(2))
    return normalize, [draw.floats((draw.batch() or 1, 3, channels), plain=True), *vectors]

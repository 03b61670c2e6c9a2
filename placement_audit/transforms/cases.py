"""Seeded test inputs for a rewrite. The tests and `selftest` run them through the rewrite and the original op."""

from __future__ import annotations

import inspect
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from placement_audit.compat.lazy import np, tf

if TYPE_CHECKING:
    from numpy.typing import NDArray

Item = TypeVar("Item")
Mode = Literal["ordinary", "huge", "non-finite", "empty"]


@dataclass(frozen=True)
class Case:
    """One call of `tf.raw_ops.<op>(**inputs, **attrs)`.

    Floating-point, complex and boolean inputs are fed when the function runs. Integer inputs are constants, unless
    `fed` names them. An array that is given for a resource becomes a variable, whose final value is compared too.
    What the op does not take is left out, so that one case can serve an op and its gradients.
    """

    inputs: Mapping[str, Any]  # arrays, or lists of them
    attrs: Mapping[str, Any] = field(default_factory=dict)
    fed: tuple[str, ...] = ()
    compared: int | None = None  # how many of the outputs, where the last are scratch space


class Draw:
    """Random choices for one case. The mode decides whether `shape` and `floats` give ordinary values."""

    def __init__(self, op: str, seed: int, dtype: str = "float32", mode: Mode = "ordinary") -> None:
        self.op = op
        self.seed = seed
        self.dtype = dtype
        self.mode = mode
        self.rng = np.random.default_rng([zlib.crc32(op.encode()), seed])

    def integer(self, low: int, high: int) -> int:
        """From `low` to `high`, both included."""
        return int(self.rng.integers(low, high + 1))

    def choice(self, *options: Item) -> Item:
        return options[self.integer(0, len(options) - 1)]

    def flag(self) -> bool:
        return self.choice(False, True)

    def batch(self) -> int:
        """The size of an axis that may be empty."""
        return 0 if self.mode == "empty" else self.integer(2, 4)

    def shape(self, min_rank: int = 1, max_rank: int = 4) -> tuple[int, ...]:
        """A shape whose first axis is a `batch`."""
        rank = self.integer(min_rank, max_rank)
        return tuple(self.integer(1, 5) if axis else self.batch() for axis in range(rank))

    def floats(self, shape: Sequence[int], low: float = -3, high: float = 3, *, plain: bool = False) -> NDArray[Any]:
        """Uniform values. Unless `plain`, the modes "huge" and "non-finite" put special ones in half of the places."""
        values = self.rng.uniform(low, high, tuple(shape))
        if self.mode in ("huge", "non-finite") and not plain:
            huge, tiny = (6e4, 1e-3) if self.dtype == "float16" else (1e30, 1e-20)
            special = [0.0, -0.0, 1.0, -1.0, tiny, -tiny, 100.0, -100.0, huge, -huge]
            special = special if self.mode == "huge" else [0.0, np.inf, -np.inf, np.nan]
            chosen = np.resize(self.rng.permutation(special), values.shape)
            values = np.where(self.rng.random(values.shape) < 0.5, chosen, values)
        return np.asarray(values).astype(tf.as_dtype(self.dtype).as_numpy_dtype)

    def summands(self, shape: Sequence[int], limit: float = 3, *, plain: bool = False) -> NDArray[Any]:
        """Values that get summed. Huge ones have one sign, since what is left of 1e30 - 1e30 depends on the order."""
        values = self.floats(shape, -limit, limit, plain=plain)
        return np.abs(values) if self.mode == "huge" else values

    def comparable(self, shape: Sequence[int]) -> NDArray[Any]:
        """Values without NaN, for a maximum: whether the CPU's is NaN depends on where the NaN stands."""
        values = self.floats(shape)
        return np.where(np.isnan(values), values.dtype.type(2), values)

    def integers(self, shape: Sequence[int], low: int, high: int, dtype: str = "int32") -> NDArray[Any]:
        """From `low` to `high`, both included."""
        return np.asarray(self.rng.integers(low, high + 1, tuple(shape))).astype(dtype)


def same_shape(draw: Draw, low: float = -3, high: float = 3) -> Case:
    """For an op whose inputs have one shape."""
    shape, parameters = draw.shape(), inspect.signature(getattr(tf.raw_ops, draw.op)).parameters.values()
    return Case({each.name: draw.floats(shape, low, high) for each in parameters if each.default is each.empty})


def random_case(draw: Draw) -> Case:
    """For an op that draws numbers, from a seed or from a key."""
    dtype = draw.choice("int32", "int64")
    state = {"key": draw.integers([1], 0, 99, "uint64"), "counter": draw.integers([2], 0, 99, "uint64")}
    bounds = {"minval": np.array(3, dtype), "maxval": np.array(draw.integer(5, 999), dtype)}
    inputs = {"shape": np.array([draw.batch(), 50], "int32"), "alg": np.int32(1), **state, **bounds}
    return Case(inputs, {"dtype": draw.dtype, "seed": draw.integer(1, 10**9)}, fed=("key", "counter"))

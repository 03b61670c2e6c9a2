"""Run a rewrite's seeded cases through the original op on the CPU, and through the rewrite on the default device."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from placement_audit.compat import runtime_functions
from placement_audit.compat.graphs import op_def, raw_op
from placement_audit.compat.tensorflow import tf
from placement_audit.targets import Target
from placement_audit.transforms.cases import Case, Draw, Mode
from placement_audit.transforms.engine.body import Call
from placement_audit.transforms.engine.rewriter import SUFFIX, rewrite
from placement_audit.transforms.engine.templates import as_outputs
from placement_audit.transforms.op import Refusal
from placement_audit.transforms.ops.building_blocks import taken_by
from placement_audit.transforms.registry import FunctionRewrite, OpRewrite, Transform
from placement_audit.transforms.selection import MOVE, Selection

Results = list[NDArray[Any]]
_ROUNDING = {"float16": 4e-3, "bfloat16": 3e-2}
_FLOAT32_ROUNDING = 2e-5


class NotNeeded(Refusal):
    """The target runs this case as it is."""


def trials(record: Transform, seeds: Iterable[int] = (0,), modes: Sequence[Mode] = ("ordinary",)) -> Iterator[Trial]:
    """One for each op, dtype, seed and mode, with static shapes."""
    assert isinstance(record, OpRewrite | FunctionRewrite)
    ops = record.ops if isinstance(record, OpRewrite) else (record.name,)
    for op, dtype, seed, mode in itertools.product(ops, record.dtypes, seeds, modes):
        yield Trial(record, op, dtype, seed, mode)


@dataclass(frozen=True)
class Trial:
    record: OpRewrite | FunctionRewrite
    op: str
    dtype: str = "float32"
    seed: int = 0
    mode: Mode = "ordinary"
    known: str = "shapes"  # what is known of the inputs when tracing: "shapes", "all but the batch", "ranks", "nothing"
    draw: type[Draw] = Draw

    def __str__(self) -> str:
        return f"{self.op} in {self.dtype}, seed {self.seed}, {self.mode} values, knowing {self.known}"

    def program(self) -> tuple[Callable[..., Any], list[Any], Callable[..., Any]]:
        """A function, its arguments, and the function that gives the right results on the CPU. Variables are new."""
        draw = self.draw(self.op, self.seed, self.dtype, self.mode)
        if isinstance(self.record, OpRewrite):
            return as_program(self.op, self.record.cases(draw), self.record.reference)
        function, arrays, *reference = self.record.example(draw)
        return function, list(arrays), reference[0] if reference else tf.function(function, autograph=False)

    def specs(self, arrays: Sequence[Any]) -> list[Any]:
        def shape(array: Any) -> Any:
            sizes = np.shape(array)
            partial = {"shapes": sizes, "all but the batch": (None, *sizes[1:]), "ranks": (None,) * len(sizes)}
            return partial.get(self.known) if sizes else ()

        return [tf.TensorSpec(shape(array), tf.as_dtype(np.asarray(array).dtype)) for array in arrays]

    def original(self) -> Results:
        with tf.device("CPU"):
            _, arrays, reference = self.program()
            return _as_results(reference(*map(tf.constant, arrays)))

    def rewritten(self, target: Target) -> Results:
        """Raises `Refusal` if the rewrite leaves this case alone."""
        with self.function(target) as run:
            return _as_results(run())

    @contextlib.contextmanager
    def function(self, target: Target | None) -> Iterator[Callable[[], Any]]:
        """A way to run the case as a graph on the default device: rewritten for `target`, or as it is for None."""
        function, arrays, _ = self.program()
        try:
            concrete = tf.function(function, autograph=False).get_concrete_function(*self.specs(arrays))
        except ValueError as error:
            if self.known == "shapes":
                raise
            # MatrixDiagV3's shape function, for one, rejects a diagonal of unknown length.
            raise NotNeeded(f"TensorFlow cannot trace the original, knowing {self.known}") from error
        run = functools.partial(concrete, *map(tf.constant, arrays))
        with contextlib.ExitStack() as stack:
            if target is not None:
                name, entry = concrete.name, self._register(concrete, target, stack)
                stack.enter_context(runtime_functions.redirect_calls(lambda f, *_: entry if f == name else f, SUFFIX))
            yield run

    def _register(self, concrete: Any, target: Target, stack: contextlib.ExitStack) -> bytes:
        name = concrete.name.decode()
        library = runtime_functions.RuntimeLibrary(name, concrete.graph)
        # An example may need other rewrites too. A single op must not be served by another record.
        only = frozenset({self.record.name}) if isinstance(self.record, OpRewrite) else None
        selection = Selection(only, frozenset({MOVE} - {self.record.name}))  # a plan would move cases this small
        result = rewrite(Call(name), library, target, selection)
        reasons = [change.reason for change in result.changes if change.rewrite == self.record.name]
        if None not in reasons:
            raise Refusal(reasons[0]) if reasons else NotNeeded("the target runs this case as it is")
        stack.enter_context(result.register())
        return result.entry.encode()

    def mismatch(self, got: Results, expected: Results) -> str | None:
        """How the results differ by more than rounding, or None."""
        forms = [[(array.dtype.name, array.shape) for array in results] for results in (got, expected)]
        if forms[0] != forms[1]:
            return f"the results are {forms[0]}, not {forms[1]}"
        for position, (mine, right) in enumerate(zip(got, expected, strict=True)):
            wrong = self._differs(mine, right)
            if wrong.any():
                at = tuple(map(int, np.argwhere(wrong)[0]))
                return (
                    f"result {position} is {mine[at]}, not {right[at]}, at {at}; {wrong.sum()} of {wrong.size} differ"
                )
        return None

    def _differs(self, mine: NDArray[Any], right: NDArray[Any]) -> NDArray[Any]:
        if "float" not in right.dtype.name and "complex" not in right.dtype.name:
            return np.asarray(mine != right)
        rounding = _ROUNDING.get(self.dtype, _FLOAT32_ROUNDING) * self.record.tolerance
        mine, right = (array.astype(complex if array.dtype.kind == "c" else float) for array in (mine, right))
        # A sum rounds by the size of its terms. With huge ones, that allowance would hide any elementwise error.
        largest = np.abs(right[np.isfinite(right)]).max(initial=1.0)
        floor = rounding * (largest if self.mode == "ordinary" else 1.0)
        with np.errstate(invalid="ignore"):
            wrong = ~np.isclose(mine, right, rounding, floor, equal_nan=True)
        return np.asarray(wrong & np.isfinite(right) if self.record.differs else wrong)


def _as_results(outputs: Any) -> Results:
    return [np.asarray(output.numpy()) for output in as_outputs(outputs)]


def as_program(
    op: str, case: Case, reference: Callable[..., Any] | None
) -> tuple[Callable[..., Any], list[Any], Callable[..., Any]]:
    raw = raw_op(op)
    given, attrs = taken_by(raw, case.inputs), taken_by(raw, case.attrs)
    resources = {argument.name for argument in op_def(op).input_arg if argument.type == tf.resource.as_datatype_enum}
    variables = {name: tf.Variable(value) for name, value in given.items() if name in resources}
    fed = {
        name: value
        for name, value in given.items()
        if name in case.fed or (name not in resources and np.asarray(tf.nest.flatten(value)[0]).dtype.kind not in "iu")
    }

    def call(function: Callable[..., Any], *tensors: Any) -> list[Any]:
        handles = {name: variable.handle for name, variable in variables.items()}
        outputs = as_outputs(function(**{**given, **tf.nest.pack_sequence_as(fed, list(tensors)), **handles}, **attrs))
        return [*outputs[: case.compared], *(each.read_value() for each in variables.values())]

    arrays = [np.float32(leaf) if type(leaf) is float else leaf for leaf in tf.nest.flatten(fed)]
    return lambda *tensors: call(raw, *tensors), arrays, lambda *tensors: call(reference or raw, *tensors)

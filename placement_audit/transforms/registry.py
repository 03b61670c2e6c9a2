"""The kinds of transform, the decorators that register them, and the registry. This works without TensorFlow."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from placement_audit.codes import Consequence
from placement_audit.transforms import ops, patterns
from placement_audit.transforms.cases import Case, Draw, same_shape
from placement_audit.transforms.op import Op

if TYPE_CHECKING:
    from placement_audit.transforms.engine.body import Body


FLOATS = ("float32", "float16", "bfloat16")
Stage = Literal["first", "before", "plan", "after"]
_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True, kw_only=True, eq=False)
class Transform:
    name: str  # what `only`, `skip`, `applied` and a target's measurements call it
    ops: tuple[str, ...]  # the op types that it takes off the CPU, or corrects
    family: str  # by default, the name of its file
    title: str  # what it does, in the imperative: "compute Elu from Exp and Tanh"
    fixes: Consequence  # the worst that happens without it
    defects: tuple[str, ...] = ()  # the names of the known defects that it avoids; a node that has one is replaced
    bound: str = ""  # past which it refuses, such as "n up to 4,096"
    differs: str = ""  # how its result may differ where the original's is infinite or NaN. A finite one never may
    causes: tuple[str, ...] = ()  # each `Cause` that it removes whole, and not op by op: "kind" or "kind:detail"
    takes_along: Callable[[str, str | None], bool] = lambda op, dtype: False  # whether another op goes with its `ops`

    @property
    def replaces_missing_kernel(self) -> bool:
        """False for one that only avoids a kernel's defect. An op on a variable cannot fall back, so it gets both."""
        return self.fixes == "slow" or not self.defects or self.name.startswith("Resource")


@dataclass(frozen=True, kw_only=True, eq=False)
class OpRewrite(Transform):
    """Replaces one node."""

    replacement: Callable[..., Any]
    cases: Callable[[Draw], Case]
    check: Callable[[Op], object] | None = None
    needed: Callable[[Op], bool] | None = None
    dtypes: tuple[str, ...] = FLOATS
    uses_shapes: bool = True
    tolerance: float = 1.0
    reference: Callable[..., Any] | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class FunctionRewrite(Transform):
    """Edits a whole function."""

    edit: Callable[[Body], None]
    triggers: frozenset[str]
    stage: Stage
    example: Callable[[Draw], tuple[Any, ...]]
    dtypes: tuple[str, ...] = ("float32",)
    tolerance: float = 1.0
    is_a_choice: bool = False  # a plan keeps the edit only where the function is then faster
    needs_gpu: bool = False  # its example uses an op that has no CPU kernel


REGISTERED: dict[str, Transform] = {}


def op_rewrite(
    *ops: str,
    title: str,
    cases: Callable[[Draw], Case] = same_shape,
    fixes: Consequence = "slow",
    name: str | None = None,
    family: str = "",
    **options: Any,
) -> Callable[[_Function], _Function]:
    """Register `replacement(op, *inputs)`, which returns the op's outputs: a tensor, a flat list of them, or None.

    The inputs are tensors, in the order of `tf.raw_ops`; an input that is a list is given as one. The replacement may
    raise `Refusal`. It may use ops that have a rewrite of their own. It is refused on a target where any other op that
    it uses would put floating-point data on the CPU. It is traced once for each distinct `Op`.

    Args:
        ops: The op types. Each gets a record of its own, named after it.
        name: Makes one record for all the ops instead, which is tried where an op's own is missing or refuses.
        title: See `Transform`, as for `family`, `bound`, `fixes`, `defects` and `differs`. "{op}" is the op type.
        cases: Makes one test case from seeded random choices.
        **options: Any of the following.
        check: Raises `Refusal` for a node that the replacement cannot serve. It always sees the shapes.
        needed: Whether a node must be replaced although it has a GPU kernel.
        dtypes: What `Draw.dtype` ranges over.
        uses_shapes: If False, the replacement sees no shapes, so one trace serves every node with the same attrs.
        tolerance: A factor on the rounding error that the tests allow.
        reference: Stands in for the op in tests where the CPU has no right kernel. Called as `tf.raw_ops` would be.
    """

    def register(replacement: _Function) -> _Function:
        for served in [ops] if name else [(op,) for op in ops]:
            _register(
                OpRewrite(
                    name=name or served[0],
                    ops=served,
                    family=family or _family(replacement),
                    title=title.replace("{op}", served[0]),
                    fixes=fixes,
                    replacement=replacement,
                    cases=cases,
                    **options,
                )
            )
        return replacement

    return register


def function_rewrite(
    name: str,
    *,
    triggers: tuple[str, ...] = (),
    ops: tuple[str, ...] = (),
    stage: Stage = "before",
    fixes: Consequence = "slow",
    **fields: Any,
) -> Callable[[_Function], _Function]:
    """Register `edit(body)`, which changes a `Body` in place and tells it what was applied and what was refused.

    If it raises, `Refusal` or anything else, the function is left as it was.

    Args:
        name: In lower case with hyphens, such as "lost-relu".
        triggers: It is called only for a function that has one of these op types; if empty, for every function.
        stage: Whether it runs before or after single ops are replaced. Nodes that it adds before are replaced too.
            Only "first" sees a function that XLA compiles.
        ops: See `Transform`.
        **fields: `title`, `bound`, `defects` and `differs` as in `Transform`; and `example`, which makes a
            Python function that needs the rewrite, the arrays to call it with and, where the CPU cannot run that
            function, another that gives the same results there. `dtypes` and `tolerance` are as for `op_rewrite`.
    """

    def register(edit: _Function) -> _Function:
        _register(
            FunctionRewrite(
                name=name,
                ops=ops,
                family=_family(edit),
                fixes=fixes,
                edit=edit,
                triggers=frozenset(triggers),
                stage=stage,
                **fields,
            )
        )
        return edit

    return register


def _family(function: Callable[..., Any]) -> str:
    return function.__module__.rpartition(".")[2]


def _register(record: Transform) -> None:
    if REGISTERED.setdefault(record.name, record) is not record:
        raise ValueError(f"{record.name} already has a rewrite, in the family {REGISTERED[record.name].family}.")


@functools.cache
def rewrites() -> Mapping[str, Transform]:
    """Sorted by family, and within one as its file has them."""
    for package in (ops, patterns):
        for module in pkgutil.iter_modules(package.__path__):
            importlib.import_module(f"{package.__name__}.{module.name}")
    importlib.import_module(f"{__package__}.fusions")
    return dict(sorted(REGISTERED.items(), key=lambda item: item[1].family))


@functools.cache
def by_op() -> Mapping[str, tuple[Transform, ...]]:
    """The rewrites that deal with each op type, its own first."""
    found: dict[str, tuple[Transform, ...]] = {}
    for record in rewrites().values():
        for op in record.ops:
            others = found.get(op, ())
            found[op] = (record, *others) if record.name == op else (*others, record)
    return found

"""Watch, speed up and replay the making of ops.

Frames are known by their file and function, so nothing raises when one moves. A test checks each entry here.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, Literal, NamedTuple

from placement_audit.compat.errors import private_imports
from placement_audit.compat.frames import callers
from placement_audit.compat.patch import Patch, patched
from placement_audit.compat.tensorflow import context, func_graph, ops, tf
from placement_audit.compat.types import Graph, Operation, Proto, Tensor
from placement_audit.graph.trace import Phase

with private_imports():
    from tensorflow.python.eager import execute, record
    from tensorflow.python.framework import auto_control_deps, constant_op, op_def_library
    from tensorflow.python.util import tf_stack

FrameKind = Literal["function", "layer", "operation", "tape gradient", "graph gradient", "update"]


class KnownFrame(NamedTuple):
    file: str  # how its path ends
    function: str
    kind: FrameKind
    local: str  # the variable that tells what the frame works on


KNOWN_FRAMES = (
    KnownFrame("/framework/func_graph.py", "func_graph_from_py_func", "function", "func_graph"),
    KnownFrame("/layers/layer.py", "__call__", "layer", "self"),
    KnownFrame("/engine/base_layer.py", "__call__", "layer", "self"),
    KnownFrame("/ops/operation.py", "__call__", "operation", "self"),
    KnownFrame("/eager/backprop.py", "_gradient_function", "tape gradient", "attr_tuple"),
    KnownFrame("/ops/gradients_util.py", "_MaybeCompile", "graph gradient", "op"),
    KnownFrame("/distribute/distribute_lib.py", "_update", "update", "var"),
)
BACKWARD_FILES = ("/eager/imperative_grad.py", "/ops/gradients_util.py")
_KERAS_SOURCE = "keras/src/"
_METRIC_METHODS = {"update_state", "compute_metrics", "get_metrics_result", "_get_metrics_result_or_logs"}


def known_frame(path: str, function: str) -> KnownFrame | None:
    return next((each for each in KNOWN_FRAMES if function == each.function and path.endswith(each.file)), None)


def phase_of_override(method: str) -> Phase | None:
    """The part of the step that a method of this name in the user's code computes."""
    return "metric" if method in _METRIC_METHODS else "loss" if method == "compute_loss" else None


def phase_of_framework_code(path: str, function: str) -> Phase | None:
    """The part of the step that a function of Keras's or TensorFlow's belongs to, if to only one."""
    if _KERAS_SOURCE not in path:
        return "backward" if path.endswith(BACKWARD_FILES) else None
    inside = path.rpartition(_KERAS_SOURCE)[2]
    if function in _METRIC_METHODS or inside.startswith(("metrics/", "utils/metrics_utils")):
        return "metric"
    if "optimizer" in inside:
        return "optimizer"
    if inside.startswith("losses") or function in ("compute_loss", "_compute_loss"):
        return "loss"
    return "forward" if (known := known_frame(path, function)) and known.kind == "layer" else None


def is_in_metric_code() -> bool:
    return any(f"{_KERAS_SOURCE}metrics/" in frame.f_code.co_filename.replace("\\", "/") for frame in callers())


def line_before_autograph(generated: FrameType) -> tuple[str, int] | None:
    """The file and line from which AutoGraph made the line that this frame is at."""
    wanted = generated.f_code.co_filename, generated.f_lineno
    for mapper in reversed(tf_stack._source_mapper_stacks[tf_stack._get_thread_key()]):
        if found := mapper.get_effective_source_map().get(wanted):
            return found[0], found[1]
    return None


@contextlib.contextmanager
def watching_ops(
    created: Callable[..., None], taping_op: Callable[..., None], taping_function: Callable[..., None]
) -> Iterator[None]:
    """Patch, for this thread, the making of an op and the recording of an op or a function on a gradient tape."""
    with (
        patched(ops.Graph, "_create_op_helper", created),
        patched(execute, "record_gradient", taping_op),
        patched(record, "record_operation", taping_function),
        patched(record, "record_operation_backprop_only", taping_function),
        without_stacks(),
    ):
        yield


_HANDLE_DTYPES = {tf.resource, tf.variant}  # a dataset is a variant, and leads to resources


@contextlib.contextmanager
def without_needless_work() -> Iterator[None]:
    with (
        patched(func_graph.FuncGraph, "as_default", _as_default),
        patched(op_def_library, "_SatisfiesTypeConstraint", _check_type),
        patched(auto_control_deps, "_get_resource_inputs", _resource_inputs),
    ):
        yield


def without_stacks() -> Patch:
    """For a graph that never runs: TensorFlow's own stack for each op serves run-time errors alone."""
    no_stack = tf_stack.extract_stack()
    return patched(tf_stack, "extract_stack", lambda original, *args, **kwargs: no_stack)


def sharing_integers() -> Patch:
    """Make each axis or shape once in a graph. A formula has many, and each takes as long as any other op."""
    made: dict[tuple[object, ...], Tensor] = {}

    def constant(
        original: Callable[..., Tensor], value: Any, dtype: object, shape: object, *args: Any, **kwargs: Any
    ) -> Tensor:
        make = functools.partial(original, value, dtype, shape, *args, **kwargs)
        types = set(map(type, value if isinstance(value, list | tuple) else [value]))
        if types != {int} or shape is not None or dtype not in (None, tf.int32) or tf.executing_eagerly():
            return make()
        graph = ops.get_default_graph()
        key = graph, repr(value), *(scope.display_name for scope in graph._device_function_stack.peek_objs())
        return made[key] if key in made else made.setdefault(key, make())

    return patched(constant_op, "_constant_impl", constant)


def _as_default(original: Callable[[Graph], object], graph: Graph) -> object:
    """Each op enters its graph again, and the original builds a decorator each time."""
    is_entered = ops.get_default_graph() is graph and not context.executing_eagerly()
    return contextlib.nullcontext(graph) if is_entered else original(graph)


def _check_type(original: Callable[..., None], dtype: object, attr_def: Proto, *args: Any, **kwargs: Any) -> None:
    """The original words its error before it knows of one."""
    if getattr(dtype, "as_datatype_enum", dtype) not in attr_def.allowed_values.list.type:
        original(dtype, attr_def, *args, **kwargs)


def _resource_inputs(original: Callable[[Operation], Iterable[object]], op: Operation) -> Iterable[object]:
    """The original asks every registered resolver, also about an op that is given no resource."""
    return original(op) if any(tensor.dtype in _HANDLE_DTYPES for tensor in op.inputs) else ()


class _RecordedOp(NamedTuple):
    op: Operation
    name: int  # which of the names that were taken in the enclosing scope starts its own
    suffix: str
    node_def: Proto
    op_def: Proto
    captures: int | None  # for a placeholder, the position of the input that it captures


def can_replay_in(graph: Any, tensor: Tensor) -> bool:
    """Whether `graph` is a function's, holds `tensor`, and has no gradient tape that would miss replayed ops."""
    return graph.building_function and getattr(tensor, "graph", None) is graph and not record.could_possibly_record()


def is_captured(graph: Any, handle: Tensor) -> bool:
    return id(handle) in graph.function_captures.by_val_internal


class Recording:
    """The ops that `code()` adds to the graph, to add again for other `inputs`: tensors and variable handles.

    Most of the time of a trace goes on dispatch, conversions and checks in Python, which a replay skips. The new ops
    get the names that running the code would give them.
    """

    def __init__(self, graph: Any, code: Callable[[], object], inputs: Sequence[Tensor]) -> None:
        self._graph, self._scope = graph, graph.get_name_scope()
        self._asked: list[str] = []
        given: dict[str, int] = {}

        def unique_name(original: Callable[..., str], owner: object, name: str, mark_as_used: bool = True) -> str:
            unique = original(owner, name, mark_as_used)
            if mark_as_used and graph.get_name_scope() == self._scope and owner is graph:
                given[unique] = len(self._asked)
                self._asked.append(name)
            return unique

        count = len(graph.get_operations())
        with patched(ops.Graph, "unique_name", unique_name):
            code()
        self._inputs = self._inside(inputs)
        recorded = [self._describe(op, given) for op in graph.get_operations()[count:]]
        self._ops = [each for each in recorded if each is not None]
        self.can_replay = len(self._ops) == len(recorded)

    def replay(self, inputs: Sequence[Tensor]) -> list[Operation]:
        """Returns the new ops, which `watching_ops` does not see.

        Call in the scopes of the recording, with handles that are captured if the recorded ones were.
        """
        graph, made = self._graph, []
        names = [graph.unique_name(name) for name in self._asked]
        tensors = dict(zip(map(id, self._inputs), self._inside(inputs), strict=True))
        for op, name, suffix, node_def, op_def, captures in self._ops:
            if captures is None:
                node_def.name = f"{names[name]}{suffix}"
                operands = [tensors.get(id(tensor), tensor) for tensor in op.inputs]
                made.append(ops.Operation.from_node_def(node_def, graph, operands, op_def=op_def))
                tensors.update(zip(map(id, op.outputs), made[-1].outputs, strict=True))
            else:
                scope, _, last = f"{names[name]}{suffix}".rpartition("/")
                with graph.name_scope(f"{scope}/"):
                    tensors[id(op.outputs[0])] = graph.capture(inputs[captures], last)
        return made

    def _inside(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        captured = self._graph.function_captures.by_val_internal
        return [captured.get(id(tensor), tensor) for tensor in inputs]

    def _describe(self, op: Any, given: dict[str, int]) -> _RecordedOp | None:
        """None for an op that is tied to another, calls a function, or captures something other than an input."""
        end = op.name.find("/", len(self._scope) + 1)
        first, suffix = (op.name, "") if end < 0 else (op.name[:end], op.name[end:])
        node_def = op.node_def
        is_tied = op.control_inputs or "_class" in node_def.attr
        if first not in given or is_tied or any(attr.HasField("func") for attr in node_def.attr.values()):
            return None
        if op.type != "Placeholder":
            return None if op.device else _RecordedOp(op, given[first], suffix, node_def, op.op_def, None)
        position = next((i for i, tensor in enumerate(self._inputs) if tensor is op.outputs[0]), None)
        return None if position is None or not suffix else _RecordedOp(op, given[first], suffix, None, None, position)

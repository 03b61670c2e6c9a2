"""Watch or edit the ops that run eagerly, in every thread, and trace code that was written to run so."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from placement_audit.compat.devices import is_eager_tensor
from placement_audit.compat.errors import private_imports
from placement_audit.compat.frames import callers, is_ours, owner_of
from placement_audit.compat.graphs import is_list, op_def
from placement_audit.compat.patch import Patch, patch, patched
from placement_audit.compat.tensorflow import ops, tf

with private_imports():
    from tensorflow.python import pywrap_tfe
    from tensorflow.python.eager import execute
    from tensorflow.python.framework import op_def_library

Arguments = dict[str, Any]  # an op's inputs and attrs, by their names in its definition
Handler = Callable[[str, Arguments, Callable[[Arguments], Any]], Any]


def intercept(is_wanted: Callable[[str], bool], handler: Handler) -> tuple[Patch, Patch]:
    """Until undone, run each wanted op as `handler(op, arguments, run)`, where `run(arguments)` runs it."""

    def fast_path(original: Callable[..., object], runtime: Any, op: str, name: Any, *rest: Any) -> Any:
        if not is_wanted(op):
            return original(runtime, op, name, *rest)
        names = _input_names(op)
        attrs = dict(zip(rest[len(names) :: 2], rest[len(names) + 1 :: 2], strict=True))

        def run(arguments: Arguments) -> Any:
            pairs = [item for attr in attrs for item in (attr, arguments[attr])]
            return original(runtime, op, name, *(arguments[each] for each in names), *pairs)

        return handler(op, {**dict(zip(names, rest, strict=False)), **attrs}, run)

    def slow_path(
        original: Callable[..., object],
        op_name: Any,
        num_outputs: int,
        inputs: Any,
        attrs: Any,
        ctx: Any,
        name: Any = None,
    ) -> Any:
        op = op_name.decode() if isinstance(op_name, bytes) else op_name
        if not is_wanted(op) or op_def(op) is None:  # the second is a traced function
            return original(op_name, num_outputs, inputs, attrs, ctx, name)
        given = dict(zip((attrs or ())[::2], (attrs or ())[1::2], strict=True))

        def run(arguments: Arguments) -> Any:
            flat = [tf.convert_to_tensor(each) for each in tf.nest.flatten([arguments[n] for n in _input_names(op)])]
            pairs = tuple(item for attr in given for item in (attr, arguments[attr]))
            return original(op_name, num_outputs, flat, pairs or None, ctx, name)

        return handler(op, {**dict(_grouped(op, inputs, given)), **given}, run)

    return patch(pywrap_tfe, "TFE_Py_FastPathExecute", fast_path), patch(execute, "execute", slow_path)


def edit_graph_ops(is_wanted: Callable[[str], bool], edit: Callable[[str, Arguments], Arguments]) -> None:
    """From now on, add each wanted op to its graph with the arguments that `edit` returns."""

    def apply(original: Callable[..., object], op_type_name: str, name: Any = None, **arguments: Any) -> Any:
        return original(op_type_name, name, **(edit(op_type_name, arguments) if is_wanted(op_type_name) else arguments))

    patch(op_def_library, "_apply_op_helper", apply)


def add_to_graph(op: str, arguments: Arguments) -> list[Any]:
    """Add an op that `intercept` saw to the current graph and to its gradient tapes, and return its outputs."""
    definition = op_def(op)
    inferred = {name for arg in definition.input_arg for name in (arg.type_attr, arg.number_attr, arg.type_list_attr)}
    # The generated functions pass None for an attr that was left out, and the graph wants its default spelt out.
    defaults = inspect.signature(getattr(tf.raw_ops, op)).parameters
    given = {name: defaults[name].default if value is None else value for name, value in arguments.items()}
    given = {name: value for name, value in given.items() if name not in inferred}
    _, _, operation, outputs = op_def_library._apply_op_helper(op, **given)
    if outputs and execute.must_record_gradient():
        attrs = tuple(item for attr in definition.attr for item in (attr.name, operation.get_attr(attr.name)))
        execute.record_gradient(op, operation.inputs, attrs, outputs[:])
    return list(outputs)


# How Python reads a tensor's value. A graph's tensor refuses each, or lacks it.
_READS: dict[str, Callable[..., Any]] = {
    "__array__": lambda value, dtype=None, copy=None: np.asarray(value, dtype),
    "__bool__": bool,
    "__index__": operator.index,
    "__int__": lambda value: int(value.item()),
    "__float__": lambda value: float(value.item()),
    "__format__": lambda value, form: format(value[()], form),
}


@contextlib.contextmanager
def values_supplied(value_of: Callable[[Any], Any]) -> Iterator[None]:
    """Let the user's code in this thread read a graph's tensors as it would eager ones: each is `value_of(tensor)`."""
    cls = ops.SymbolicTensor if issubclass(ops.SymbolicTensor, tf.Tensor) else tf.Tensor  # 2.13's is a stub

    def answers(tensor: object) -> bool:
        return not is_eager_tensor(tensor) and _is_asked_by_user()

    def read(name: str, original: Callable[..., Any], tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        if answers(tensor):
            return _READS[name](value_of(tensor), *args, **kwargs)
        return original(tensor, *args, **kwargs)

    def attribute(original: Callable[..., Any], tensor: Any, name: str) -> Any:
        return (lambda: value_of(tensor)[()]) if name == "numpy" and answers(tensor) else original(tensor, name)

    with contextlib.ExitStack() as stack:
        for name in _READS:
            if not hasattr(cls, name):
                setattr(cls, name, _refuse)
                stack.callback(delattr, cls, name)
            stack.enter_context(patched(cls, name, functools.partial(read, name)))
        stack.enter_context(patched(cls, "__getattr__", attribute))
        yield


def _refuse(tensor: object) -> None:
    raise TypeError(f"A {type(tensor).__name__} has no value.")


def _is_asked_by_user() -> bool:
    """TensorFlow and Keras also try to read tensors, and go another way when that fails."""
    for frame in callers():
        file = frame.f_code.co_filename.replace("\\", "/")
        if not (is_ours(file) or "/numpy/" in file or "/autograph/" in file):
            return owner_of(file) != "framework" or frame.f_code.co_name == "convert_to_numpy"
    return False


def dtypes_of(op: str, arguments: Arguments) -> dict[str, str]:
    """The names of the dtypes by which the op's kernel is chosen, by attr."""
    definition = op_def(op)
    dtypes = {}
    for arg in reversed(definition.input_arg):
        leaves = tf.nest.flatten(arguments[arg.name])
        if arg.type_attr and (typed := next((leaf for leaf in leaves if hasattr(leaf, "dtype")), None)) is not None:
            dtypes[arg.type_attr] = typed.dtype
        elif arg.type_attr and leaves:
            dtypes.setdefault(arg.type_attr, {int: tf.int32, float: tf.float32, bool: tf.bool}.get(type(leaves[0])))
    for attr in definition.attr:
        if attr.type == "type":
            dtypes[attr.name] = arguments.get(attr.name) or dtypes.get(attr.name) or attr.default_value.type
    return {name: tf.as_dtype(dtype or tf.string).name for name, dtype in dtypes.items()}


def tensor_id(tensor: Any) -> int:
    """A number that no other eager tensor has had, unlike `id`."""
    return int(tensor._id)


@functools.cache
def _input_names(op: str) -> tuple[str, ...]:
    return tuple(arg.name for arg in op_def(op).input_arg)


def _grouped(op: str, inputs: Any, attrs: Arguments) -> Iterator[tuple[str, Any]]:
    remaining = iter(inputs)
    for arg in op_def(op).input_arg:
        if is_list(arg):
            length = attrs[arg.number_attr] if arg.number_attr else len(attrs[arg.type_list_attr])
            yield arg.name, [next(remaining) for _ in range(length)]
        else:
            yield arg.name, next(remaining)


def before_each_eager_gradient(listener: Callable[[], None]) -> None:
    def tell_and_differentiate(original: Callable[..., object], /, *args: Any, **kwargs: Any) -> Any:
        if tf.executing_eagerly():
            listener()
        return original(*args, **kwargs)

    patch(tf.GradientTape, "gradient", tell_and_differentiate)

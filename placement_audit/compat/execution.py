"""The private names of TensorFlow that real runs need."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tensorflow.core.framework.function_pb2 import FunctionDef

from placement_audit.compat.errors import private_imports
from placement_audit.compat.patch import patch, unconverted
from placement_audit.compat.tensorflow import context, tf

with private_imports():
    from tensorflow.python.data.util import structure
    from tensorflow.python.eager import execute

__all__ = ["FunctionDef", "unconverted"]


@contextlib.contextmanager
def registered(functions: Sequence[bytes], entry: str) -> Iterator[Callable[[list[Any]], list[Any]]]:
    """Yield a way to call `entry` just as `tf.function` would, so that its nodes keep their names."""
    runtime = context.context()
    definitions = {definition.signature.name: definition for definition in map(FunctionDef.FromString, functions)}
    options = runtime.function_call_options
    attrs = ("executor_type", options.executor_type or "", "config_proto", options.config_proto_serialized)
    outputs = len(definitions[entry].signature.output_arg)
    with contextlib.ExitStack() as stack:
        for name, definition in definitions.items():
            runtime.add_function_def(definition)
            stack.callback(runtime.remove_function, name)
        yield lambda arguments: list(execute.execute(entry, outputs, arguments, attrs, runtime) or ())


@contextlib.contextmanager
def without_grappler() -> Iterator[None]:
    """Run the functions that this thread calls as they were traced. Optimizing one takes longer than a few calls."""
    runtime = context.context()
    before = runtime.function_call_options
    config = tf.compat.v1.ConfigProto.FromString(before.config_proto_serialized)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    runtime.function_call_options = context.FunctionCallOptions(before.executor_type, config)
    try:
        yield
    finally:
        runtime.function_call_options = before


def iterator_handle(iterator: Any) -> Any:
    return iterator._iterator_resource


def flat_specs(element_spec: Any) -> list[Any]:
    """The tensors that `IteratorGetNext` yields for an element."""
    return list(structure.get_flat_tensor_specs(element_spec))


def definition_of(name: str) -> Any:
    """The FunctionDef of a function that is registered in this process, or None."""
    return context.get_function_def(name) if context.context().has_function(name) else None


def after_each_function_call(listener: Callable[[str], None]) -> None:
    """For the rest of the process, tell `listener` the name of each traced function that returns to eager code."""

    def execute_and_tell(original: Callable[..., object], op_name: str | bytes, *args: Any, **kwargs: Any) -> Any:
        outputs = original(op_name, *args, **kwargs)
        listener(os.fsdecode(op_name))
        return outputs

    patch(execute, "execute", execute_and_tell)


def once_started(listener: Callable[[], None]) -> None:
    """Call `listener` when the runtime has started, after which its devices cannot change."""

    def start_and_tell(original: Callable[[object], None], self: object) -> None:
        original(self)
        if waiting:
            waiting.pop().undo()
            listener()

    waiting = [patch(context.Context, "ensure_initialized", start_and_tell)]


def before_each_eager_gradient(listener: Callable[[], None]) -> None:
    def tell_and_differentiate(original: Callable[..., object], /, *args: Any, **kwargs: Any) -> Any:
        if tf.executing_eagerly():
            listener()
        return original(*args, **kwargs)

    patch(tf.GradientTape, "gradient", tell_and_differentiate)

"""Clone, call and watch `tf.function`s, and keep a trace from leaving things in TensorFlow's registries."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from placement_audit.compat.errors import private_imports
from placement_audit.compat.hooks import SCRATCH_GRAPH
from placement_audit.compat.patch import Patch, assigned, patch, patched
from placement_audit.compat.tensorflow import context, func_graph, ops, tf
from placement_audit.compat.types import Graph, Nest, TfFunction

with private_imports():
    from tensorflow.core.framework.function_pb2 import FunctionDef
    from tensorflow.python.eager import execute
    from tensorflow.python.eager import function as eager_function
    from tensorflow.python.saved_model import save, signature_serialization

Function: Any = type(tf.function(lambda: None))
ConcreteFunction: Any = eager_function.ConcreteFunction


def clone(function: TfFunction, python_function: Callable[..., Any]) -> TfFunction:
    """A `tf.function` with the settings of `function`, and none of its traces."""
    return function._clone(python_function)


def scratch_graph() -> contextlib.AbstractContextManager[Graph]:
    """Enter a graph in which an initial value is described, without computing it or adding ops to the step."""
    # The variable hook takes the plain name for eager execution, so a graph made during a trace needs another.
    name = SCRATCH_GRAPH if tf.executing_eagerly() else f"{SCRATCH_GRAPH}_in_a_trace"
    with tf.init_scope():
        graph: Graph = func_graph.FuncGraph(name)
    return graph.as_default()


def release_name_scope(graph: Graph) -> None:
    """Let the current name scope be opened again without a suffix, if this is its first use."""
    scope = graph.get_name_scope().lower()
    if graph._names_in_use.get(scope) == 1:
        del graph._names_in_use[scope]


@contextlib.contextmanager
def custom_gradients_released() -> Iterator[None]:
    """Unregister the block's calls of `tf.custom_gradient` afterwards. Each would keep its whole graph alive."""
    registry, stack = ops._gradient_registry, contextlib.ExitStack()

    def register(original: Callable[..., None], self: Any, function: object, name: str | None = None) -> None:
        original(self, function, name)
        if self is registry and getattr(function, "__qualname__", "").startswith("_graph_mode_decorator."):
            stack.callback(registry._registry.pop, name, None)

    with stack, patched(type(registry), "register", register):
        yield


def is_restored(callee: object) -> bool:
    """Whether a `tf.function` or a concrete function was loaded from a SavedModel."""
    return type(callee).__module__.startswith("tensorflow.python.saved_model")


def after_each_export(listener: Callable[[Any, object], None]) -> Patch:
    """Call `listener(concrete function, folder)` for each signature of each SavedModel, once that is written."""

    def export(original: Callable[..., Any], obj: object, export_dir: object, *args: Any, **kwargs: Any) -> Any:
        signatures = {}

        def collect(canonicalize: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            found = canonicalize(*args, **kwargs)
            signatures.update(found[0])
            return found

        with patched(signature_serialization, "canonicalize_signatures", collect):
            result = original(obj, export_dir, *args, **kwargs)
        for signature in signatures.values():
            listener(signature, export_dir)
        return result

    return patch(save, "save_and_return_nodes", export)


@contextlib.contextmanager
def recording_outputs() -> Iterator[dict[str, Nest]]:
    """Yield a dict that fills with the specs of what each function that this thread traces returns, by its name."""
    outputs: dict[str, Nest] = {}

    def record(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        concrete = original(*args, **kwargs)
        outputs[concrete.name.decode()] = output_specs(concrete)
        return concrete

    with patched(Function, "get_concrete_function", record):
        yield outputs


def output_specs(concrete: Any) -> Nest:
    """An `Optional`, in which Keras 3 wraps the logs of several steps, stands for its value."""

    def spec_of(output: Any) -> Any:
        if isinstance(output, tf.experimental.Optional):
            return output.element_spec
        is_tensor = tf.is_tensor(output) or hasattr(output, "_type_spec")
        return tf.type_spec_from_value(output) if is_tensor else None

    return tf.nest.map_structure(spec_of, concrete.structured_outputs)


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


def without_grappler() -> contextlib.AbstractContextManager[None]:
    """Run the functions that this thread calls as they were traced. Optimizing one takes longer than a few calls."""
    options = context.context().function_call_options
    config = tf.compat.v1.ConfigProto.FromString(options.config_proto_serialized)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    unoptimized = context.FunctionCallOptions(options.executor_type, config)
    return assigned(context.context(), "function_call_options", unoptimized)


def before_each_concrete_call(listener: Callable[[Any], None]) -> None:
    """For the rest of the process, tell `listener` of each concrete function that eager code is about to run."""

    def tell_and_call(original: Callable[..., object], concrete: Any, /, *args: Any, **kwargs: Any) -> Any:
        if tf.executing_eagerly():
            listener(concrete)
        return original(concrete, *args, **kwargs)

    patch(ConcreteFunction, "_call_flat", tell_and_call)


def after_each_function_call(listener: Callable[[str], None]) -> None:
    """For the rest of the process, tell `listener` the name of each traced function that returns to eager code."""

    def execute_and_tell(original: Callable[..., object], op_name: str | bytes, *args: Any, **kwargs: Any) -> Any:
        outputs = original(op_name, *args, **kwargs)
        listener(os.fsdecode(op_name))
        return outputs

    patch(execute, "execute", execute_and_tell)


class SoftPlacement:
    """Keeps soft placement on for what really runs, where this machine may lack the GPU that a scope names."""

    def __init__(self) -> None:
        self.is_on = True
        patch(tf.config, "set_soft_device_placement", lambda original, enabled: setattr(self, "is_on", bool(enabled)))
        patch(tf.config, "get_soft_device_placement", lambda original: self.is_on)

    @contextlib.contextmanager
    def as_chosen(self) -> Iterator[None]:
        """Let a trace read the program's choice. The runtime is not told."""
        runtime = context.context()
        runtime.ensure_initialized()
        with assigned(runtime, "_soft_device_placement", runtime._soft_device_placement if self.is_on else False):
            yield

"""TensorFlow's and Keras's classes: protocols for them, and tests by name. Importing this loads neither.

The protocols are for annotations alone. A member may exist in only one Keras, and the private ones are for `compat`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias

Nest: TypeAlias = Any  # a leaf, or lists, tuples and dicts of leaves, as `tf.nest` takes them
Proto: TypeAlias = Any  # a protocol buffer message, such as a FunctionDef or a NodeDef
Config: TypeAlias = dict[str, Any]


class DType(Protocol):
    name: str
    size: int
    as_datatype_enum: int
    as_numpy_dtype: type
    is_complex: bool
    is_floating: bool
    is_integer: bool

    def __hash__(self) -> int: ...


class TensorShape(Protocol):
    rank: int | None

    def as_list(self) -> list[int | None]: ...
    def is_compatible_with(self, other: object) -> bool: ...
    def __getitem__(self, key: int | slice) -> Any: ...
    def __iter__(self) -> Iterator[Any]: ...
    def __len__(self) -> int: ...


class Spec(Protocol):
    """Anything with a dtype and a shape: a `tf.TensorSpec`, a tensor or a variable."""

    dtype: DType
    shape: TensorShape


class Tensor(Spec, Protocol):
    """A `tf.Tensor`, eager or in a graph."""

    name: str
    device: str

    def numpy(self) -> Any: ...


class Operation(Protocol):
    name: str
    device: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]


class Graph(Protocol):
    """A `tf.Graph`, or the `FuncGraph` of a function."""

    name: str
    version: int
    inputs: Sequence[Tensor]
    variables: Sequence[Variable]
    _names_in_use: dict[str, int]

    def get_operations(self) -> list[Operation]: ...
    def get_operation_by_name(self, name: str) -> Operation: ...
    def get_name_scope(self) -> str: ...
    def as_default(self) -> AbstractContextManager[Graph]: ...


class ConcreteFunction(Protocol):
    graph: Graph
    function_def: Proto
    captured_inputs: Sequence[Tensor]
    structured_input_signature: Nest
    structured_outputs: Nest

    def __call__(self, *args: Any, **kwargs: Any) -> Nest: ...


class TfFunction(Protocol):
    """What `tf.function` returns."""

    python_function: Callable[..., Any]
    input_signature: Nest

    def get_concrete_function(self, *args: Any, **kwargs: Any) -> ConcreteFunction: ...
    def _clone(self, python_function: Callable[..., Any]) -> TfFunction: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Nest: ...


class Weight(Protocol):
    """An entry of `layer.weights`: a Keras 3 variable, or in Keras 2 a `tf.Variable`."""

    name: str
    shape: TensorShape
    trainable: bool
    constraint: Callable[[Tensor], Tensor] | None

    def numpy(self) -> Any: ...
    def assign(self, value: object) -> object: ...
    def assign_add(self, delta: object) -> object: ...


class Variable(Weight, Protocol):
    """A `tf.Variable`."""

    dtype: DType
    handle: Tensor
    synchronization: object
    aggregation: object
    _dtype: DType
    _handle: Tensor
    _unique_id: str

    def read_value(self) -> Tensor: ...


class Optimizer(Protocol):
    iterations: Weight
    _iterations: Weight | None
    _learning_rate: Any
    _slots: dict[str, dict[str, Weight]]

    def get_config(self) -> Config: ...
    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Optimizer: ...
    def build(self, weights: Sequence[Weight]) -> None: ...
    def _create_all_weights(self, weights: Sequence[Weight]) -> None: ...


class KerasNode(Protocol):
    """One call of a layer in a Functional or Sequential model."""

    input_tensors: Nest
    keras_inputs: list[object]
    layer: Layer
    operation: Layer
    arguments: Any


class Layer(Protocol):
    name: str
    built: bool
    trainable: bool
    dtype_policy: Any
    supports_jit: bool
    weights: list[Weight]
    trainable_weights: list[Weight]
    build: Callable[..., None]
    save_own_variables: Callable[[dict[str, Any]], None]
    _inbound_nodes: list[KerasNode]
    _non_trainable_variables: list[Weight]
    _non_trainable_weights: list[Weight]
    _trainable_variables: list[Weight]
    _trainable_weights: list[Weight]

    def __call__(self, *args: Any, **kwargs: Any) -> Nest: ...
    def get_config(self) -> Config: ...
    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Layer: ...
    def get_build_config(self) -> Config | None: ...
    def build_from_config(self, config: Mapping[str, Any]) -> None: ...
    def _flatten_layers(self, include_self: bool = True, recursive: bool = True) -> list[Layer]: ...
    def _set_dtype_policy(self, name: str) -> None: ...


class Model(Layer, Protocol):
    layers: list[Layer]
    optimizer: Optimizer
    run_eagerly: bool
    steps_per_execution: int
    train_function: Callable[..., Any] | None
    test_function: Callable[..., Any] | None
    predict_function: Callable[..., Any] | None
    trainable_variables: list[Weight]
    output_names: list[str] | None
    compiled: bool
    stop_training: bool
    history: Any
    _compiled_trainable_state: object
    _is_compiled: bool
    _jit_compile: bool

    def compile(self, *args: Any, **kwargs: Any) -> None: ...
    def test_step(self, data: Nest) -> Nest: ...
    def train_on_batch(self, *batch: Nest) -> Nest: ...
    def compute_loss(self, *args: Any, **kwargs: Any) -> Tensor: ...
    def make_train_function(self) -> object: ...
    def reset_metrics(self) -> None: ...
    def _get_optimizer(self, optimizer: object) -> Optimizer: ...
    def _get_save_spec(self, dynamic_batch: bool) -> Nest: ...
    def _resolve_auto_jit_compile(self) -> bool: ...
    def _set_trainable_state(self, state: object) -> None: ...


KERAS_PACKAGES = ("keras", "tf_keras")


def is_framework_class(cls: type) -> bool:
    """Whether the class comes with Keras or TensorFlow, `keras.applications` included."""
    return cls.__module__.partition(".")[0] in (*KERAS_PACKAGES, "tensorflow")


def is_stock(cls: type) -> bool:
    """Whether Keras can load the class by itself. Its applications define layers as a user would, and do not count."""
    return is_stock_module(cls.__module__)


def is_stock_module(module: str) -> bool:
    return module.partition(".")[0] in KERAS_PACKAGES and ".applications." not in module


def is_a(item: object, *names: str) -> bool:
    """Whether the object is an instance of one of the named stock classes, of either Keras."""
    return any(cls.__name__ in names and is_stock(cls) for cls in type(item).__mro__)

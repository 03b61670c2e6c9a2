"""What tracing hands on: function bodies as plain data, and where each part of them came from."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Role = Literal["compute", "plumbing", "fallback", "host-work", "conflict", "unknown"]
Phase = Literal["input", "forward", "loss", "backward", "optimizer", "metric"]
Shape = tuple[int | None, ...] | None
Step = Literal["train", "test", "predict"]

MAX_NESTING = 200  # of functions that call one another
REMAPPER_SWITCH = "TURN_OFF_REMAPPER"  # the environment variable that turns off tensorflow-metal's graph pass


def device_name(device_type: str) -> str:
    return f"/job:localhost/replica:0/task:0/device:{device_type}:0"


def is_users_function(name: str) -> bool:
    """Whether it was traced from a `tf.function` other than Keras's own steps. "forward" is for taking a gradient."""
    return bool(re.match(r"__(inference|forward)_(?!one_step_on_|multi_step_on_)", name))


class LayerInfo(NamedTuple):
    name: str  # what `Op.layer` and `Finding.layer` hold: the layer's name, or its path where names repeat
    kind: str  # the class
    source: str | None = None
    parent: str | None = None  # the `name` of the layer or model that holds it


class RecurrentLayer(NamedTuple):
    has_fused_kernel: bool  # its cell is an LSTM's or a GRU's
    obstacles: tuple[str, ...] = ()  # what prevents it from using that kernel, as written: "unroll=True"
    time_steps: int | None = None  # as the model declares them, whatever the data leaves unknown


class Origin(NamedTuple):
    """The layer and line that made an op. In a called function, None means that of the call."""

    layer: str | None = None
    source: str | None = None
    phase: Phase | None = None


class TensorType(NamedTuple):
    dtype: str
    shape: Shape


@dataclass(frozen=True, eq=False, slots=True)
class OpSpec:
    """An op type with its attrs. Nodes share one instance, so whatever follows from it is worked out once."""

    op: str
    # A Const whose elements are all one number has that as "value".
    attrs: Mapping[str, Any] = field(default_factory=dict)  # dtypes and functions by name, lists as tuples
    output_args: tuple[str, ...] = ()
    stateful: bool = False
    callees: tuple[str, ...] = ()  # every function that its attrs name
    host_only_output: bool = False  # it yields a variant that cannot leave the host, such as a dataset


class BodyNode(NamedTuple):
    name: str
    kind: OpSpec
    inputs: tuple[tuple[int, int], ...] = ()  # (index of the producer in the body, its output)
    controls: tuple[int, ...] = ()
    outputs: tuple[TensorType, ...] = ()
    device: str = ""
    colocate: tuple[str, ...] = ()  # the names in `_class`
    origin: Origin = Origin()


@dataclass(frozen=True)
class Function:
    definition: Any  # the FunctionDef that the rest was read from
    nodes: tuple[BodyNode, ...] = ()  # the arguments come first
    arity: int = 0
    returns: tuple[tuple[str, int, int], ...] = ()  # (name, index of the producer, its output)
    control_returns: tuple[int, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Argument:
    """An input of the traced function. For a variable, `dtype` and `shape` are those of its value."""

    name: str
    kind: Literal["data", "constant", "variable", "iterator", "resource"]
    dtype: str
    shape: Shape = None
    label: str | None = None  # the variable's name
    layer: str | None = None  # the layer that owns the variable
    device: str = "CPU"  # the device type that it lives on, on the target
    pinned: bool = False  # the user chose that device
    # The live variable or tensor; an iterator's element spec; None for data, and for slots that were never allocated.
    value: Any = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Trace:
    subject: str  # such as 'train step of "sequential"'
    step: Step | Literal["call"]
    entry: str  # the name of the function that is called from eager code
    functions: dict[str, Function]  # the entry, and every function that it can reach
    arguments: tuple[Argument, ...]  # of the entry, in order
    layers: tuple[LayerInfo, ...] = ()
    batch_size: int | None = None
    sequence_length: int | None = None  # what the model says of a dimension that its data leaves unknown
    compiled_with_xla: bool = False  # the entry itself is one XLA launch
    soft_placement: bool = True
    device_scope: str | None = None  # the type of the `tf.device` scope around the call
    has_gpu: bool = True  # False where the target has none, or a script has hidden it
    optimizer: str | None = None  # the class that updates the weights on the target
    loss: str | None = None  # its name, where the model has just one
    compile_source: str | None = None  # "path:line" of the call to `compile`
    keras: int | None = None  # the major release of the model's Keras
    recurrent: Mapping[str, RecurrentLayer] = field(default_factory=dict)  # by layer
    unchecked: tuple[str, ...] = ()
    # What the program gave to `tf.config.optimizer.set_experimental_options`.
    grappler: Mapping[str, Any] = field(default_factory=dict)
    remapper_off: bool = False  # the environment has REMAPPER_SWITCH set to exactly "1"
    # What `enable_rewrites` applied and refused, as `Change`s. None if these are the functions as they were traced.
    rewrites: tuple[Any, ...] | None = None
    eager: bool = False  # its ops run one by one, outside any tf.function: it was traced only to be judged
    value_read_at: str | None = None  # "path:line" where an eager step first reads a tensor's value in Python

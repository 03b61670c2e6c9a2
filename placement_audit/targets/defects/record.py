"""The record of one defect, and its parts."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from placement_audit.codes import Code
from placement_audit.compat.lazy import tf
from placement_audit.graph.trace import Shape
from placement_audit.targets.releases import PLUGINS, order

Results = tuple[Any, Any]
ProbeFunction = Callable[[], Results]
"""Returns what the default device computed and the right result, as NumPy arrays."""


class ProbeUnavailable(Exception):
    """The probe cannot be tried in this environment. The message says why."""


class OpCall(NamedTuple):
    """What a defect's condition knows about one node. The tuples have an item for each input, and may be left short."""

    op: str
    attrs: Mapping[str, Any]  # as in `OpSpec.attrs`
    shapes: tuple[Shape, ...] = ()
    producers: tuple[str | None, ...] = ()  # the op type that gives the input, past Identity and Cast
    values: tuple[float | None, ...] = ()  # the number in every element of a constant input
    outputs: tuple[Shape, ...] = ()  # for each output, instead

    def shape(self, position: int) -> Shape:
        return self.shapes[position] if position < len(self.shapes) else None

    def length(self, position: int, axis: int) -> int | None:
        """The length of one axis of an input, if it is known."""
        shape = self.shape(position)
        return shape[axis] if shape is not None and -len(shape) <= axis < len(shape) else None

    def producer(self, position: int) -> str | None:
        return self.producers[position] if position < len(self.producers) else None

    def value(self, position: int) -> float | None:
        return self.values[position] if position < len(self.values) else None


@dataclass(frozen=True)
class Evidence:
    """How a defect is known. What `selftest` measured is in the target."""

    code: str = ""  # what the plugin's code shows
    read_in: tuple[str, ...] = ()  # the releases whose code shows it
    reported: str = ""  # what users reported in public
    sources: tuple[str, ...] = ()

    def lines(self, plugin: str | None = None) -> tuple[str, ...]:
        """A sentence for each kind of evidence, worded for a user of this release."""
        lines = []
        if self.code:
            releases = plugin if plugin in self.read_in else span(self.read_in)
            lines.append(f"read from the plugin's code ({releases}): {self.code}")
        if self.reported:
            lines.append(f"reported in public: {self.reported}" + "".join(f", {source}" for source in self.sources))
        return tuple(lines)


@dataclass(frozen=True)
class Probe:
    """A tiny program that shows whether a GPU has the defect: its two results differ, or it raises or aborts."""

    run: ProbeFunction
    rtol: float = 1e-3
    atol: float = 1e-3
    own_process: bool = False  # it depends on state that lasts as long as the process, or spoils that state


@dataclass(frozen=True)
class Fix:
    """A way around a defect.

    To try one, set its environment and its Grappler options, enable the rewrites if it asks for them, and call its
    `run`, or else the probe's.
    """

    name: str
    title: str
    snippet: str = ""
    detail: str = ""
    since: str | None = None  # the first release of the plugin in which it works
    keras: int | None = None  # the major release of Keras that it is for
    same_numbers: bool = True  # the model then computes what it would on the CPU, up to rounding
    arguments: Mapping[str, str] = field(default_factory=dict, hash=False)  # of the layer, as source code
    layer_classes: tuple[str, ...] = ()  # those that take these arguments
    environment: Mapping[str, str] = field(default_factory=dict, hash=False)
    grappler: Mapping[str, bool] = field(default_factory=dict, hash=False)
    rewrite: bool = False
    run: ProbeFunction | None = None  # the probe, with this change made

    @property
    def testable(self) -> bool:
        return bool(self.environment or self.grappler or self.rewrite or self.run)


@dataclass(frozen=True, kw_only=True)
class Defect:
    name: str
    title: str  # a finding's headline
    plugins: tuple[str, ...]  # the releases of tensorflow-metal that have it
    consequence: Literal["crash", "wrong-numbers", "rounding"]
    ops: tuple[str, ...]  # the op types that can have it when they run on the GPU
    condition: Callable[[OpCall], bool | None] = lambda call: True  # None where the call does not tell
    effect: str  # what will happen, in plain words
    evidence: Evidence
    fixes: tuple[Fix, ...]  # the added line first, if it is one; then the smallest
    possible_title: str = ""  # the headline where the condition cannot tell
    layers_become: str = ""  # ends the headline's "so these 3 layers are"
    log_pattern: str = ""  # a regular expression for its message, which must still match with all spaces removed
    probe: Probe | None = None
    in_pass: bool = False  # the plugin's graph pass makes these ops, so a traced graph has none of them
    on_any_gpu: bool = False  # the limit is TensorFlow's own, so `selftest` does not hold it against a GPU
    across_nodes: bool = False  # it takes several nodes or graphs, so one node that meets the condition is not enough

    @property
    def code(self) -> Code:
        """The code of a finding for a node that certainly meets the condition."""
        refuses = self.consequence == "crash" and self.evidence.code and not self.across_nodes
        return "kernel-refusal" if refuses else "known-defect"

    def applies(self, call: OpCall) -> bool | None:
        """Whether the call has this defect on the GPU. Returns None if it may."""
        return call.op in self.ops and self.condition(call)

    def fixes_for(self, plugin: str | None, keras: int | None = None) -> tuple[Fix, ...]:
        """The fixes that work with these releases. None stands for any."""
        return tuple(
            fix
            for fix in self.fixes
            if (plugin is None or fix.since is None or order(plugin) >= order(fix.since))
            and (keras is None or fix.keras in (None, keras))
        )


def releases(first: str, last: str) -> tuple[str, ...]:
    """The plugin's releases from `first` to `last`."""
    return tuple(release.version for release in PLUGINS if order(first) <= order(release.version) <= order(last))


def span(versions: tuple[str, ...]) -> str:
    """Such as "0.8.0 to 1.2.0". Releases with a gap between them are listed one by one."""
    if len(versions) > 2 and versions == releases(versions[0], versions[-1]):
        return f"{versions[0]} to {versions[-1]}"
    return ", ".join(versions)


EMULATED = releases("0.8.0", "1.2.0")
"""The releases whose kernels `tools.plugin_probes` has run."""


def sample(*shape: int, dtype: str = "float32") -> Any:
    """Fixed numbers of both signs. The GPU's random ops are not used, since they are under test too."""
    numbers = [math.sin(1.7 * index + len(shape)) for index in range(math.prod(shape))]
    return tf.constant(numbers, dtype, shape)


def against_cpu(function: Callable[..., Any], *inputs: Any) -> Results:
    """The function's result as a graph on the default device, and op by op on the CPU, where nothing is fused."""
    with tf.device("CPU"):
        expected = function(*inputs).numpy()
    return as_graph(function)(*inputs).numpy(), expected


def as_graph(function: Callable[..., Any]) -> Any:
    """A `tf.function` of its own, so that it is optimized with the options and the environment of this moment."""
    return tf.function(lambda *inputs: function(*inputs), autograph=False)


def keras_of(major: int) -> Any:
    """The Keras module of this major release."""
    if hasattr(tf.keras, "ops") == (major == 3):
        return tf.keras
    try:
        keras = importlib.import_module("tf_keras" if major == 2 else "keras")
    except ImportError:
        keras = None
    if keras is None or hasattr(keras, "ops") != (major == 3):
        raise ProbeUnavailable(f"Keras {major} is not installed")
    return keras

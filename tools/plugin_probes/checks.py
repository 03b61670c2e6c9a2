"""For each defect that was read from the plugin's code, whether a library shows it.

Each check also runs a case that must not show the defect, so that a mock which has stopped working is noticed.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

from placement_audit import diagnose
from placement_audit.codes import Cause
from placement_audit.targets.defects import by_name, fixes
from tools.kernel_tables.errors import GeneratorError
from tools.kernel_tables.macho import Library
from tools.plugin_probes import graphs
from tools.plugin_probes.kernels import Kernels, Outcome, Tensor
from tools.plugin_probes.remapper import Remapper

_FLOAT = {"T": "float32"}
_WINDOW = {**_FLOAT, "padding": "VALID", "explicit_paddings": [], "data_format": "NHWC"}
_CONVOLUTION = {**_WINDOW, "strides": [1] * 4, "dilations": [1] * 4}
_RNN = {
    **_FLOAT, "rnn_mode": "lstm", "input_mode": "linear_input", "direction": "unidirectional", "dropout": 0.0,
    "seed": 0, "seed2": 0, "num_proj": 0, "is_training": True, "time_major": True,
}  # fmt: skip
_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1}


class Plugin:
    def __init__(self, library: Library) -> None:
        self.library = library

    @functools.cached_property
    def kernels(self) -> Kernels:
        return Kernels(self.library)

    @property
    def has_pass(self) -> bool:
        return bool(self.library.defined("__ZN12metal_plugin5graph11RunRemapper.*"))

    @property
    def has_switch(self) -> bool:
        return fixes.SWITCH.encode() + b"\0" in self.library.data

    def fuses(self, op: str, activation: str | None = None) -> bool:
        if not self.has_pass:
            return False
        nodes = graphs.contraction(op, activation)
        return nodes[-2].name in self._remapper.matches(nodes)

    @functools.cached_property
    def _remapper(self) -> Remapper:
        return Remapper(self.library)


CHECKS: dict[str, Callable[[Plugin], bool]] = {}


def _check(function: Callable[[Plugin], bool]) -> Callable[[Plugin], bool]:
    CHECKS[by_name(function.__name__.replace("_", "-")).name] = function
    return function


def _control(outcome: Outcome, *selectors: str) -> Outcome:
    """The outcome of a run that has to succeed, and to send these messages."""
    if not (outcome.succeeded and all(map(outcome.sent, selectors))):
        raise GeneratorError(f"a call that should work did not: {outcome}")
    return outcome


def _refused(name: str, outcome: Outcome, node: str = "") -> bool:
    """Whether the kernel failed with a message by which `diagnose` would recognise this defect."""
    findings = diagnose(f"{outcome.error} [[{{{{node {node}}}}}]]").findings
    return Cause("defect", (name,)) in (finding.cause for finding in findings)


def _dense(plugin: Plugin, op: str, width: int, fused_ops: list[str], dtype: str = "float32") -> Outcome:
    batched = op == "_FusedBatchMatMulV2"
    flags = dict.fromkeys(("adj_x", "adj_y") if batched else ("transpose_a", "transpose_b"), False)
    shapes = {"a": [5] * batched + [2, 3], "b": [3, width], "args": [width]}
    inputs = {name: Tensor(shape, dtype) for name, shape in shapes.items()}
    return _control(plugin.kernels.run(op, {"T": dtype, "fused_ops": fused_ops, "num_args": 1, **flags}, **inputs))


def _convolve(plugin: Plugin, per_group: int, fused_ops: list[str] | None) -> Outcome:
    inputs = {"input": Tensor([2, 8, 8, 4]), "filter": Tensor([3, 3, per_group, 6])}
    if fused_ops is None:
        return _control(plugin.kernels.run("Conv2D", _CONVOLUTION, **inputs), "convolution2D")
    attrs = {**_CONVOLUTION, "fused_ops": fused_ops, "num_args": 1}
    return _control(plugin.kernels.run("_FusedConv2D", attrs, **inputs, args=Tensor([6])), "convolution2D")


@_check
def lost_relu(plugin: Plugin) -> bool:
    if not all(plugin.fuses(op, name) for op in ("MatMul", "BatchMatMulV2") for name in ("Relu", "Relu6")):
        return False
    _control(_convolve(plugin, 4, ["BiasAdd", "Relu"]), "reLU")
    cases = itertools.product(by_name("lost-relu").ops, {4: "Relu", 5: "Relu6"}.items())
    outcomes = (_dense(plugin, op, width, ["BiasAdd", activation]) for op, (width, activation) in cases)
    return not any(_control(each, "matrixMultiplication", "addition").sent("reLU") for each in outcomes)


@_check
def fused_conv_groups(plugin: Plugin) -> bool:
    def groups(fused_ops: list[str] | None) -> object:
        return [message.arguments[0] for message in _convolve(plugin, 2, fused_ops).sent("setGroups")]

    return plugin.fuses("Conv2D") and (groups(None), groups(["BiasAdd"])) == ([2], [1])


@_check
def mixed_precision_cache(plugin: Plugin) -> bool:
    def reuses_graph(op: str) -> bool:
        _control(_dense(plugin, op, 6, ["BiasAdd"]), "matrixMultiplication")
        _control(_dense(plugin, op, 7, ["BiasAdd"], "float16"), "matrixMultiplication")
        return not _dense(plugin, op, 6, ["BiasAdd"], "float16").sent("matrixMultiplication")

    has_both = plugin.fuses("MatMul") and plugin.kernels.find("_FusedMatMul", {"T": "float16"}) is not None
    return has_both and all(map(reuses_graph, by_name("mixed-precision-cache").ops))


def _recurrent(plugin: Plugin, op: str, attrs: dict[str, Any], layers: int = 1, **more: Tensor) -> Outcome:
    attrs = {**_RNN, **attrs}
    state, params = Tensor([layers, 2, 7]), Tensor([layers * _GATES[attrs["rnn_mode"]] * 7 * (3 + 7 + 2)])
    inputs = {"input": Tensor([5, 2, 3]), "input_h": state, "input_c": state, "params": params}
    return _control(plugin.kernels.run(op, attrs, **inputs, **more), "placeholder")


@_check
def ignored_mask(plugin: Plugin) -> bool:
    def is_ignored(op: str, mode: str, **more: Tensor) -> bool:
        whole, padded = (
            _recurrent(plugin, op, {"rnn_mode": mode}, sequence_lengths=Tensor([2], "int32", lengths), **more).messages
            for lengths in ([5, 5], [5, 2])
        )
        # The lengths could still reach the graph as an input, of one number for each sequence.
        return whole == padded and not any(
            [2] in message.arguments for message in whole if "placeh" in message.selector
        )

    output, state = Tensor([5, 2, 7]), Tensor([1, 2, 7])
    saved = {"output": output, "output_h": state, "output_c": state}
    saved |= {f"{name}_backprop": tensor for name, tensor in saved.items()}
    saved |= {"reserve_space": Tensor([5, 2, 35]), "host_reserved": Tensor([], "int8")}
    return all(
        is_ignored("CudnnRNNV3", mode) and is_ignored("CudnnRNNBackpropV3", mode, **saved) for mode in ("lstm", "gru")
    )


@_check
def rnn_options(plugin: Plugin) -> bool:
    def cells(attrs: dict[str, Any], layers: int = 1) -> list[str]:
        outcome = _recurrent(plugin, "CudnnRNN", attrs, layers)
        return [cell for cell in ("LSTM", "GRU") for _ in outcome.sent(cell)]

    both_ways = _recurrent(plugin, "CudnnRNN", {"direction": "bidirectional"}, layers=2)
    one_way = len(both_ways.sent("LSTM")) == 1 and not both_ways.sent("setBidirectional")
    return one_way and (cells({}), cells({"rnn_mode": "rnn_tanh"}), cells({}, 2)) == (["LSTM"], ["GRU"], ["LSTM"])


@_check
def adam_nesterov(plugin: Plugin) -> bool:
    def messages(use_nesterov: bool) -> object:
        slots = dict.fromkeys(("var", "m", "v"), Tensor([4]))
        rates = dict.fromkeys(("beta1_power", "beta2_power", "lr", "beta1", "beta2", "epsilon"), Tensor([]))
        attrs = {**_FLOAT, "use_locking": False, "use_nesterov": use_nesterov}
        fresh = Kernels(plugin.library)  # or the second call could find the first one's graph in a cache
        return _control(fresh.run("ResourceApplyAdam", attrs, **slots, **rates, grad=Tensor([4])), "adam").messages

    return messages(True) == messages(False)


@_check
def adagrad_update_slots(plugin: Plugin) -> bool:
    attrs, vector = {**_FLOAT, "use_locking": False, "update_slots": False}, Tensor([4])
    inputs = {"var": vector, "accum": vector, "lr": Tensor([]), "epsilon": Tensor([]), "grad": vector}
    outcome = _control(plugin.kernels.run("ResourceApplyAdagradV2", attrs, **inputs), "squareWith")
    return "update_slots" not in outcome.attrs_read


@_check
def log1p_precision(plugin: Plugin) -> bool:
    outcome = _control(plugin.kernels.run("Log1p", _FLOAT, x=Tensor([3])), "placeholder")
    return bool(outcome.sent("addition") and outcome.sent("logarithmWithTensor"))


@_check
def batchnorm_rank_5(plugin: Plugin) -> bool:
    def run(op: str, data_format: str) -> Outcome:
        attrs = {**_FLOAT, "U": "float32", "epsilon": 1e-3, "exponential_avg_factor": 1.0, "is_training": True}
        x, channel = Tensor([2] * (len(data_format) - 1) + [4]), Tensor([4])
        inputs = [x, x, *[channel] * 4] if "Grad" in op else [x, *[channel] * 4]
        named = {f"input_{i}": tensor for i, tensor in enumerate(inputs)}
        return plugin.kernels.run(op, {**attrs, "data_format": data_format}, **named)

    _control(run("FusedBatchNormV3", "NHWC"))
    return all(_refused("batchnorm-rank-5", run(op, "NDHWC"), op) for op in by_name("batchnorm-rank-5").ops)


@_check
def stateless_integers(plugin: Plugin) -> bool:
    def run(op: str, dtype: str, length: int) -> Outcome:
        inputs = {"shape": Tensor([1], "int32", [length]), "key": Tensor([1], "uint64", [1])}
        inputs |= {"counter": Tensor([2], "uint64", [1, 2]), "alg": Tensor([], "int32", [1])}
        if "Int" in op:
            inputs |= {"minval": Tensor([], dtype, [0]), "maxval": Tensor([], dtype, [9])}
        return plugin.kernels.run(op, {"dtype": dtype}, **inputs)

    _control(run("StatelessRandomUniformV2", "float32", 3))
    _control(run("StatelessRandomUniformIntV2", "int32", 0))
    return all(_refused("stateless-integers", run("StatelessRandomUniformIntV2", t, 3)) for t in ("int32", "int64"))


@_check
def gather_batch_dims(plugin: Plugin) -> bool:
    def run(batch_dims: int) -> Outcome:
        attrs = {"dtype": "float32", "Tindices": "int32", "batch_dims": batch_dims}
        return plugin.kernels.run("ResourceGather", attrs, resource=Tensor([2, 9, 4]), indices=Tensor([2, 3], "int32"))

    _control(run(0))
    return run(1).aborted


@_check
def pooling_across_channels(plugin: Plugin) -> bool:
    def run(op: str, window: list[int]) -> Outcome:
        return plugin.kernels.run(op, {**_WINDOW, "ksize": window, "strides": window}, input=Tensor([2, 8, 8, 4]))

    _control(run("MaxPool", [1, 2, 2, 1]))
    return all(_refused("pooling-across-channels", run(op, [1, 1, 1, 2])) for op in ("MaxPool", "AvgPool"))


@_check
def pad_rank_5(plugin: Plugin) -> bool:
    """The fault is MPSGraph's. The plugin's code shows only whether it asks for that case."""

    def ranks(op: str, rank: int) -> set[int]:
        inputs = {"input": Tensor([4] * rank), "paddings": Tensor([rank, 2], "int32", [1] * 2 * rank)}
        inputs |= {"constant_values": Tensor([], values=[1])} if op == "PadV2" else {}
        outcome = _control(plugin.kernels.run(op, {**_FLOAT, "Tpaddings": "int32", "mode": "REFLECT"}, **inputs), "pad")
        return {len(each) for message in outcome.sent("pad") for each in message.arguments if isinstance(each, list)}

    return all(ranks(op, rank) == {rank} for op in by_name("pad-rank-5").ops for rank in (4, 5))


@_check
def second_adam_graph(plugin: Plugin) -> bool:
    def powers_and_rate(remapper: Remapper, variables: int) -> set[tuple[str, ...]]:
        """The op types that feed these three inputs of each fused update."""
        updates = [fusion.node for fusion in remapper.remap(graphs.adam(variables)).fusions]
        if len(updates) != variables:
            raise GeneratorError(f"{len(updates)} of {variables} Adam updates were fused")
        return {tuple(name.rpartition("_")[0] for name in update.inputs[3:6]) for update in updates}

    if not plugin.has_pass:
        return False
    remapper, right = Remapper(plugin.library), {("Pow", "Pow", "ReadVariableOp")}
    if not powers_and_rate(remapper, 2) == powers_and_rate(remapper, 2) == right:
        raise GeneratorError("the first graph with Adam was not fused rightly")
    return powers_and_rate(remapper, 5) != right


@_check
def rmsprop_momentum(plugin: Plugin) -> bool:
    if not plugin.has_pass:
        return False
    alone, shared = (Remapper(plugin.library).remap(graphs.rmsprop(other)) for other in (False, True))
    if not alone.fusions or alone.dangling:
        raise GeneratorError(f"a lone RMSprop update was not fused rightly: {alone}")
    return bool(shared.dangling)

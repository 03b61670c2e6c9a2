"""Tell real computation on the CPU from the bookkeeping that every Keras step leaves there."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property

from placement_audit.graph import op_facts
from placement_audit.graph.trace import Role
from placement_audit.troubleshoot.logs import messages
from placement_audit.troubleshoot.logs.placement_log import Executed, Placed, Placement, is_function

# What an op's type says about the data that it handles.
#
# An audit decides by dtype and size. A log has neither, so here the type of the op, and its scope, must stand in.

# They move no data, or only follow a neighbour to its device. A log also has TensorFlow 1's ops, and eager ones.
_PLUMBING = re.compile(
    r"_(?!Fused|Mkl)\w+|HostConst|Placeholder\w*|Ref(?:Enter|Exit|Switch|Merge|NextIteration)|ControlTrigger"
    r"|VarHandleOp|Variable|VariableV2|Assign|VarIsInitializedOp|IsVariableInitialized|DestroyResourceOp"
    r"|DisableCopyOnRead|FakeParam|DeviceIndex|Snapshot"
)
# Never floating-point computation of the model's: input, strings, files, seeds, checks, masks and indices.
_HOST_WORK = re.compile(
    r"\w*(?:Queue|Reader|Summary|Table|Optional|String|Regex|Unicode|Checkpoint|Filename|Mutex)\w*"
    r"|(?:Decode|Encode|Parse|Serialize|Deserialize|Save|Restore|Bitwise|Logical|Dummy|Anonymous|Delete|Print)\w*"
    r"|\w*(?:GetKeyCounter\w*|GetAlg|Shuffle|SeedGenerator\w*)|Rng\w+|Assert|Timestamp|ReadFile|WriteFile|Substr"
    r"|MatchingFiles|Fingerprint|CountUpTo|Bitcast|LeftShift|RightShift|Invert|All|Any|Equal|NotEqual|Less|LessEqual"
    r"|Greater|GreaterEqual|FloorMod|FloorDiv|Mod|Range|Where|Unique|UniqueV2|ListDiff|ArgMax"
    r"|ArgMin|InTopK|InTopKV2|InvertPermutation|Broadcast(?:Gradient)?Args|ConcatOffset|RandomUniformInt"
    r"|StatelessRandomUniform(?:Full)?Int(?:V2)?"
)
# Used as much for counters, shapes and masks as for the model's floats.
_GENERAL = re.compile(
    r"Add|AddV2|Sub|Mul|Neg|Abs|Sign|Maximum|Minimum|Cast|Sum|Prod|Max|Min|Select|SelectV2|StridedSlice|Slice|Pack"
    r"|Unpack|ConcatV2|Split|SplitV|Tile|Transpose|Fill|ZerosLike|OnesLike|GatherV2|GatherNd|BroadcastTo|ReverseV2"
    r"|Pad|PadV2|DynamicStitch|Assign(?:Add|Sub)(?:VariableOp)?|Cumsum|OneHot|ClipByValue|(?:Dense)?Bincount"
    r"|Ragged\w+|TensorListReserve|EmptyTensorList"
)
# What Keras's metrics are made of, beyond the general ops. They run outside every layer's scope.
_METRIC = re.compile(r"UnsortedSegmentSum|TopKV2|ScatterNd|Round|Floor|Ceil|DivNoNan|RealDiv|(?:Matrix)?DiagPart\w*")
_SCHEDULE = re.compile(r"Cos|Sin|Exp|Log|Floor|Ceil|Round")
_INITIALIZER = re.compile(r"\w*(?:Random|TruncatedNormal)\w*|Fill|Qr|(?:Matrix)?Diag\w*")


def role_of(op: str) -> Role:
    return "plumbing" if op in op_facts.NO_LAUNCH or _PLUMBING.fullmatch(op) else "compute"


def is_host_work(op: str) -> bool:
    return op_facts.is_input_pipeline(op) or bool(_HOST_WORK.fullmatch(op))


def is_general(op: str) -> bool:
    return bool(_GENERAL.fullmatch(op))


def is_computation(op: str) -> bool:
    """Whether the op is, wherever it stands, work on a model's data."""
    return role_of(op) == "compute" and not (is_host_work(op) or is_general(op) or _INITIALIZER.fullmatch(op))


def unfused(op: str) -> str:
    """The op as the user's graph has it: on x86, TensorFlow renames some as it executes them."""
    return op.removeprefix("_MklNative").removeprefix("_Mkl")


_CALLS = re.compile(r"(?:Func/)?(?:(?:Stateful)?PartitionedCall(?:_\d+)?/|(?:cond|while)(?:_\d+)?/(?:\w+/_\d+/)?)*")
_UNTAKEN_BRANCH = re.compile(r"/else/_\d+/")
_SETUP_SCOPE = re.compile(r"(?:^|/)(?:Initializer|save(?:_\d+)?|report_uninitialized_\w+|[aA]ssert\w*)/")
_SCHEDULE_SCOPE = re.compile(
    r"(?:Cosine|Exponential|Polynomial|InverseTime|SGDR)Decay|PiecewiseConstant|WarmUp|[Ss]chedule|learning_rate/"
)
_SEED_OPS = {"Mul", "AddV2", "Cast", "StridedSlice", "Pack", "ConcatV2"}
_MASK_OPS = {"Sum", "SelectV2", "AddV2", "Cast", "Max"}
_NEVER_ON_SHAPES = {"Unpack", "Tile", "Transpose", "Sum", "Neg", "Pad", "SelectV2"}  # within a gradient
_COUNTER_OPS = {"Add", "AddV2", "Sub", "Cast", "Maximum", "Minimum", "AssignAdd", "AssignAddVariableOp", "SelectV2"}
_COUNTS_WORDS, _STORES_COUNTS = "UniqueWithCounts", "LookupTableInsertV2"  # as `adapt` builds a vocabulary


class PlacedFunction:
    """Gives a role to each node of one instantiation of a function, from the nodes around it."""

    def __init__(self, placement: Placement, *, on_mac: bool = False) -> None:
        self._on_mac = on_mac
        self._placement = placement
        self._nodes = list(placement.nodes.values())

    def role(self, node: Placed) -> Role:
        if role_of(node.op) == "plumbing":
            return "plumbing"
        if node.device != "CPU":
            # On a Mac this kernel is labelled GPU but works in host memory: no loss if its input is there already.
            if self._on_mac and node.op == "ReverseV2" and messages.layer_of(node.name):
                return "fallback" if messages.is_gradient(node.name) else "unknown"
            return "compute"
        if is_host_work(node.op) or self._is_pipeline or self._builds_vocabulary or _SETUP_SCOPE.search(node.name):
            return "host-work"
        if self._has_fused_rnn and _UNTAKEN_BRANCH.search(node.name):
            return "unknown"  # Keras 2 places the loop beside the fused kernel, and the mask chooses between them
        if self._is_bookkeeping(node):
            return "host-work"
        handles_floats = self._has_gradient(node) or (messages.is_gradient(node.name) and node.op in _NEVER_ON_SHAPES)
        return "unknown" if is_general(node.op) and not handles_floats else "fallback"

    def _has_gradient(self, node: Placed) -> bool:
        """Whether the op is on the CPU both forward and backward: only floats have gradients."""
        inner = _scope(node).rpartition("gradient_tape/")[2]
        return any(
            (scope, node.op) in self._differentiated for scope in _enclosing(inner, messages.is_gradient(node.name))
        )

    def _is_bookkeeping(self, node: Placed) -> bool:
        scope = _scope(node)
        if node.op == "ZerosLike" and (not scope or scope.endswith("gradients")):
            return True  # the gradient of a loop's counter, or of an output that nothing uses
        if messages.is_gradient(node.name):
            return node.name.endswith("gradient_tape/packed/unstack")  # Keras 3 stacks the scalar losses to add them
        if _SCHEDULE_SCOPE.search(scope):
            return True
        if node.op == "AddV2" and f"{node.name}/ReadVariableOp" in self._placement.nodes and not scope:
            return True  # a counter is raised
        if messages.in_optimizer(node.name):
            return node.op in _COUNTER_OPS or bool(_SCHEDULE.fullmatch(node.op))
        if not scope and self.is_keras_step:
            return is_general(node.op) or bool(_METRIC.fullmatch(node.op))
        if self.is_keras_step and scope.startswith(("confusion_matrix", "bincount", "metrics/", "weighted_loss")):
            return True
        if self._has_gradient(node):
            return False
        if is_general(node.op) and messages.layer_of(node.name) in self._layers_of_text:
            return True
        return (node.op in _SEED_OPS and scope in self._seeded) or (node.op in _MASK_OPS and scope in self._masked)

    @cached_property
    def is_keras_step(self) -> bool:
        """Whether this is a Keras step: by its name or, with only the placer's lines, by its arguments' names."""
        return self._placement.is_step or any(
            node.op == "_Arg" and re.match(r"(?:iterator|data|data_\d+)$", node.name) for node in self._nodes
        )

    @cached_property
    def _is_pipeline(self) -> bool:
        """Whether this is a dataset's function: on the CPU as a whole, and never named by an "Executing op" line."""
        return not self._placement.function and self._placement.is_mapped_on_cpu

    @cached_property
    def _builds_vocabulary(self) -> bool:
        has_ops = {_COUNTS_WORDS, _STORES_COUNTS} <= {node.op for node in self._nodes}
        return has_ops and not any(messages.is_gradient(node.name) for node in self._nodes)

    @cached_property
    def _has_fused_rnn(self) -> bool:
        return any(op_facts.is_fused_rnn(node.op) for node in self._nodes)

    @cached_property
    def _seeded(self) -> set[str]:
        """Scopes in which a random seed is advanced: those around a stateless random op."""
        random = (node for node in self._nodes if node.op.startswith(("StatelessRandom", "StatelessTrunc", "Rng")))
        return {scope for node in random for scope in _enclosing(_scope(node), 2)}

    @cached_property
    def _masked(self) -> set[str]:
        """Scopes that check a mask or clean up indices."""
        signs = ("All", "Any", "ResourceGather", "GatherV2", "CudnnRNNV3")
        return {scope for node in self._nodes if node.op in signs for scope in _enclosing(_scope(node), 1)}

    @cached_property
    def _layers_of_text(self) -> set[str]:
        """Layers that turn strings or ids into indices."""
        return set(messages.layers_of(node.name for node in self._nodes if re.search("String|LookupTable", node.op)))

    @cached_property
    def _differentiated(self) -> set[tuple[str, str]]:
        on_cpu = [node for node in self._nodes if node.device == "CPU"]
        forward = {(_scope(node), node.op) for node in on_cpu if not messages.is_gradient(node.name)}
        backward = {
            (scope, node.op)
            for node in on_cpu
            for scope in _enclosing(_scope(node).partition("gradient_tape/")[2], 1)
            if "gradient_tape" in node.name
        }
        return forward & backward


def eager_role(executed: Executed, executions: Counter[Executed], has_step: bool) -> Role:
    """The role of an eager op. With `has_step` the model runs in a function, and simple ops only prepare for it."""
    op = unfused(executed.name)
    if is_function(op) or role_of(op) == "plumbing":
        return "plumbing"
    if executed.device != "CPU":
        return "compute"
    if is_host_work(op) or _INITIALIZER.fullmatch(op):
        return "host-work"
    if op == _COUNTS_WORDS and executions[Executed(_STORES_COUNTS, "CPU")]:
        return "host-work"
    if not is_general(op):
        return "fallback"
    # An eager optimizer adds to its int64 counter on the CPU, and to everything else on the GPU.
    mostly_on_gpu = executions[Executed(op, "GPU")] >= executions[executed]
    return "host-work" if has_step or (op in _SEED_OPS and mostly_on_gpu) else "unknown"


def _scope(node: Placed) -> str:
    """The node's scope, without the calls and branches that enclose the whole step."""
    return messages.scope_of(node.name[_CALLS.match(node.name).end() :])  # type: ignore[union-attr]


def _enclosing(scope: str, levels: int) -> Iterator[str]:
    yield scope
    for _ in range(levels):
        if "/" in scope:
            scope = messages.scope_of(scope)
            yield scope

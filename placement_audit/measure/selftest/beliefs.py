"""Check the shipped tables against this machine: its kernel registry, and real placement.

The macOS build lacks GPU kernels for most TensorList ops, and keeps Pack's and ReverseV2's floats in host memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from placement_audit.compat.lazy import Tensor, np, tf
from placement_audit.measure.selftest.session import anonymous, gpu_device
from placement_audit.measure.worker import Failure, Worker
from placement_audit.support.progress import Progress
from placement_audit.targets import Target, builtin, op_lookup, releases
from placement_audit.targets.measurements import BeliefResult, TableDifference

SANDBOX = "sandbox"  # the belief that `check` can confine a program here; the others are named after ops

_ON_CPU = "runs on the CPU"
_IN_HOST_MEMORY = "is placed on the GPU, with its data in host memory"
_ON_GPU = "runs on the GPU"


def _read_list(op: str, x: Tensor, **arguments: Any) -> Any:
    handle = tf.raw_ops.TensorListFromTensor(tensor=x, element_shape=[3])
    return getattr(tf.raw_ops, op)(input_handle=handle, element_shape=[3], element_dtype=tf.float32, **arguments)


# For each op, a float32 result that needs it, from a float32 tensor of shape (4, 3).
USAGES: dict[str, Callable[[Tensor], Tensor]] = {
    "TensorListFromTensor": lambda x: _read_list("TensorListStack", x),
    "TensorListStack": lambda x: _read_list("TensorListStack", x),
    "TensorListGetItem": lambda x: _read_list("TensorListGetItem", x, index=1),
    "TensorListGather": lambda x: _read_list("TensorListGather", x, indices=[2, 0]),
    "TensorListPopBack": lambda x: _read_list("TensorListPopBack", x)[1],
    "Pack": lambda x: tf.stack([x, x]),
    "ReverseV2": lambda x: tf.reverse(x, [0]),
}
_DATA_ARGUMENTS = {"Pack": "values", "ReverseV2": "tensor"}  # an op's first input, where it may be in host memory


def sandbox(problem: str | None) -> BeliefResult:
    return BeliefResult(SANDBOX, "refuted" if problem else "confirmed", anonymous(problem or ""))


def measure(worker: Worker, table: Target, show: Progress) -> Iterator[BeliefResult]:
    """Whether each op goes where the table says."""
    for op in USAGES:
        show("tables", op)
        try:
            found, belief = worker.run(_placed, op), _believed(op, table)
        except Failure as failure:
            yield BeliefResult(op, "untried", anonymous(failure))
        else:
            contrast = "" if found == belief else f", where the table says that it {belief}"
            yield BeliefResult(op, "refuted" if contrast else "confirmed", f"it {found}{contrast}")


def _believed(op: str, table: Target) -> str:
    """Where the table says that the op runs, in words."""
    kernel = table.kernels.find(op, "GPU", {"T": "float32", "element_dtype": "float32", "Tidx": "int32"})
    if kernel is None:
        return _ON_CPU
    return _IN_HOST_MEMORY if _DATA_ARGUMENTS.get(op) in kernel.host_memory else _ON_GPU


def _placed(op: str) -> str:
    """In the child: read the graphs that run on each device. A session gives them, with the copies to host memory."""
    v1 = tf.compat.v1
    config = v1.ConfigProto(allow_soft_placement=True)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    ran = v1.RunMetadata()
    with tf.Graph().as_default(), tf.device(gpu_device()), v1.Session(config=config) as session:
        x = v1.placeholder(tf.float32, (4, 3))
        result = tf.square(USAGES[op](tf.square(x)))
        options = v1.RunOptions(output_partition_graphs=True)
        session.run(result, {x: np.ones((4, 3))}, options=options, run_metadata=ran)
    nodes = {node.name: node for graph in ran.partition_graphs for node in graph.node}
    node = next(node for node in nodes.values() if node.op == op)
    if tf.DeviceSpec.from_string(node.device).device_type == "CPU":
        return _ON_CPU
    from_host_memory = nodes[node.input[0].partition(":")[0]].op == "_HostRecv"
    return _IN_HOST_MEMORY if op in _DATA_ARGUMENTS and from_host_memory else _ON_GPU


def shipped_target(machine: Target) -> Target | None:
    """The shipped target that is nearest to the machine; None for a GPU that is neither Apple's nor CUDA's."""
    if machine.plugin:
        version = _nearest(machine.plugin, [release.version for release in releases.PLUGINS])
        release = next(release for release in releases.PLUGINS if release.version == version)
        return builtin.metal(version, _nearest(machine.tensorflow, release.tensorflows))
    if machine.is_cuda_build and machine.has_xla:
        return builtin.cuda(_nearest(machine.tensorflow, releases.CUDA_TENSORFLOWS))
    return None


def _nearest(version: str, known: Iterable[str]) -> str:
    """The newest that is not newer than `version`, or else the oldest."""
    in_order = sorted(known, key=releases.order)
    return next((each for each in reversed(in_order) if releases.order(each) <= releases.order(version)), in_order[0])


def differences(shipped: Target, machine: Target) -> tuple[TableDifference, ...]:
    found = (
        TableDifference(change.op, _usable(change.removed), _usable(change.added))
        for change in op_lookup.changes(shipped.kernels, machine.kernels)
    )
    return tuple(difference for difference in found if difference.missing or difference.added)


def _usable(signatures: Iterable[op_lookup.Signature]) -> tuple[str, ...]:
    """Leaves out kernels for reference types: no node's type attr holds one."""
    return tuple(
        str(signature)
        for signature in signatures
        if not any(all(str(value).endswith("_ref") for value in values) for _, values in signature.attrs)
    )

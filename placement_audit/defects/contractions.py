"""Defects of the kernels into which the plugin's pass fuses a matrix product or a convolution with its bias."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from placement_audit.defects.fixes import WITHOUT_PASS
from placement_audit.defects.fusions import ACTIVATIONS, WITH_PASS
from placement_audit.defects.probing import Results, against_cpu, as_graph, sample
from placement_audit.defects.record import EMULATED, Defect, Evidence, OpCall, Probe, releases

_WITH_FLOAT16 = releases("1.0.0", "1.2.0")  # 0.8.0 has the fused kernels in float32 alone


def _dense_relu(tf: ModuleType) -> Results:
    def dense(x: Any, kernel: Any, bias: Any) -> Any:
        return tf.nn.relu(tf.nn.bias_add(tf.matmul(x, kernel), bias)) * 2.0

    return against_cpu(tf, dense, sample(tf, 4, 3), sample(tf, 3, 5), sample(tf, 5))


LOST_RELU = Defect(
    name="lost-relu",
    title="The GPU skips the ReLU after a matrix product and its bias",
    possible_title="The GPU may skip the ReLU after a matrix product and its bias",
    layers_become="linear",
    plugins=WITH_PASS,
    consequence="wrong-numbers",
    ops=("_FusedMatMul", "_FusedBatchMatMulV2"),
    condition=lambda call: not ACTIVATIONS.isdisjoint(call.attrs.get("fused_ops", ())),
    in_pass=True,
    effect="negative values pass through with no error, in fit, predict and any tf.function; eager calls are right",
    evidence=Evidence(
        code="its graph pass fuses MatMul, BiasAdd and Relu into one kernel, which never applies the activation",
        read_in=EMULATED,
        reported="on 1.1.0 and 1.2.0 with TensorFlow 2.14 to 2.19, where a separate ReLU layer did not help",
        sources=(
            "https://github.com/tensorflow/tensorflow/issues/62137",
            "https://github.com/tensorflow/tensorflow/issues/92686",
            "https://github.com/keras-team/keras/issues/19009",
        ),
    ),
    fixes=WITHOUT_PASS,
    probe=Probe(_dense_relu),
)


def _is_grouped(call: OpCall) -> bool | None:
    channels = call.length(0, 1 if call.attrs.get("data_format") == "NCHW" else -1)
    per_group = call.length(1, 2)
    # Groups come from a filter that is narrower than its input. Nothing asks for them without knowing both widths.
    return channels is not None and per_group is not None and channels != per_group


def _grouped_convolution(tf: ModuleType) -> Results:
    x, kernel, bias = sample(tf, 1, 4, 4, 4), sample(tf, 2, 2, 2, 6), sample(tf, 6)
    with tf.device("CPU"):
        groups = zip(tf.split(x, 2, -1), tf.split(kernel, 2, -1), strict=True)
        expected = (tf.concat([tf.nn.conv2d(part, weights, 1, "VALID") for part, weights in groups], -1) + bias) * 2.0
    convolve = as_graph(tf, lambda x, kernel, bias: tf.nn.bias_add(tf.nn.conv2d(x, kernel, 1, "VALID"), bias) * 2.0)
    return convolve(x, kernel, bias).numpy(), expected.numpy()


FUSED_CONV_GROUPS = Defect(
    name="fused-conv-groups",
    title="The GPU ignores the groups of a convolution that has a bias",
    possible_title="The GPU may ignore the groups of a convolution that has a bias",
    plugins=WITH_PASS,
    consequence="wrong-numbers",
    ops=("_FusedConv2D",),
    condition=_is_grouped,
    in_pass=True,
    effect="Metal is asked for one group with a filter made for several, so the result is wrong or the process aborts",
    evidence=Evidence(
        code="its graph pass fuses Conv2D and BiasAdd into a kernel that always sets one group", read_in=EMULATED
    ),
    fixes=WITHOUT_PASS,
    probe=Probe(_grouped_convolution),
)


def _both_precisions(tf: ModuleType) -> Results:
    def dense(x: Any, kernel: Any, bias: Any) -> Any:
        return tf.nn.bias_add(tf.matmul(x, kernel), bias) * 2.0

    def run(dtype: str) -> Results:
        return against_cpu(tf, dense, *(sample(tf, *shape, dtype=dtype) for shape in ((11, 3), (3, 7), (7,))))

    run("float32")
    return run("float16")


MIXED_PRECISION_CACHE = Defect(
    name="mixed-precision-cache",
    title="The GPU confuses float16 and float32 matrix products of the same shapes",
    possible_title="The GPU may confuse float16 and float32 matrix products of the same shapes",
    plugins=_WITH_FLOAT16,
    consequence="wrong-numbers",
    ops=("_FusedMatMul", "_FusedBatchMatMulV2"),
    in_pass=True,
    across_nodes=True,
    effect="whichever runs second reuses the code compiled for the first one's dtype, and gives garbage or aborts",
    evidence=Evidence(
        code="the kernel for MatMul fused with BiasAdd has one cache for the process, whose key leaves out the dtype",
        read_in=_WITH_FLOAT16,
    ),
    fixes=WITHOUT_PASS,
    probe=Probe(_both_precisions, rtol=0.05, atol=0.05, own_process=True),
)

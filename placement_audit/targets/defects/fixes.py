"""The fixes that several defects share."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from placement_audit.compat.lazy import tf
from placement_audit.graph.trace import REMAPPER_SWITCH
from placement_audit.support.phrases import ADDED_LINE
from placement_audit.targets.defects.record import Fix, ProbeFunction, releases

WITH_PASS = releases("0.8.0", "1.2.0")
CONTRACTIONS = {
    "MatMul": "_FusedMatMul",
    "BatchMatMul": "_FusedBatchMatMulV2",
    "BatchMatMulV2": "_FusedBatchMatMulV2",
    "Conv2D": "_FusedConv2D",
}
BIAS_ADDS = frozenset({"BiasAdd", "BiasAddV1"})
ACTIVATIONS = frozenset({"Relu", "Relu6", "Elu"})
UNFUSED_DTYPES = frozenset({"bfloat16", "float64"})

SWITCH = REMAPPER_SWITCH
WITH_SWITCH = releases("1.0.0", "1.2.0")


def pass_runs(plugin: str | None, grappler: Mapping[str, Any], switched_off: bool) -> bool:
    """Whether this release has the pass and runs it, given the Grappler options and whether `SWITCH` is "1"."""
    return plugin in WITH_PASS and not is_turned_off(grappler, switched_off and plugin in WITH_SWITCH)


def is_turned_off(grappler: Mapping[str, Any], by_switch: bool) -> bool:
    return by_switch or bool(grappler.get("disable_meta_optimizer")) or grappler.get("use_plugin_optimizers") is False


SWITCH_OFF = Fix(
    "turn-off-remapper",
    f"set {SWITCH}=1, which turns off the plugin's graph pass",
    f'import os\nos.environ["{SWITCH}"] = "1"  # before the first step, or export it in the shell',
    "The switch is undocumented: it was read from the plugin's code. It skips the plugin's fusions and nothing else.",
    since=WITH_SWITCH[0],
    environment={SWITCH: "1"},
)
REWRITE = Fix(
    "enable-rewrites",
    "enable the rewrites, which replace these ops when the step runs",
    ADDED_LINE,
    "The model, and what it saves, stay as they are.",
    rewrite=True,
)
OPTIONS_OFF = Fix(
    "grappler-options",
    "turn off the plugin's graph pass with TensorFlow's own options, before the first step",
    "import tensorflow as tf\ntf.config.optimizer.set_experimental_options(\n"
    '    {"use_plugin_optimizers": False, "remapping": False, "layout_optimizer": False}\n)',
    "The last two keep off the passes of TensorFlow's that the plugin had turned off. remapping alone does nothing.",
    grappler={"use_plugin_optimizers": False, "remapping": False, "layout_optimizer": False},
)
WITHOUT_PASS = (REWRITE, SWITCH_OFF, OPTIONS_OFF)


def on_cpu(statement: str, probe: ProbeFunction) -> Fix:
    """The fix that puts one statement under a CPU scope."""
    return Fix(
        "on-cpu",
        "run this op on the CPU",
        f'with tf.device("CPU"):\n    {statement}',
        "Its inputs and its result are then copied between the devices.",
        run=functools.partial(_under_cpu_scope, probe),
    )


def _under_cpu_scope(probe: ProbeFunction) -> tuple[Any, Any]:
    with tf.device("CPU"):
        return probe()

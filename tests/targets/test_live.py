"""The live target, and kernel matching, against the TensorFlow that is installed."""

import itertools
import json
import platform
import random
import sys
from collections import Counter

import pytest

from placement_audit.targets import KernelTable, builtin, resolve, running_tensorflow
from tests.standin import StandIn

pytestmark = pytest.mark.tensorflow


@pytest.fixture(scope="module")
def live():
    return resolve("live")


def test_without_a_gpu_the_default_is_metal(live):
    assert (live.kind, live.has_gpu, live.has_xla, live.plugin) == ("live", False, False, None)
    assert live.name == f"live+tf{running_tensorflow()}"
    assert resolve(None) == resolve("metal")


def test_the_shipped_table_is_the_installed_registry(live):
    if live.is_cuda_build:
        part, devices = "cuda", {"CPU", "GPU", "DEFAULT"}
    elif (builtin.DATA / "cpu" / f"{live.tensorflow}.txt").exists():
        part, devices = "cpu", {"CPU", "GPU", "DEFAULT"}
    else:
        part, devices = "cuda", {"CPU"}  # what the two builds have in common
    is_mac = sys.platform == "darwin" and platform.machine() == "arm64"
    table = KernelTable(
        builtin.lines(part, live.tensorflow) + (builtin.lines("macos", live.tensorflow) if is_mac else [])
    )
    installed = Counter(kernel for kernel in live.kernels if kernel.device in devices)
    assert Counter(kernel for kernel in table if kernel.device in devices) == installed


def test_dtypes_are_named_as_tensorflow_names_them():
    import tensorflow as tf
    from tensorflow.core.framework.types_pb2 import DataType

    from placement_audit.targets.kernels import dtype_name

    numbers = [number for number in DataType.values() if 0 < number < 24 or 100 < number < 124 or number == 25]
    assert [dtype_name(number) for number in numbers] == [tf.DType(number).name for number in numbers]


def test_find_agrees_with_tensorflows_own_lookup(live):
    import tensorflow as tf
    from tensorflow.core.framework.node_def_pb2 import NodeDef
    from tensorflow.python.framework import op_def_registry
    from tensorflow.python.util._pywrap_kernel_registry import TryFindKernelClass

    dtypes = [tf.float32, tf.float16, tf.int32, tf.int64, tf.bool, tf.string, tf.variant]
    choose = random.Random(0)
    answers = Counter()
    ops = [op for op in live.kernels.ops() if live.kernels.find(op, "GPU", {}) and op_def_registry.get(op)]
    for op, device, _ in itertools.product(ops, ("CPU", "GPU"), range(4)):
        node, attrs = NodeDef(name="node", op=op, device=f"/device:{device}:0"), {}
        for attr in op_def_registry.get(op).attr:
            if attr.type == "type":
                dtype = choose.choice(dtypes)
                node.attr[attr.name].type, attrs[attr.name] = dtype.as_datatype_enum, dtype.name
            elif attr.type == "list(type)":
                several = choose.sample(dtypes, choose.randrange(1, 3))
                node.attr[attr.name].list.type.extend(dtype.as_datatype_enum for dtype in several)
                attrs[attr.name] = tuple(dtype.name for dtype in several)
            elif attr.type in ("string", "int", "bool"):
                field, value = attr.type[0], getattr(attr.default_value, attr.type[0])
                setattr(node.attr[attr.name], field, value)
                attrs[attr.name] = value.decode() if field == "s" else value
        if any(attr not in attrs for kernel in live.kernels.kernels_for(op) for attr in kernel.constraints):
            continue  # an error in TensorFlow, where the table is lenient by design (TopK on CUDA)
        found = bool(TryFindKernelClass(node.SerializeToString()))
        assert (len(live.kernels.best_matches(op, device, attrs)) == 1) == found, node
        answers[device, found] += 1
    assert len(answers) == 4
    assert min(answers.values()) > 50  # each answer, on each device, was really tried


def test_a_gpu_that_no_plugin_added_has_xla(monkeypatch):
    monkeypatch.setattr("placement_audit.targets.live._accelerator", lambda tf: "GPU")  # CI has no card
    target = resolve(None)
    assert (target.kind, target.has_xla, target.plugin) == ("live", True, None)
    assert len(target.kernels.best_matches("MatMul", "XLA_GPU_JIT", {"T": "float32"})) == 1


LOOK_AT_THE_MAC = """
import json, sys
import tensorflow as tf
from placement_audit import Target
from placement_audit.cli import main

default = Target.resolve()
main(["snapshot", sys.argv[1]], standalone_mode=False)
tf.config.set_visible_devices([], "GPU")  # raises once the runtime has started
print(json.dumps([default.name, Target.resolve("live").has_gpu, Target.resolve().kind]))
"""


@pytest.mark.standin
def test_a_mac_is_recorded_there_and_read_here(tmp_path):
    mac = StandIn(without=("Relu",))
    done = mac.python("-c", LOOK_AT_THE_MAC, tmp_path / "mac.json")
    assert done.returncode == 0, done.stderr
    name = f"metal-{mac.plugin}+tf{running_tensorflow()}"
    assert json.loads(done.stdout.splitlines()[-1]) == [f"live-{name}", False, "metal"]

    target = resolve(tmp_path / "mac.json")
    assert target.name == f"mac.json:{name}"
    assert (target.has_gpu, target.is_arm_mac, target.has_pluggable_device, target.has_xla) == (True, True, True, False)
    plugin = KernelTable(builtin.lines("plugin", mac.plugin))
    absent = {kernel.op for kernel in plugin if kernel not in target.kernels.kernels_for(kernel.op)}
    assert absent == {"Relu"}


@pytest.mark.standin
@pytest.mark.once
def test_another_plugin_called_metal_is_not_taken_for_apples():
    code = "from placement_audit import Target; t = Target.resolve(); print(t.kind, t.has_gpu, t.plugin, t.is_arm_mac)"
    # With PYTHONPATH go the package metadata and the Mac's platform names; the device stays.
    assert StandIn().run(code, env={"PYTHONPATH": ""}).split() == ["live", "True", "None", "False"]

"""Each private name that `compat` uses exists in the installed TensorFlow and Keras. Run it on a new release."""

import functools
import importlib
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from placement_audit import Target
from placement_audit.compat import graph_building
from placement_audit.compat.frames import callers
from placement_audit.compat.keras import adapter_for
from placement_audit.compat.patch import patched
from placement_audit.compat.tensorflow import ops
from placement_audit.compat.variables import storage
from placement_audit.tracing import trace
from tests.audit.models import keras, layers
from tests.compat.private_names import COMPAT_FILES, uses_in
from tests.requirements import keras_release

pytestmark = pytest.mark.tensorflow

KERAS = adapter_for(layers.Layer())
# What only one Keras has. A new such name fails in the other's job until it is listed here.
ONLY_IN = {
    2: {
        *("/engine/base_layer.py", "keras.src.engine.base_layer", "tf_keras.src.engine.base_layer"),
        *("_random_generator", "_variable", "keras.src.utils.object_identity"),
        *("_inbound_nodes_value", "_outbound_nodes_value", "_steps_per_execution"),
        *("_create_all_weights", "_hyper", "_slots"),
        *("_adapter", "_flat_arguments", "_single_positional_tensor_passed"),
        *("_SEED_GENERATOR", "_BaseOptimizer", "can_jit_compile", "saving.legacy.hdf5_format", "_index_dict"),
        *("_get_optimizer", "_is_compiled", "_nested_inputs", "_nested_outputs", "_set_trainable_state"),
        *("_set_dtype_policy", "_trainable_weights", "_non_trainable_weights", "_get_save_spec", "utils.tf_utils"),
    },
    3: {
        *("/layers/layer.py", "/ops/operation.py"),
        *("keras.src.layers.layer", "keras.src.ops.operation", "keras.src.backend.tensorflow.ops.nn", "_cpu_only"),
        *("_call_has_training_arg", "_compute_loss", "_deferred_initialize", "_functional"),
        *("_get_metrics_result_or_logs", "_flash_attention"),
        *("backend.common.global_state", "GLOBAL_STATE_TRACKER", "optimizers.base_optimizer", "BaseOptimizer"),
        *("legacy.saving.legacy_h5_format", "trainers.trainer", "model_supports_jit", "_resolve_auto_jit_compile"),
        *("_inputs_struct", "_outputs_struct", "_build_shapes_dict", "_seed_generators"),
        *("_trainable_variables", "_non_trainable_variables", "_trainable_variables_indices"),
    },
}
# Of earlier releases of Keras 3, and of Hugging Face's optimizer.
OPTIONAL = {"keras.src.backend.tensorflow.nn", "_exclude_from_weight_decay_cache", "_include_in_weight_decay"}
NOT_NAMES = {"_pytest", "_dispatcher_for_"}  # a package, and a prefix that tests/rewrites covers
SET_LATER = {"_rng", "_variable", "_flash_attention"}  # a new object lacks these, so only the source is searched
SINCE_KERAS_3 = {
    "_compute_loss": (3, 4),
    "_iterations": (3, 5),
    "_flash_attention": (3, 7),
    "_cpu_only": (3, 15),
    "_compiled_trainable_state": (3, 15),
    "keras.src.backend.tensorflow.ops.nn": (3, 16),
}
ABSENT = ONLY_IN[5 - KERAS.major] | OPTIONAL | NOT_NAMES
ABSENT |= {name for name, release in SINCE_KERAS_3.items() if (3, 0) <= keras_release() < release}
if keras_release() == (2, 16):  # AutoGraph converts tf-keras there, so its frames are in generated files
    ABSENT |= {"/engine/base_layer.py"}
USES = sorted(use for path in COMPAT_FILES for use in uses_in(path) if use.name not in ABSENT)


@functools.cache
def samples():
    """By the name of the local variable that `compat` keeps it in, each kind of object."""
    model = keras.Sequential([keras.Input((2,)), layers.Dense(1), layers.Dropout(0.5)])
    model.compile(keras.optimizers.Adam(), "mse")
    model.optimizer.exclude_from_weight_decay(var_list=model.weights, var_names=["bias"])
    model.optimizer.build(model.trainable_weights)
    optimizers = [model.optimizer, *([keras.optimizers.legacy.Adam()] if KERAS.major == 2 else [])]
    function = tf.function(lambda: None)
    return {
        "model": [model],
        "functional": [keras.Model(model.inputs, model.outputs)],
        "layer": model.layers,
        "optimizer": optimizers,
        "variable": [storage(model.weights[0])],
        "function": [function],
        "graph": [function.get_concrete_function().graph],
        "iterator": [iter(tf.data.Dataset.range(1))],
    }


@functools.cache
def source():
    folders = Path(KERAS.api.__file__).parent / "src", Path(tf.__file__).parent / "python"
    files = (path for folder in folders for path in folder.rglob("*.py") if not path.name.startswith("gen_"))
    return b"\n".join(path.read_bytes() for path in files if "/python/keras/" not in path.as_posix())


def is_in_source(name):
    return re.search(rf"{name}\b(?<!\w{name})".encode(), source()) is not None


def exists(use):
    if use.name in SET_LATER:
        return is_in_source(use.name)
    if use.kind == "exact":
        module = importlib.import_module(f"placement_audit.compat.{use.file}")
        return hasattr(eval(use.owner, {**vars(module), "self": KERAS, "keras": KERAS}), use.name)
    if use.kind == "keras module":
        return f"{KERAS.package}.src.{use.name}" in sys.modules
    if use.kind == "module":
        return re.sub(r"^(tf_)?keras", KERAS.package, use.name) in sys.modules
    if use.owner in samples():
        return any(hasattr(sample, use.name) for sample in samples()[use.owner])
    return is_in_source(use.name)


@pytest.mark.parametrize("name", [path.stem for path in COMPAT_FILES])
def test_the_private_imports_work(name):
    importlib.import_module(f"placement_audit.compat.{name}")


@pytest.mark.parametrize("use", USES, ids=str)
def test_the_private_name_exists(use):
    assert exists(use), f"{use} has moved in TensorFlow {tf.__version__} with Keras {KERAS.major}"


@functools.cache
def frames_and_phases():
    """The locals of each function that is on the stack while ops are made, and the phases that those ops get."""
    frames = {}

    def created(original, *args, **kwargs):
        original(*args, **kwargs)
        frames.update({(f.f_code.co_filename, f.f_code.co_name): f.f_code for f in callers()})

    model, x = keras.Sequential([keras.Input((2,)), layers.Dense(1)]), np.ones((2, 2), "float32")
    model.compile("sgd", "mse", metrics=["mae"])
    with patched(ops.Graph, "_create_op_helper", created):
        traced = trace(model, (x, x[:, :1]), target=Target.resolve("metal"))
        trace(lambda x: tf.gradients(tf.sin(x), x), (tf.constant(x),), target=Target.resolve("metal"))
    return frames, {node.origin.phase for function in traced.functions.values() for node in function.nodes}


@pytest.mark.parametrize(
    "known", [each for each in graph_building.KNOWN_FRAMES if each.file not in ABSENT], ids=lambda each: each.file
)
def test_the_frame_is_on_the_stack_when_ops_are_made(known):
    codes = [code for key, code in frames_and_phases()[0].items() if graph_building.known_frame(*key) == known]
    assert any(known.local in (*code.co_varnames, *code.co_cellvars) for code in codes)


def test_each_phase_is_found_by_its_files():
    frames, phases = frames_and_phases()
    assert phases >= {"forward", "loss", "backward", "optimizer", "metric"}
    assert all(any(path.endswith(file) for path, _ in frames) for file in graph_building.BACKWARD_FILES)

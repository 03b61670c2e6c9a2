import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import tensorflow as tf

from placement_audit import AuditError, audit, fix
from placement_audit.compat import optimizers
from placement_audit.compat.variables import is_pinned
from placement_audit.fixes.shipping import save_fixed
from tests.conftest import keras_major
from tests.rewrites import models
from tests.rewrites.expected import EXPECTED, HAS_COUNTERPARTS, selection
from tests.rewrites.models import keras, layers

pytestmark = pytest.mark.tensorflow
EVERYWHERE = ["subclassed", "dilated_of_any_length", "float64", "embedding"]
ONCE = [
    "attention",
    "einsum_dense",
    "nearest",
    "compiled_function",
    "subclassed_unrolled",
    "exp_minus_one",
    "gather_nd",
]


def sorted_values(model):
    return np.sort(np.concatenate([weight.ravel() for weight in model.get_weights()]).astype("float32"))


@pytest.mark.parametrize("name", selection(keras_major(), EVERYWHERE, ONCE))
def test_fix_fixes_a_copy_and_the_fix_survives_loading(name, tmp_path):
    expected = EXPECTED[name]
    model, x, y = getattr(models, name)()
    weights, outputs, before = model.get_weights(), model(x), audit(model, x, y, target="metal")
    assert before.verdict in ("fails", "falls-back")

    result = fix(model, x, y, target="metal", allow_changes=expected.changes)

    assert any(expected.title in done.title for done in result.applied), str(result)
    assert {(done.verified, done.effect) for done in result.applied} == {
        (True, "changes-training" if expected.changes else "same")
    }
    assert (result.report.verdict, result.unfixed) == ("clean", ())
    assert result.needs_package == (keras_major() not in expected.stock)
    np.testing.assert_equal(model.get_weights(), weights)
    assert [f.message for f in audit(model, x, y, target="metal").findings] == [f.message for f in before.findings]
    if not expected.changes:
        np.testing.assert_array_equal(sorted_values(result.model), sorted_values(model))
        np.testing.assert_allclose(result.model(x), outputs, atol=1e-5)

    save_fixed(result, tmp_path / "fixed.keras")
    loaded = keras.models.load_model(str(tmp_path / "fixed.keras"))
    assert audit(loaded, x, y, target="metal").verdict == "clean"
    np.testing.assert_allclose(loaded(x), result.model(x), atol=1e-5)
    with zipfile.ZipFile(tmp_path / "fixed.keras") as archive:
        assert (b"placement_audit>" in archive.read("config.json")) == result.needs_package


@pytest.mark.once
def test_a_change_to_training_is_only_listed_unless_allowed():
    model, x, y = models.recurrent_dropout()
    result = fix(model, x, y, target="metal")
    assert result.applied == ()
    assert result.model is not model
    assert result.model.get_layer("lstm").cell.recurrent_dropout == 0.2
    assert all("allow_changes=True" in reason for _, reason in result.unfixed)
    assert "not fixed: [cpu-fallback]" in str(result) and str(result).endswith("nothing was changed")


@pytest.mark.once
def test_what_nothing_fixes_is_listed_and_the_rest_is_fixed():
    model, x, y = models.sequential(models.VECTORS, layers.Dense(6, "elu"), layers.Activation(tf.sin))
    result = fix(model, x, y, target="metal")
    assert len(result.applied) == 1
    assert "Sin" in {op for finding, _ in result.unfixed for op in finding.op_types}
    assert all("enable_rewrites()" in reason for _, reason in result.unfixed)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("depthwise", marks=[pytest.mark.keras3, pytest.mark.once]),
        pytest.param("legacy", marks=pytest.mark.keras2),
    ],
)
def test_training_goes_on_from_the_optimizers_state(name):
    model, x, y = models.depthwise() if name == "depthwise" else models.embedding(keras.optimizers.legacy.Adagrad(0.1))
    for _ in range(3):
        model.train_on_batch(x, y)
    fixed = fix(model, x, y, target="metal").model
    rebuilt = type(fixed.optimizer) is not type(model.optimizer) or fixed.weights[0].shape != model.weights[0].shape
    assert rebuilt == HAS_COUNTERPARTS
    for each in (model, fixed):
        each.train_on_batch(x, y)
    assert optimizers.steps_taken(fixed.optimizer) == 4
    np.testing.assert_allclose(fixed(x), model(x), atol=1e-5)


@pytest.mark.keras3
@pytest.mark.once
@pytest.mark.parametrize(
    "make", [lambda: layers.Conv2D(8, 3, groups=4), lambda: layers.Conv2D(4, 3, groups=2)], ids=["depthwise", "grouped"]
)
def test_the_training_state_stays_whole(make):
    """Clipping by variable, an exclusion from decay, a frozen weight and the loss scale."""
    layer = make()
    model, x, y = models.sequential(models.IMAGES, layer)
    inner = keras.optimizers.SGD(0.05, momentum=0.9, clipnorm=0.5, weight_decay=1.0)
    inner.exclude_from_weight_decay(var_list=[layer.kernel])
    layer.bias.trainable = False
    model.compile(keras.optimizers.LossScaleOptimizer(inner, dynamic_growth_steps=2), "mse")
    for _ in range(3):
        model.train_on_batch(x, y * 50)
    result = fix(model, x, y, target="metal")
    assert [done.effect for done in result.applied] == ["same"], str(result)
    for each in (model, result.model) * 3:
        each.train_on_batch(x, y * 50)
    assert float(result.model.optimizer.dynamic_scale) == float(model.optimizer.dynamic_scale) == 2.0**18
    assert len(result.model.trainable_weights) == len(model.trainable_weights) == 3
    np.testing.assert_allclose(result.model(x), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.keras3
@pytest.mark.once
def test_a_fixed_layer_keeps_lora_any_rank_its_policy_and_h5(tmp_path, capsys):
    model, x, y = models.elu()
    fixed = fix(model, x, y, target="metal").model
    assert "fix: checking: compute elu" in capsys.readouterr().err
    fixed.save(tmp_path / "fixed.h5")
    np.testing.assert_allclose(keras.models.load_model(tmp_path / "fixed.h5", compile=False)(x), model(x), atol=1e-6)
    fixed.layers[0].dtype_policy = "mixed_float16"
    output = tf.function(fixed.layers[0])(tf.ones((2, 3, 5)))
    assert (output.shape, output.dtype) == ((2, 3, 6), tf.float16)

    model.layers[0].enable_lora(2)
    model.compile("adam", "mse")
    model.train_on_batch(x, y)
    save_fixed(fix(model, x, y, target="metal"), tmp_path / "lora.keras")
    np.testing.assert_allclose(keras.models.load_model(tmp_path / "lora.keras")(x), model(x), atol=1e-6)


@pytest.mark.keras2
def test_only_the_table_moves_to_the_cpu():
    model, x, y = models.subclassed_table()
    model.train_on_batch(x, y)
    fixed = fix(model, x, y, target="metal").model
    (table,) = [weight for weight in fixed.weights if is_pinned(weight)]
    assert table.shape == (50, 4)
    assert is_pinned(fixed.optimizer.get_slot(table, "momentum"))
    assert not any(map(is_pinned, model.weights))


@pytest.mark.once
def test_a_model_that_is_not_compiled():
    model = keras.Sequential([keras.Input((5,)), layers.Dense(3, "elu")])
    result = fix(model, target="metal")
    assert ([done.effect for done in result.applied], result.report.verdict) == (["same"], "clean")


@pytest.mark.once
def test_only_a_model_can_be_fixed():
    with pytest.raises(AuditError, match="needs a Keras model"):
        fix(tf.function(tf.nn.elu), tf.zeros(3))


@pytest.mark.once
class TestSaving:
    @pytest.fixture(scope="class")
    def source(self, tmp_path_factory):
        path = tmp_path_factory.mktemp("fix") / "model.keras"
        models.elu()[0].save(str(path))
        return path

    @pytest.fixture(scope="class")
    def result(self, source):
        return fix(source, target="metal")

    def test_the_input_is_never_overwritten(self, source, result, tmp_path):
        content = source.read_bytes()
        (tmp_path / "soft.keras").symlink_to(source)
        os.link(source, tmp_path / "hard.keras")
        for out in (source, tmp_path / "soft.keras", tmp_path / "hard.keras"):
            with pytest.raises(AuditError, match="never overwritten"):
                save_fixed(result, out, source)
        assert source.read_bytes() == content

    @pytest.mark.parametrize(("name", "cause"), [("out.h5", "must end in .keras"), ("no/out.keras", "does not exist")])
    def test_a_bad_path_is_refused(self, result, tmp_path, name, cause):
        with pytest.raises(AuditError, match=cause):
            save_fixed(result, tmp_path / name)

    def test_the_users_own_functions_need_no_registering(self, tmp_path):
        def squashed(x):
            return tf.tanh(x)

        def distance(expected, got):
            return tf.abs(expected - got)

        class Steady(keras.optimizers.schedules.LearningRateSchedule):
            def __call__(self, step):
                return 0.01

            def get_config(self):
                return {}

        model = keras.Sequential([keras.Input([2]), layers.Dense(2, "elu"), layers.Dense(1, squashed)])
        model.compile(keras.optimizers.SGD(Steady()), distance, metrics=[distance])
        save_fixed(fix(model, np.ones((4, 2)), np.ones((4, 1)), target="metal"), tmp_path / "out.keras")
        own = {each.__name__: each for each in (squashed, distance, Steady)}
        loaded = keras.models.load_model(str(tmp_path / "out.keras"), custom_objects=own)
        assert audit(loaded, np.ones((4, 2)), np.ones((4, 1)), target="metal").verdict == "clean"

    def test_a_model_that_would_not_load_leaves_the_old_file(self, tmp_path):
        class Forgetful(layers.Layer):
            def __init__(self, size, **options):
                super().__init__(**options)

            def call(self, x):
                return x

            def get_config(self):
                return {}

        out = tmp_path / "out.keras"
        out.write_text("old")
        with pytest.raises(AuditError, match=r"not written: TypeError: .{0,150}argument: 'size'. A class of your"):
            save_fixed(fix(*models.sequential(models.VECTORS, Forgetful(3)), target="metal"), out)
        assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out.keras", "old")]

    def test_a_fresh_process_loads_it_in_safe_mode_as_the_result_says(self, result, tmp_path):
        assert result.needs_package and "`import placement_audit.rewrites` before loading" in " ".join(
            str(result).split()
        )
        save_fixed(result, tmp_path / "out.keras")
        code = (
            "import sys, tensorflow as tf, placement_audit.rewrites; model = tf.keras.models.load_model(sys.argv[1]);"
            "graph = tf.function(model).get_concrete_function(tf.zeros((1, 5))).graph;"
            "print(__import__('json').dumps([op.type for op in graph.get_operations()]))"
        )
        child = subprocess.run([sys.executable, "-c", code, tmp_path / "out.keras"], capture_output=True, text=True)
        assert child.returncode == 0, child.stderr
        ops = json.loads(child.stdout.splitlines()[-1])
        assert "Exp" in ops
        assert "Elu" not in ops


@pytest.mark.keras3
@pytest.mark.once
def test_a_file_that_would_compute_wrong_numbers_once_loaded_is_not_written(tmp_path):
    """Keras does not save `use_cudnn`, which alone keeps this layer from the kernel that ignores its mask."""
    stack = [layers.Embedding(9, 2, mask_zero=True), layers.GRU(2, use_cudnn=False)]
    result = fix(keras.Sequential([keras.Input([3], dtype="int32"), *stack]), target="metal")
    assert not result.report.wrong_numbers
    assert not any("no fix" in each.title for finding in result.report.findings for each in finding.suggestions)
    with pytest.raises(AuditError, match=r"does not survive saving and loading .*ignores the mask"):
        save_fixed(result, tmp_path / "fixed.keras")
    assert not list(tmp_path.iterdir())


@pytest.mark.thorough
def test_a_deep_network_whose_training_amplifies_rounding_is_fixed():
    keras.utils.set_random_seed(0)
    hidden = [layers.Dense(100, "selu", kernel_initializer="lecun_normal") for _ in range(20)]
    model = keras.Sequential([keras.Input([3072]), *hidden, layers.AlphaDropout(0.1), layers.Dense(10, "softmax")])
    model.compile("nadam", "sparse_categorical_crossentropy")
    result = fix(model, np.random.rand(32, 3072).astype("float32"), np.arange(32) % 10, target="metal")
    assert result.report.verdict == "clean" and [each.effect for each in result.applied] == ["same"]

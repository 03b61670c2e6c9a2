"""`fix(save_as=...)` writes files that are right on the plugin without this package, or writes nothing."""

import dataclasses
import json
import re

import pytest

from placement_audit import AuditError, Target, audit, fix
from placement_audit.targets.measurements import KernelResult, Measurements
from tests.standin import StandIn

pytestmark = pytest.mark.tensorflow


@pytest.mark.standin
@pytest.mark.thorough
def test_the_files_give_the_cpus_numbers_where_plain_ones_do_not_and_saving_those_warns(tmp_path):
    def run(stage):
        result = StandIn(plugin_faults=True).python("-m", "tests.rewrites.shipped", stage, tmp_path)
        assert result.returncode == 0, result.stderr[-4000:]
        return result

    plain = {"plain_relus.keras", "plain_masked.keras", "plain_subclassed"}
    assert set(re.findall(r"([\w.]+) holds the plain model", run("write").stderr)) == plain
    errors = json.loads(run("read").stdout.splitlines()[-1])
    assert len(errors) == 8
    assert {name for name, error in errors.items() if error > 1e-5} == plain


def test_a_file_that_would_be_wrong_or_need_the_package_is_not_written(tmp_path):
    from tests.rewrites.shipped import subclassed

    (tmp_path / "model.keras").write_text("earlier")
    with pytest.raises(AuditError, match=r"was not written.*SavedModel"):
        fix(*subclassed(), target="metal", save_as=tmp_path / "model.keras")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"model.keras": "earlier"}


@pytest.mark.once
def test_a_model_that_is_certain_to_abort_in_prediction_is_not_written(tmp_path):
    import tensorflow as tf

    aborting = Measurements(kernels=(KernelResult("Tanh", "float32", "aborts"),))
    target = dataclasses.replace(Target.resolve("metal"), measurements=aborting)
    model = tf.keras.Sequential([tf.keras.Input((4,)), tf.keras.layers.Dense(8, "tanh")])
    with pytest.raises(AuditError, match=r"was not written\. .*Tanh aborts the process"):
        fix(model, target=target, save_as=tmp_path / "model.keras")
    assert not list(tmp_path.iterdir())


@pytest.mark.once
def test_this_processs_switch_hides_nothing_and_the_original_keeps_its_relu(tmp_path, monkeypatch):
    import tensorflow as tf

    monkeypatch.setenv("TURN_OFF_REMAPPER", "1")
    layers = tf.keras.layers
    model = tf.keras.Sequential([tf.keras.Input((4,)), layers.Dense(8, "relu"), layers.Dense(1)])
    (tmp_path / "notes.txt").write_text("mine")
    result = fix(model, target="metal", save_as=tmp_path)
    assert (len(result.applied), result.report.verdict, result.needs_package) == (1, "clean", False)
    assert model.layers[0].activation is tf.keras.activations.relu
    assert (tmp_path / "saved_model.pb").exists() and (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.once
def test_an_export_that_fails_part_way_leaves_the_earlier_one(tmp_path):
    import tensorflow as tf

    model = tf.keras.Sequential([tf.keras.Input((4,)), tf.keras.layers.Dense(1)])
    (tmp_path / "saved_model.pb").write_text("earlier")
    (tmp_path / "variables").mkdir()
    (tmp_path / "variables" / "variables.index").symlink_to(tmp_path / "absent" / "index")
    with pytest.raises(AuditError, match=r"variables\.index"):
        fix(model, target="metal", save_as=tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.rglob("*") if path.is_file()} == {
        "saved_model.pb": "earlier"
    }


@pytest.mark.keras3
@pytest.mark.once
def test_a_layer_that_only_an_unsaved_argument_protects_is_mended_too(tmp_path):
    import keras

    stack = keras.layers.Embedding(9, 2, mask_zero=True), keras.layers.GRU(2, use_cudnn=False)
    model = keras.Sequential([keras.Input([3], dtype="int32"), *stack])
    fix(model, target="metal", save_as=tmp_path / "model.keras")
    assert not audit(tmp_path / "model.keras", target="metal").wrong_numbers
    assert stack[1].use_cudnn is False


@pytest.mark.once
@pytest.mark.parametrize(("name", "said"), [("m.h5", "ends in .keras"), ("a/b", "does not exist"), ("file", "a file")])
def test_a_bad_destination_is_refused(tmp_path, name, said):
    from tests.rewrites.shipped import subclassed

    (tmp_path / "file").touch()
    with pytest.raises(AuditError, match=said):
        fix(*subclassed(), target="metal", save_as=tmp_path / name)

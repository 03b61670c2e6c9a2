"""`fix` keeps an optimizer's state from file to file, or says that it cannot."""

import numpy as np
import pytest
from tensorflow import keras

from placement_audit import AuditError, fix
from placement_audit.compat.tensorflow import legacy_optimizers_fail_to_load
from placement_audit.fixes.model_files import restore_optimizer
from placement_audit.fixes.shipping import save_fixed

pytestmark = pytest.mark.tensorflow

X, Y = np.linspace(-1, 1, 8, dtype="float32").reshape(4, 2), np.ones((4, 1), "float32")


def trained(optimizer):
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
    model.compile(optimizer, "mse")
    return stepped(model, 3)


def stepped(model, steps=1):
    for _ in range(steps):
        model.train_on_batch(X, Y)
    return model


@pytest.mark.parametrize("name", ["in.keras", "in.h5"])
def test_training_goes_on_from_the_fixed_file_as_from_the_original(tmp_path, name):
    model = trained(keras.optimizers.Adam(0.1))
    model.save(str(tmp_path / name))
    save_fixed(fix(tmp_path / name, target="cuda"), tmp_path / "out.keras")
    fixed = keras.models.load_model(str(tmp_path / "out.keras"))
    assert int(fixed.optimizer.iterations.numpy()) == 3
    np.testing.assert_allclose(stepped(fixed).get_weights()[0], stepped(model).get_weights()[0], rtol=1e-6)


def test_a_state_that_does_not_load_is_dropped_only_on_request(tmp_path):
    trained(keras.optimizers.Adam()).save(str(path := tmp_path / "in.keras"))
    without_state = keras.models.load_model(str(path), compile=False)
    with pytest.raises(AuditError, match="would lose it"):
        restore_optimizer(without_state, path, allow_changes=False)
    assert "starts with a fresh optimizer" in restore_optimizer(without_state, path, allow_changes=True)


@pytest.mark.keras2
def test_a_legacy_optimizer_is_written_with_its_state_or_not_at_all(tmp_path):
    result, out = fix(trained(keras.optimizers.legacy.Adam()), X, Y, target="cuda"), tmp_path / "out.keras"
    try:
        save_fixed(result, out)
    except AuditError as refusal:
        assert "optimizer's state" in str(refusal) and not list(tmp_path.iterdir())
    else:
        assert not legacy_optimizers_fail_to_load()
        assert int(keras.models.load_model(str(out)).optimizer.iterations) == 3

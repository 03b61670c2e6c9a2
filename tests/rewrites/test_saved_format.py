"""Files that `fix` once wrote must load for ever. The samples are never made anew: a new format adds new ones."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

from placement_audit import AuditError, audit, rewrites
from placement_audit.compat.variables import is_pinned, storage
from tests.conftest import keras_major
from tests.requirements import keras_release
from tests.rewrites import models
from tests.rewrites.models import keras

pytestmark = pytest.mark.tensorflow


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    """Keras 2 changed how it lays out weights some time after 2.14, and does not read the older layout."""
    path = tmp_path_factory.mktemp("layout") / "plain.keras"
    keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]).save(str(path))
    with zipfile.ZipFile(path) as archive:
        is_early = b"_layer_checkpoint_dependencies" in archive.read("model.weights.h5")
    return Path(__file__).parent / "samples" / f"format-1-keras{'2.13' if is_early else keras_major()}.keras"


def test_the_sample_of_format_1_loads_fixed(sample):
    """It holds a pinned table, a rewritten elu, and a layer of the user's that makes an unrolled LSTM."""
    model = keras.models.load_model(str(sample))
    expected = json.loads(sample.with_suffix(".json").read_text())
    np.testing.assert_allclose(model(np.array(expected["x"], "int32")), expected["y"], atol=1e-6)
    assert [is_pinned(storage(weight)) for weight in model.weights[:2]] == [True, False]
    assert audit(model, target="metal").verdict == "clean"


@pytest.mark.skipif((3, 0) <= keras_release() < (3, 16), reason="Keras 3.16 saved it, with arguments that these lack")
def test_the_sample_with_the_other_equivalent_ops_gives_the_outputs_that_it_gave(sample):
    """Its layers have softplus, selu, softsign, attention, a nearest resize and a dilation, all rewritten."""
    path = sample.with_name(sample.name.replace("format-1", "format-1-ops"))
    model, expected = keras.models.load_model(str(path)), json.loads(path.with_suffix(".json").read_text())
    x = np.array(expected["x"], "float32")
    np.testing.assert_allclose(model.predict(x, verbose=0), expected["y"], rtol=1e-5, atol=1e-6)
    assert not {"Softplus", "Selu", "ResizeNearestNeighbor", "SpaceToBatchND"} & {
        op.op for op in audit(model, x, target="metal").op_records
    }


@pytest.mark.once
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "in format 2, and this placement-audit reads format 1"),
        ('"pin"', '"unpin"', "damaged"),
        ('"ops": ["elu"]', '"ops": ["gelu"]', "no rewrite named 'gelu'"),
        ('"position": 0', '"place": 0', "damaged"),
    ],
)
def test_a_record_that_cannot_be_read_is_refused(old, new, cause, sample, tmp_path):
    with zipfile.ZipFile(sample) as archive, zipfile.ZipFile(tmp_path / "altered.keras", "w") as altered:
        for name in archive.namelist():
            content = archive.read(name)
            altered.writestr(name, content.replace(old.encode(), new.encode()) if name == "config.json" else content)
    with pytest.raises(AuditError, match=cause):
        audit(tmp_path / "altered.keras", target="metal")


@pytest.mark.parametrize(
    "name", ["fixed.h5", pytest.param("saved_model", marks=[pytest.mark.keras2, pytest.mark.slow])]
)
def test_older_file_formats_keep_a_rewrite(name, tmp_path):
    model, x, _ = models.elu()
    fixed = rewrites.replace_ops(model, ["elu"], layers=["hidden"], stock=False)
    fixed.save(str(tmp_path / name))
    loaded = keras.models.load_model(str(tmp_path / name), compile=False)
    assert audit(loaded, x, target="metal").verdict == "clean"
    np.testing.assert_allclose(loaded(x), model(x), atol=1e-6)

"""`placement-audit check`, as a user runs it."""

import contextlib
import os
import pty
import re
import subprocess
import sys

import pytest

from placement_audit import Report
from tests.audit.models import ELU_OPS, ELU_TRANSFERS, X, culprits, keras, layers, line_with, regressor
from tests.requirements import keras_release
from tests.standin.mac import ThisMachine

pytestmark = pytest.mark.tensorflow

SCRIPT = """
import os, pathlib, platform, sys
os.environ["SET_BEFORE_THE_IMPORT"] = "1"
import numpy as np
import tensorflow as tf
from tensorflow import keras

gpus = tf.config.list_physical_devices("GPU")
tf.config.experimental.set_memory_growth(gpus[0], True)
print("noise on", platform.system(), sys.argv[1:])

def block(activation):
    return keras.layers.Dense(4, activation)  # the block

if __name__ == "__main__":
    x = np.zeros((64, 3, 2), "float32")
    model = keras.Sequential([keras.Input((3, 2)), keras.layers.LSTM(2), block(sys.argv[1]), keras.layers.Dense(1)])
    model(x), model.predict(x, verbose=0)
    model.compile("sgd", "mse")
    try:
        model.fit(x, np.zeros(64), 16, class_weight={0: 1.0})
    except Exception:
        pass
    pathlib.Path("trained").touch()
"""


def fresh_check(*arguments, cwd, **options):
    command = [sys.executable, "-m", "placement_audit", "check", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, **options)


def test_a_script_runs_as_on_the_target_to_its_end(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(SCRIPT)
    result = fresh_check("train.py", "--target", "metal", "--format", "json", "-v", "--", "elu", cwd=tmp_path)
    assert result.returncode == 1, result.stderr
    assert "noise on Darwin ['elu']" in result.stderr
    assert not re.search(r"absl::InitializeLog|^[IWE]0000 |: [IWE] ", result.stderr, re.MULTILINE)
    monkeypatch.chdir(tmp_path)  # the report's paths start there
    report = Report.from_json(result.stdout)
    (finding,) = report.fallbacks
    assert (finding.op_types, finding.source) == (ELU_OPS, line_with("the block", tmp_path / "train.py"))
    assert finding.bytes == ELU_TRANSFERS * 16 * 4 * 4  # at the script's batch size
    assert any(op.op.startswith("CudnnRNN") for op in report.op_records)
    assert [step.name.split()[0] for step in report.steps] == ["eager", "predict", "train"]
    assert report.judged and not (tmp_path / "trained").exists()


MODEL = """
import numpy as np, tensorflow as tf
def build(activation="tanh"):
    model = tf.keras.Sequential([tf.keras.Input([2]), tf.keras.layers.Dense(1, activation)])
    model.compile("sgd", "mse")
    return model
def with_data():
    return build("elu"), np.zeros((4, 2)), np.zeros(4)
def a_function():
    return tf.function(tf.nn.elu), tf.zeros([4])
def needs(argument): ...
def nothing(): ...
def batches():
    while True:
        yield np.zeros((4, 2)), np.zeros(4)
"""


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("suffix", "more", "status", "said"),
    [
        (":build", "", 0, "clean"),
        (":with_data", "", 1, "train step"),
        (":a_function", "", 1, "Elu"),
        (":model", "model = build('elu')", 1, "Elu"),
        ("", "build('elu').fit(batches())", 1, "Elu"),
        ("", "build('elu').train_on_batch(*next(batches()))", 1, "Elu"),
        ("", "tf.config.set_visible_devices([], 'GPU'); build('elu').fit(batches())", 1, "no-gpu"),
        (":absent", "", 2, "It has: build, with_data"),
        (":needs", "", 2, "must take no arguments"),
        (":nothing", "", 2, "returned nothing"),
        ("", "", 2, "never called fit"),
        ("", "raise SystemExit(3)", 2, "ran no step: the program exited with 3"),
        ("", "1 / 0", 2, "ZeroDivisionError at"),
        ("", "def (", 2, "not valid Python"),
    ],
)
def test_files(check, suffix, more, status, said):
    result = check(MODEL + more, subject=f"train.py{suffix}")
    assert (result.returncode, said in result.stdout + result.stderr) == (status, True), result.stderr
    assert status != 2 or len(result.stderr.strip().splitlines()) == 1


@pytest.mark.parametrize("suffix", ["", pytest.param(":with_data", marks=pytest.mark.thorough)])
@pytest.mark.thorough
def test_verifying_a_fix_trains_a_copy_which_is_not_taken_for_the_scripts_own_fit(check, tmp_path, suffix):
    source, subject = MODEL + ("" if suffix else "build('elu').fit(batches())"), f"train.py{suffix}"
    result = check(source, "--verify", subject=subject)
    assert (result.returncode, len(result.report.steps)) == (1, 0 if suffix else 1)
    (finding,) = result.report.fallbacks
    assert any((each.verified, each.effect) == (True, "same") for each in finding.suggestions)

    fixed = check(source, "--fix", "fixed.keras", subject=subject)
    assert (fixed.returncode, fixed.stderr.count("applied: ")) == (0, 1), fixed.stderr
    assert (tmp_path / "fixed.keras").exists()


@pytest.mark.once
def test_fix_takes_the_named_model_and_not_one_that_its_file_fits(check, tmp_path):
    source = MODEL + "wanted = tf.keras.Sequential([tf.keras.Input([2]), tf.keras.layers.Dense(1)], name='wanted')\n"
    result = check(source + "build().fit(batches())", "--fix", "fixed.keras", subject="train.py:wanted")
    assert '"wanted"' in result.report.subject


@pytest.mark.once
@pytest.mark.parametrize("subject", ["model.keras", "train.py"])
def test_observing_asks_the_real_machine_for_its_gpu(subject, check, tmp_path):
    from placement_audit.targets import live

    regressor(X, layers.Dense(2, "elu")).save(str(tmp_path / "model.keras"))
    report = check("import tensorflow as tf; tf.function(tf.nn.elu)(tf.ones(8))", "--observe", subject=subject).report
    assert any(finding.code == "no-gpu" for finding in report.findings) != live.has_gpu()


IMPORTS_US_FIRST = """\
import placement_audit.rewrites, numpy as np, tensorflow as tf
tf.keras.models.load_model("model.keras").fit(np.ones((4, 3)), np.ones((4, 2)), verbose=0)
"""


@pytest.mark.parametrize("subject", ["model.keras", "train.py"])
def test_a_new_process_audits_the_training_of_a_loaded_model(subject, tmp_path):
    """The shared server has imported TensorFlow beforehand, which hides what the order of imports does."""
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2, "elu")])
    model.compile("sgd", "mse")
    # On a Mac, Keras 2.13 and 2.14 cannot load a compiled .keras file themselves.
    saved = "model.h5" if subject == "train.py" and keras_release() < (2, 15) else "model.keras"
    model.save(str(tmp_path / saved))
    (tmp_path / "train.py").write_text(IMPORTS_US_FIRST.replace("model.keras", saved))
    result = ThisMachine().python(
        "-m", "placement_audit", "check", "--format=json", "--target=metal", subject, cwd=tmp_path
    )
    assert result.stdout, result.stderr
    assert culprits(Report.from_json(result.stdout).fallbacks) == [ELU_OPS]


def test_a_saved_model_with_a_custom_layer(check, tmp_path):
    (tmp_path / "my_smooth_layers.py").write_text(
        "import tensorflow as tf\nclass Smooth(tf.keras.layers.Layer):\n    def call(self, x): return tf.nn.elu(x)\n"
    )
    unregistered = type("Smooth", (layers.Layer,), {"call": lambda self, x: x, "__module__": "gone"})
    regressor(X, unregistered()).save(str(tmp_path / "model.keras"))
    assert check(None, subject="model.keras").returncode == 2
    report = check(None, "--import", "my_smooth_layers.py", subject="model.keras").report
    assert culprits(report.fallbacks) == [("Elu",)]


def test_fix_saves_a_fixed_model_and_never_overwrites_its_input(check, tmp_path):
    source, fixed = tmp_path / "model.keras", tmp_path / "fixed.keras"
    regressor(X, layers.Dense(2, "elu")).save(str(source))
    original = source.read_bytes()

    def status(subject, *arguments):
        return check(None, *arguments, subject=subject).returncode

    assert [status(source, "--fix", source), status(source, "--fix", fixed), status(fixed)] == [2, 0, 0]
    assert source.read_bytes() == original


@pytest.mark.once
@pytest.mark.jax
def test_keras_on_another_backend_is_refused(tmp_path):
    (tmp_path / "train.py").write_text(
        "import keras\nmodel = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])\nmodel.fit([[1.0]], [1.0])\n"
    )
    result = fresh_check("train.py", "--target", "metal", cwd=tmp_path, env={**os.environ, "KERAS_BACKEND": "jax"})
    assert (result.returncode, "KERAS_BACKEND=tensorflow" in result.stderr) == (2, True), result.stderr


@pytest.mark.once
def test_a_terminal_shows_progress_that_stays_out_of_the_report(tmp_path):
    (tmp_path / "train.py").write_text(MODEL)
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "placement_audit", "check", "train.py:build"]
    options = {"cwd": tmp_path, "env": {**os.environ, "TERM": "xterm"}}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, **options) as process:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):
            while piece := os.read(reader, 4096):
                shown += piece
        os.close(reader)
        assert process.stdout.read().splitlines()[-1].startswith(b"clean")
    assert b"Auditing" in shown

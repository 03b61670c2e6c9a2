import dataclasses
import runpy
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from placement_audit import AuditError, audit, enable_rewrites, rewrites
from placement_audit.fixes import line_edits
from placement_audit.report import advice
from placement_audit.rewrites import editor, proposal
from placement_audit.targets import resolve
from tests.conftest import keras_major
from tests.rewrites import models
from tests.rewrites.expected import EXPECTED, HAS_COUNTERPARTS, selection
from tests.rewrites.models import keras, layers

pytestmark = pytest.mark.tensorflow


def pasted(suggestion, model=None):
    namespace = {"model": model}
    exec(suggestion.snippet, namespace)
    return namespace


def of_the_model(found):
    """The suggestions of a finding or a report that are about the model, and not about how to run or to judge it."""
    return [s for s in found.suggestions if s.id not in (advice.LINE, "hide-gpu", "accept-negligible", "measure")]


def faults(report):
    return [finding for finding in report.findings if finding.severity == "error" or finding.code == "cpu-fallback"]


@pytest.mark.parametrize("name", selection(keras_major(), ["elu", "embedding"], ["cell", "float64"]))
def test_a_rewrite_of_the_model_fixes_its_finding_as_pasted(name):
    model, x, y = getattr(models, name)()
    finding = faults(audit(model, x, y, target="metal"))[0]
    suggestion = next(
        s for s in of_the_model(finding) if EXPECTED[name].title in s.title or len(EXPECTED[name].culprits) > 1
    )
    after = audit(pasted(suggestion, model)["model"], x, y, target="metal")
    assert (finding.code, finding.op_types) not in [(other.code, other.op_types) for other in after.findings]


def test_a_plain_audit_copies_nothing_and_claims_nothing(monkeypatch):
    copies = []
    monkeypatch.setattr(editor, "copy_model", lambda *args, **kwargs: copies.append(args))
    suggestions = audit(*models.elu(), target="metal").suggestions
    assert "equivalent-ops" in [s.id for s in suggestions]
    assert ({(s.verified, s.effect) for s in suggestions}, copies) == ({(False, "unknown")}, [])


@pytest.mark.keras2
def test_under_momentum_the_added_line_and_the_pinned_table_come_first_and_the_others_change_training():
    (conflict,) = audit(*models.embedding_with_momentum(), target="metal", verify=True).conflicts
    assert [(s.title, s.verified, s.effect) for s in of_the_model(conflict)] == [
        ("keep the table and its slots on the CPU", True, "same"),
        *[("use the non-legacy SGD, with the same settings", True, "changes-training")] * HAS_COUNTERPARTS,
        ("give the table a dense gradient", True, "changes-training"),
    ]
    first = conflict.suggestions[0]
    assert (first.id, first.verified, first.effect) == (advice.LINE, True, "same")
    assert "a gradient of 800 B" in conflict.suggestions[-1].detail


@pytest.mark.keras2
@pytest.mark.once
def test_the_counterpart_keeps_the_settings_and_what_else_was_compiled():
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 10, 0.5)
    model, x, y = models.embedding()
    optimizer = keras.optimizers.legacy.Adagrad(schedule, initial_accumulator_value=0.3, clipnorm=2.0)
    model.compile(optimizer, keras.losses.Huber(0.5), [keras.metrics.MeanAbsoluteError(name="off_by")])
    new = pasted(of_the_model(audit(model, x, y, target="metal"))[0], model)["model"]
    assert type(new.optimizer) is keras.optimizers.Adagrad
    config = new.optimizer.get_config()
    assert (config["initial_accumulator_value"], config["clipnorm"]) == (0.3, 2.0)
    assert config["learning_rate"]["config"] == schedule.get_config()
    assert new.test_on_batch(x, y, return_dict=True) == pytest.approx(model.test_on_batch(x, y, return_dict=True))


@pytest.mark.keras2
@pytest.mark.slow
def test_other_algorithms_are_offered_only_if_they_place():
    class OwnFtrl(keras.optimizers.legacy.Ftrl):
        pass

    model, x, y = models.sequential(models.VECTORS, optimizer=OwnFtrl())
    assert not of_the_model(audit(model, x, y, target="metal", verify=True))  # the added line keeps the algorithm
    with enable_rewrites(skip="optimizers"):
        suggestions = of_the_model(audit(model, x, y, target="metal", verify=True))
    assert len(suggestions) > 2
    for suggestion in suggestions:
        assert (suggestion.verified, suggestion.effect) == (True, "changes-training")
        fresh = models.sequential(models.VECTORS, optimizer=OwnFtrl())[0]
        assert audit(pasted(suggestion, fresh)["model"], x, y, target="metal").verdict == "clean"


@pytest.mark.once
def test_a_fallback_with_no_fix_is_to_be_measured_before_the_gpu_is_given_up():
    report = audit(
        *models.sequential(models.VECTORS, layers.Dense(4), layers.Activation(tf.math.digamma)), target="metal"
    )
    assert [finding.suggestions for finding in report.fallbacks] == [(advice.MEASURE,)]


@pytest.mark.once
def test_the_added_line_is_said_once_for_all_that_it_fixes():
    stack = layers.Dense(512, "relu"), layers.Dense(512, "elu"), layers.Dense(512, "selu"), layers.Dense(4)
    model, x, y = models.sequential(models.VECTORS, *stack)
    report = audit(model, x, y, target="metal")
    (line,) = [suggestion for suggestion in report.suggestions if "enable_rewrites()" in suggestion.snippet]
    assert "fixes 3 of these findings" in line.title
    assert [finding.suggestions[0] for finding in report.fallbacks] == [line, line]
    assert report.wrong_numbers[0].suggestions[0] == line
    assert line.title in str(report).splitlines()[2]
    assert str(report).count("placement_audit.enable_rewrites()") == 1
    assert advice.LINE not in [each.id for each in audit(model, x, y, target="metal", rewrite=True).suggestions]


@pytest.mark.once
def test_a_copy_says_which_references_go_stale():
    base = keras.Sequential([keras.Input((5,)), layers.Dense(5)], name="base")
    (suggestion,) = of_the_model(
        audit(*models.sequential(models.VECTORS, base, layers.Dense(4, "elu")), target="metal")
    )
    assert '`model` is now a copy. Layers, such as the inner model "base",' in suggestion.snippet


@pytest.mark.once
def test_moving_layers_out_names_every_one():
    stack = layers.Rescaling(1 / 255, name="scale"), layers.RandomRotation(0.1, name="turn"), layers.Conv2D(2, 3)
    suggestion = of_the_model(audit(*models.sequential(models.IMAGES, *stack), target="metal"))[0]
    assert 'These layers leave the model: "scale", "turn".' in suggestion.detail
    assert all(f"# {call}(" in suggestion.snippet for call in ("model.fit", "model.evaluate", "whole().save"))


@pytest.mark.keras2
@pytest.mark.once
def test_a_discriminator_that_was_frozen_after_compiling_still_trains():
    model, x, y = models.embedding(keras.optimizers.legacy.Adagrad(0.1))
    model.trainable = False
    suggestion = of_the_model(audit(model, x, y, target="metal", verify=True))[0]
    assert (suggestion.verified, suggestion.effect) == (True, "same")
    rewritten = pasted(suggestion, model)["model"]
    before = rewritten(x).numpy()
    rewritten.train_on_batch(x, y)
    assert not np.allclose(rewritten(x), before)


@pytest.mark.keras3
@pytest.mark.once
def test_a_plain_audit_says_that_a_dense_gradient_changes_rmsprop():
    (dense,) = of_the_model(audit(*models.embedding("rmsprop"), target="metal"))[:1]
    assert (dense.title, dense.effect) == ("give the table a dense gradient", "changes-training")
    assert dense.detail.startswith("It changes training: RMSprop squares")


@pytest.mark.once
def test_a_cast_from_float64_is_told_to_start_from_float32():
    offsets = tf.Variable(np.zeros((32, 32)), trainable=False)
    report = audit(lambda x: x + tf.cast(offsets, x.dtype), tf.ones((32, 32)), target="metal")
    assert "make it float32" in report.fallbacks[0].suggestions[0].title


EDITED_LINES = [
    ("x = layers.LSTM(4, unroll=True)(x)  # é", "x = layers.LSTM(4, unroll=False)(x)  # é", []),
    (
        "x = layers.MultiHeadAttention(2, 4)(x, x)",
        "x = layers.MultiHeadAttention(2, 4)(x, x, return_attention_scores=True)[0]",
        [pytest.mark.keras3],
    ),
    (
        "x = layers.BatchNormalization()(layers.Reshape((2, 5, 4, 2))(x))",
        "x = layers.BatchNormalization(fused=False)(layers.Reshape((2, 5, 4, 2))(x))",
        [pytest.mark.keras2],
    ),
]


@pytest.mark.once
@pytest.mark.parametrize(("line", "edited"), [pytest.param(*case, marks=marks) for *case, marks in EDITED_LINES])
def test_the_first_help_is_an_edit_of_the_users_own_line(line, edited, tmp_path):
    def built(name, text):
        (tmp_path / name).write_text(f"x = first = keras.Input((10, 8))\n{text}\n", encoding="utf-8")
        names = runpy.run_path(str(tmp_path / name), {"keras": keras, "layers": layers})
        return keras.Model(names["first"], names["x"])

    model = built("before.py", line)
    finding = audit(model, target="metal").findings[0]
    snippet = finding.suggestions[1 if finding.cause.kind == "defect" else 0].snippet  # a defect's first is the line
    assert snippet.startswith("# in place of") and snippet.splitlines()[-1] == edited
    after = built("after.py", snippet)
    after.set_weights(model.get_weights())
    assert audit(after, target="metal").verdict == "clean"
    np.testing.assert_allclose(after(models.SERIES), model(models.SERIES), atol=1e-5)


@pytest.mark.once
@pytest.mark.parametrize(
    ("line", "edited"),
    [
        ("é = LSTM(),", "é = LSTM(unroll=False),"),
        ("model.add(L.LSTM(4,))", "model.add(L.LSTM(4,unroll=False))"),
        ("[LSTM(1), LSTM(2)]", None),
        ("x = LSTM(", None),
        ("x = LSTM(4, **options)", None),
    ],
)
def test_a_line_is_edited_only_where_its_call_is_plain_to_see(line, edited):
    assert line_edits.with_arguments(line, "LSTM", {"unroll": "False"}, ["LSTM"]) == edited


@pytest.mark.parametrize(
    ("kind", "line", "edited"),
    [
        ("Bidirectional", "Bidirectional(GRU(4), name=f())", "Bidirectional(GRU(4, a=1), name=f())"),
        (
            "Bidirectional",
            "Bidirectional(layer=GRU(4), backward_layer=LSTM())",
            "Bidirectional(layer=GRU(4, a=1), backward_layer=LSTM(a=1))",
        ),
        ("Bidirectional", "Bidirectional(forward, backward_layer=GRU(4))", None),
        ("Encoder", "Encoder(GRU(4))", None),
    ],
)
def test_an_argument_goes_only_to_a_layer_that_takes_it(kind, line, edited):
    assert line_edits.with_arguments(line, kind, {"a": "1"}, ["LSTM", "GRU"]) == edited


@pytest.mark.once
@pytest.mark.keras3
@pytest.mark.parametrize(("name", "is_edited"), [("'attention'", True), ("{folder!r}[:0] + 'attention'", False)])
def test_a_loops_line_is_edited_once_and_one_that_names_the_folder_is_not(name, is_edited, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layer = f"layers.MultiHeadAttention(2, 4, name={name.format(folder=str(tmp_path))} + str(n))"
    (tmp_path / "a.py").write_text(f"x = first = keras.Input((10, 8))\nfor n in range(2):\n    x = {layer}(x, x)\n")
    names = runpy.run_path(str(tmp_path / "a.py"), {"keras": keras, "layers": layers})
    snippet = audit(keras.Model(names["first"], names["x"]), target="metal").fallbacks[0].suggestions[0].snippet
    edited = f"# in place of a.py:3\nx = {layer}(x, x, return_attention_scores=True)[0]"
    assert snippet == edited if is_edited else snippet.startswith("# where the layer is called")


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
@pytest.mark.parametrize("as_function", [False, True])
def test_a_layer_that_is_given_a_mask_is_not_sent_to_a_kernel_that_ignores_it(as_function):
    def offers_the_kernel(target, is_masked):
        series, mask = keras.Input((5, 4)), keras.Input((5,), dtype="bool")
        last = layers.GRU(4, unroll=True, dropout=0.5)(series, mask=mask if is_masked else None)
        model = keras.Model([series, mask], [last, layers.Identity()(mask)])
        subject = (lambda x: model(x, training=True)) if as_function else model
        report = audit(subject, [tf.ones((2, 5, 4)), tf.ones((2, 5), "bool")], target=target)
        return bool({"fused-rnn", "recurrent-layer"} & {each.id for each in report.suggestions})

    assert offers_the_kernel("metal", is_masked=False) and offers_the_kernel("cuda", is_masked=True)
    assert not offers_the_kernel("metal", is_masked=True)


@pytest.mark.once
def test_a_float64_variable_is_blamed_only_where_one_is_cast():
    def blames_a_variable(*subject):
        return "float32-variable" in [each.id for each in audit(*subject, target="metal").suggestions]

    table = tf.Variable(np.ones((64, 64)))
    assert blames_a_variable(tf.function(lambda x: x * tf.cast(table, "float32")), tf.ones((64, 64)))
    model = keras.Sequential([keras.Input((4,), dtype="float64"), layers.Dense(4, dtype="float64")])
    model.compile("sgd", "mse")
    assert not blames_a_variable(model)


@pytest.mark.once
def test_advice_is_not_given_where_it_cannot_help():
    def ids(model, op):
        (finding,) = (each for each in audit(model, target="metal").fallbacks if op in each.op_types)
        return [each.id for each in finding.suggestions]

    zooms_features = keras.Sequential([keras.Input((8, 8, 3)), layers.Conv2D(2, 2), layers.RandomZoom(0.1)])
    zooms_features.compile("sgd", "mse")
    assert advice.INTO_THE_PIPELINE.id not in ids(zooms_features, "ImageProjectiveTransformV3")
    scaled = keras.Sequential([keras.Input((2, 4)), layers.GRU(4, unroll=True)])
    scaled.compile(keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD()), "mse")
    assert "recurrent-layer" not in ids(scaled, "IsFinite")


@pytest.mark.once
def test_the_lookups_of_two_features_are_not_chained():
    class TwoFeatures(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.second = (layers.StringLookup(vocabulary=[word]) for word in ("ash", "red"))

        def call(self, x):
            return self.first(x["tree"]) + self.second(x["colour"])

    report = audit(TwoFeatures(), dict.fromkeys(("tree", "colour"), tf.constant(["ash"] * 4)), target="metal")
    assert [each.snippet for each in report.suggestions if each.id == advice.INTO_THE_PIPELINE.id] == [""]


@pytest.mark.once
def test_an_old_plugin_is_to_be_upgraded():
    report = audit(*models.sequential(models.VECTORS, layers.Dense(4, "gelu")), target="metal-0.1.1")
    (erf,) = [finding for finding in report.fallbacks if "Erf" in finding.op_types]
    assert [s.title for s in of_the_model(erf)] == [
        "upgrade tensorflow-metal to 0.2.0 or later, which has these kernels"
    ]


@pytest.mark.keras3
@pytest.mark.parametrize("step", ["train", "predict"])
def test_jit_compile_is_turned_off_where_keras_would_leave_it_on(step):
    intel_mac = dataclasses.replace(resolve("metal"), is_arm_mac=False)
    model, x, y = models.jit_compiled()
    suggestion, _ = audit(model, x, y, target=intel_mac, step=step, verify=True).suggestions
    assert (suggestion.title, suggestion.verified, suggestion.effect) == ("turn jit_compile off", True, "same")
    compiled = pasted(suggestion, model)["model"]
    assert compiled.jit_compile is False
    assert set(compiled.train_on_batch(x, y, return_dict=True)) == {"loss", "mae"}


@pytest.mark.once
def test_a_function_gets_a_decorator():
    def step(x):
        return tf.einsum("ab,cb->ac", x, x)

    x = tf.ones((64, 64))
    (suggestion,) = of_the_model(audit(tf.function(step), x, target="metal"))
    rewritten = pasted(suggestion)["rewritten"](step)
    assert audit(rewritten, x, target="metal").verdict == "clean"
    np.testing.assert_allclose(rewritten(x), step(x))


def augmented():
    augment = keras.Sequential([layers.RandomRotation(0.1), layers.RandomFlip()])
    return models.sequential(models.IMAGES, augment, layers.Conv2D(2, 3), metrics=["mae"])


def two_inputs():
    words, numbers = keras.Input((1,), dtype="string", name="words"), keras.Input((5,), name="numbers")
    ids = layers.StringLookup(vocabulary=["a", "b"], output_mode="one_hot")(words)
    model = keras.Model({"words": words, "numbers": numbers}, layers.Dense(1)(layers.Concatenate()([ids, numbers])))
    model.compile("sgd", "mse")
    return model, {"words": tf.constant([["a"], ["b"]] * 4), "numbers": models.VECTORS}, models.TARGETS


@pytest.mark.parametrize("make", [pytest.param(augmented, marks=pytest.mark.once), two_inputs])
def test_preprocessing_moves_into_the_pipeline(make):
    model, x, y = make()
    report = audit(model, x, y, target="metal")
    (suggestion,) = [suggestion for suggestion in report.suggestions if "tf.data" in suggestion.title]
    namespace = pasted(suggestion, model)
    rest, batches = namespace["model"], tf.data.Dataset.from_tensors((x, y))
    after = audit(rest, namespace["prepared"](batches), target="metal")
    assert (after.verdict, of_the_model(after)) == ("clean", [])
    loss = rest.evaluate(namespace["prepared"](batches, training=False), verbose=0)
    assert loss == pytest.approx(model.evaluate(batches, verbose=0), rel=1e-5)
    raw = tf.nest.map_structure(tf.convert_to_tensor, x)
    np.testing.assert_allclose(namespace["whole"]()(raw), model(raw), rtol=1e-5)


@pytest.mark.once
def test_a_subclassed_model_gets_its_preprocessing_as_a_function():
    class Augmenting(keras.Model):
        def __init__(self):
            super().__init__()
            self.rotate, self.dense = layers.RandomRotation(0.1), layers.Dense(1)

        def call(self, x, training=False):
            return self.dense(tf.reduce_mean(self.rotate(x, training=training), (1, 2)))

    model, x, y = models.compiled(Augmenting(), models.IMAGES)
    (suggestion,) = of_the_model(audit(model, x, y, target="metal"))
    images, _ = next(iter(pasted(suggestion, model)["prepared"](tf.data.Dataset.from_tensors((x, y)))))
    assert images.shape == x.shape
    assert not np.allclose(images, x)


@pytest.mark.once
def test_a_snippet_for_another_model_says_what_is_missing():
    with pytest.raises(AuditError, match='has no layer "dense_99"'):
        rewrites.replace_ops(models.elu()[0], ["elu"], layers=["dense_99"])


@pytest.mark.once
@pytest.mark.parametrize("name", ["plain", 'a", "b', "back\\", "line\nbreak", "é\U0001f600"])
def test_any_layer_name_stays_a_string_in_a_snippet(name):
    names = [name] * 40
    assert eval(proposal.call("list", proposal.literal(names))) == names


@pytest.mark.parametrize("number", [np.float64(0.5), np.float32(0.25), np.int64(3), float("inf"), -np.inf])
def test_any_number_is_written_so_that_it_needs_no_import(number):
    assert eval(proposal.literal([number]), {}) == [number]


@pytest.mark.parametrize(("rewrite", "kind"), [("fuse_recurrent", "GRU"), ("unfuse_recurrent", "RNN")])
def test_an_rnn_in_two_wrappers_is_rewritten_and_saved_so(rewrite, kind):
    wrapped = layers.TimeDistributed(layers.Bidirectional(layers.GRU(2, unroll=kind == "GRU")), name="wrapped")
    model = keras.Sequential([keras.Input((2, 3, 4)), wrapped])
    rewritten = getattr(rewrites, rewrite)(model, layers=["wrapped"])
    for each in (rewritten, keras.Sequential.from_config(rewritten.get_config())):
        rnn = each.get_layer("wrapped").layer.forward_layer
        assert (type(rnn).__name__, rnn.unroll) == (kind, False)
    np.testing.assert_allclose(rewritten(np.ones((1, 2, 3, 4))), model(np.ones((1, 2, 3, 4))), atol=1e-6)


def test_loss_scaling_is_fixed_by_training_in_float32():
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        (finding,) = audit(*models.sequential(models.VECTORS, layers.Dense(64)), target="metal").fallbacks
        assert finding.op_types == ("IsFinite",)
        pasted(of_the_model(finding)[0])
        assert audit(*models.sequential(models.VECTORS, layers.Dense(64)), target="metal").verdict == "clean"
    finally:
        keras.mixed_precision.set_global_policy("float32")


@pytest.mark.once
def test_advice_that_is_not_verified_does_without_the_planner():
    code = (
        "import sys, placement_audit.fixes.plan, placement_audit.fixes.eager_advice\n"
        "print([name for name in sys.modules if name in ('networkx', 'placement_audit.transforms.planner')])"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


@pytest.mark.parametrize(("dtype", "is_offered"), [("float32", True), ("mixed_float16", False)])
def test_a_16_bit_lstm_is_not_sent_to_the_kernel_that_is_reported_to_abort(dtype, is_offered):
    model = keras.Sequential([keras.Input((6, 4)), layers.LSTM(3, activation="relu", dtype=dtype)])
    titles = [each.title for finding in audit(model, target="metal").findings for each in finding.suggestions]
    assert titles and any("fused kernel" in title for title in titles) == is_offered

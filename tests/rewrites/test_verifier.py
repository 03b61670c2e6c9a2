"""Advice that only seems to work must not pass."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from placement_audit import audit, enable_rewrites, fix
from placement_audit.fixes.plan import proposals
from placement_audit.fixes.verifier import Verifier
from placement_audit.rewrites.proposal import Proposal, Situation
from placement_audit.targets import resolve
from tests.rewrites import models
from tests.rewrites.expected import HAS_COUNTERPARTS
from tests.rewrites.models import keras, layers

pytestmark = pytest.mark.tensorflow


def verifier_for(model, x, y):
    def reaudit(candidate):
        return audit(candidate, x, y, target="metal")

    return Verifier(Situation(model, (x, y), None, "train", resolve("metal"), reaudit))


def attempt(verifier, edit, **settings):
    models.EDITS[:] = [edit]
    snippet = "from tests.rewrites.models import EDITS\nEDITS[0](model)"
    return verifier.attempt(
        Proposal("a fix from a forum", snippet, verifier.report.fallbacks[:1] or verifier.report.conflicts, **settings)
    )


def with_activation(original, replacement):
    """The bias is not zero, as in any trained model, so no input brings the activation to exactly 0."""
    hidden = layers.Dense(6, original, bias_initializer=keras.initializers.Constant(0.3), name="hidden")
    verifier = verifier_for(*models.sequential(models.VECTORS, hidden))
    return attempt(verifier, lambda model: setattr(model.get_layer("hidden"), "activation", replacement))


def test_exp_minus_one_for_elu_is_rejected():
    trial = with_activation("elu", lambda x: tf.where(x < 0, tf.exp(tf.minimum(x, 0.0)) - 1, x))
    assert trial.rejection_reason == "it brings missing-kernel (Expm1)"


@pytest.mark.once
def test_an_unclamped_exponential_is_rejected():
    trial = with_activation("elu", lambda x: tf.where(x < 0, tf.tanh(x / 2) * (tf.exp(x) + 1), x))
    assert "gradients are not finite" in trial.rejection_reason
    assert trial.rejection_reason.endswith("at 100")


def test_the_softplus_whose_gradient_is_wrong_at_zero_is_rejected():
    trial = with_activation("softplus", lambda x: tf.nn.relu(x) + tf.math.log1p(tf.exp(-tf.abs(x))))
    assert trial.rejection_reason == "it is not equivalent: the activation's gradients differ by up to 0.5 at 0"


@pytest.mark.once
def test_the_softplus_that_overflows_is_rejected():
    assert "not equivalent" in with_activation("softplus", lambda x: tf.math.log(1 + tf.exp(x))).rejection_reason


@pytest.mark.once
def test_a_true_fix_passes_the_same_test():
    trial = with_activation("softplus", models.softplus)
    assert (trial.rejection_reason, trial.effect) == ("", "same")


@pytest.mark.parametrize("weight", [0.1, 0.15, 0.6])
def test_a_true_fix_passes_where_every_unit_saturates(weight):
    only = layers.Dense(1, "elu", kernel_initializer=keras.initializers.Constant(weight))
    model = keras.Sequential([keras.Input([1]), only])
    model.compile("sgd", "mse")
    assert [done.effect for done in fix(model, target="metal").applied] == ["same"]


def test_a_custom_train_step_gets_its_batch_as_fit_would_give_it():
    class Unpacking(keras.Sequential):
        def train_step(self, data):
            x, y = data
            return super().train_step((x, y))

    model = Unpacking([keras.Input([2]), layers.Dense(2, "elu")])
    model.compile("sgd", "mse")
    assert [done.effect for done in fix(model, target="metal").applied] == ["same"]


@pytest.mark.once
@pytest.mark.parametrize(
    ("slip", "reason"),
    [
        ("kernel = model.layers[0].kernel; kernel.assign(kernel * 1.001)", "outputs differ"),
        ("model.compile('adam', 'mae')", "the losses of `evaluate` differ"),
        ("model.layers[-1].trainable = False", "other weights are frozen"),
        ("model.layers[0].get_config = dict", "it cannot be saved and loaded"),
    ],
)
def test_a_slip_in_the_snippets_own_text_is_rejected(slip, reason):
    verifier = verifier_for(*models.elu())
    rewrite = proposals(verifier.case, [])[0]
    trial = verifier.attempt(dataclasses.replace(rewrite, snippet=f"{rewrite.snippet}\n{slip}"))
    assert trial.rejection_reason.startswith(f"it is not equivalent: {reason}")


@pytest.mark.keras2
@pytest.mark.parametrize("read", [tf.convert_to_tensor, tf.identity])
def test_converting_the_table_to_a_tensor_is_rejected(read):
    def edit(model):
        table = model.get_layer("table")
        table.call = lambda ids: tf.gather(read(table.embeddings), ids)

    verifier = verifier_for(*models.embedding(keras.optimizers.legacy.Adagrad()))
    assert attempt(verifier, edit).rejection_reason == "the finding remains"


@pytest.mark.keras2
@pytest.mark.parametrize(("optimizer", "effect"), [("Adagrad", "same"), ("SGD", "changes-training")])
def test_dense_gradients_are_the_same_only_without_momentum(optimizer, effect):
    """The rewrite is not told about momentum here: the four steps alone must find the difference."""

    def edit(model):
        table = model.get_layer("table")
        table.call = lambda ids: tf.gather(table.embeddings * 1.0, ids)

    settings = {"momentum": 0.9} if optimizer == "SGD" else {}
    verifier = verifier_for(*models.embedding(getattr(keras.optimizers.legacy, optimizer)(0.1, **settings)))
    trial = attempt(verifier, edit, keeps_update=False)
    assert (trial.rejection_reason, trial.effect) == ("", effect)


@pytest.mark.keras2
@pytest.mark.once
def test_steps_that_move_nothing_vouch_for_no_optimizer():
    warm_up = keras.optimizers.schedules.PiecewiseConstantDecay([100], [0.0, 0.1])
    verifier = verifier_for(*models.embedding(keras.optimizers.legacy.Adagrad(warm_up)))
    suggestion = verifier.attempt(proposals(verifier.case, [])[0]).suggestion()
    assert (suggestion.verified, suggestion.effect) == (False, "unknown")
    assert "do not move the weights" in suggestion.detail


OUTSIDE = layers.BatchNormalization()


class UsesGlobal(keras.Model):
    def __init__(self):
        super().__init__()
        self.norm, self.dense = OUTSIDE, layers.Dense(1, "elu")

    def call(self, x, training=False):
        return self.dense(OUTSIDE(x, training=training))


@pytest.mark.once
def test_a_copy_that_would_train_the_original_is_never_run():
    model, x, y = models.compiled(UsesGlobal(), models.VECTORS)
    before = model.get_weights()
    result = fix(model, x, y, target="metal")
    np.testing.assert_equal(model.get_weights(), before)
    assert not result.applied
    assert "still uses the original's state" in result.unfixed[0].reason


@pytest.mark.keras3
@pytest.mark.once
def test_the_fused_kernel_is_not_offered_for_left_padding():
    x = models.TOKENS.copy()
    x[:, 0] = 0
    model, x, y = models.sequential(x, layers.Embedding(50, 4, mask_zero=True), layers.GRU(4, use_cudnn=False))
    assert not any("fused kernel with" in each.title for each in audit(model, x, y, target="metal").suggestions)
    with enable_rewrites(only="ignored-mask"):  # without it, the fused kernel would ignore the mask
        result = fix(model, x, y, target="metal", allow_changes=True)
    assert not result.applied
    assert "not padded on the right" in result.unfixed[0].reason


LOSS_TRACKER = keras.metrics.Mean()
OUTSIDE_OPTIMIZER = keras.optimizers.SGD()


class Autoencoder(keras.Model):
    """Has no `call`, and tracks its loss in a global, as Keras's guides do."""

    def __init__(self):
        super().__init__()
        self.coder = keras.Sequential([keras.Input((5,)), layers.Dense(5, "softplus")])

    def gradients(self, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self.coder(x + tf.random.normal(tf.shape(x))) - x) ** 2)
        return loss, zip(tape.gradient(loss, self.trainable_weights), self.trainable_weights, strict=True)

    def train_step(self, data):
        loss, gradients = self.gradients(tf.nest.flatten(data)[0])
        self.optimizer.apply_gradients(gradients)
        LOSS_TRACKER.update_state(loss)
        return {"loss": LOSS_TRACKER.result()}


class AutoencoderWithGlobalOptimizer(Autoencoder):
    def train_step(self, data):
        loss, gradients = self.gradients(tf.nest.flatten(data)[0])
        OUTSIDE_OPTIMIZER.apply_gradients(gradients)
        return {"loss": loss}


def apply_outside(gradients):
    OUTSIDE_OPTIMIZER.apply_gradients(gradients)


class AutoencoderWithHelpers(Autoencoder):
    def update(self, gradients):
        apply_outside(gradients)

    def train_step(self, data):
        loss, gradients = self.gradients(tf.nest.flatten(data)[0])
        self.update(gradients)
        return {"loss": loss}


coder = optimizer = OUTSIDE_OPTIMIZER  # globals that only share their names with attributes of the model


@pytest.mark.once
@pytest.mark.parametrize(
    ("cls", "effects"), [(Autoencoder, ["same"]), (AutoencoderWithGlobalOptimizer, []), (AutoencoderWithHelpers, [])]
)
def test_a_custom_train_step_leaves_its_globals_as_they_were(cls, effects):
    model = cls()
    model.compile("adam")
    result = fix(model, models.VECTORS, target="metal")
    assert [done.effect for done in result.applied] == effects
    assert effects or "`OUTSIDE_OPTIMIZER`" in result.unfixed[0].reason
    assert (float(LOSS_TRACKER.count.numpy()), int(OUTSIDE_OPTIMIZER.iterations.numpy())) == (0, 0)


@pytest.mark.keras2
@pytest.mark.skipif(not HAS_COUNTERPARTS, reason="Keras swaps the optimizer for its legacy counterpart")
def test_a_defect_that_is_certain_to_abort_is_neither_brought_in_nor_passed_over():
    verifier = verifier_for(*models.embedding(keras.optimizers.legacy.RMSprop(momentum=0.9)))
    assert "counterpart-optimizer" not in [each.id for each in proposals(verifier.case, [])]
    counterpart = keras.optimizers.RMSprop(momentum=0.9, jit_compile=False)
    trial = attempt(verifier, lambda model: model.compile(counterpart, model.loss))
    assert trial.rejection_reason == "it brings known-defect (ResourceApplyRMSProp)"

    result = fix(*models.embedding(keras.optimizers.RMSprop(momentum=0.9, jit_compile=False)), target="metal")
    assert "known-defect" in [finding.code for finding, _ in result.unfixed]


@pytest.mark.once
def test_wrong_numbers_in_one_layer_do_not_excuse_them_in_another():
    stack = layers.Dense(6, "relu"), layers.Dense(6, "elu", name="hidden")
    verifier = verifier_for(*models.sequential(models.VECTORS, *stack))
    assert verifier.report.wrong_numbers
    trial = attempt(verifier, lambda model: setattr(model.get_layer("hidden"), "activation", tf.nn.relu))
    assert trial.rejection_reason.startswith("it brings known-defect")

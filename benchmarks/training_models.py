"""The models of `training.py`, at the sizes that people train. They build on either Keras.

Each function returns a compiled model, its inputs and its targets, and is given the number of rows to make.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

keras, layers = tf.keras, tf.keras.layers
KERAS_3 = hasattr(keras, "ops")
Built = tuple[Any, Any, Any]
Builder = Callable[[int], Built]
MODELS: dict[str, tuple[Builder, int]] = {}


def straight(batch: int) -> Callable[[Builder], Builder]:
    """Register a model without loops, and its batch size."""
    return lambda build: MODELS.setdefault(build.__name__, (build, batch))[0]


looping = straight  # `training.py` reads which name was used


def floats(*shape: int) -> Any:
    return np.random.default_rng(shape).random(shape, dtype="float32")


def integers(limit: int, *shape: int) -> Any:
    return np.random.default_rng((limit, *shape)).integers(0, limit, shape, dtype="int32")


def padded_tokens(limit: int, rows: int, length: int) -> Any:
    lengths = length // 2 + integers(length // 2 + 1, rows, 1)
    return np.where(np.arange(length) < lengths, 1 + integers(limit - 1, rows, length), 0).astype("int32")


def optimizer(name: str, **options: Any) -> Any:
    """On a Mac, Keras 2 itself falls back on the legacy optimizers."""
    module = keras.optimizers if KERAS_3 else keras.optimizers.legacy
    return getattr(module if hasattr(module, name) else keras.optimizers, name)(**options)


class Apply(layers.Layer):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        super().__init__()
        self.function = function

    def call(self, x: Any) -> Any:
        return self.function(x)


def chain(x: Any, *steps: Callable[[Any], Any]) -> Any:
    for step in steps:
        x = step(x)
    return x


def compiled(x: Any, y: Any, steps: list[Any], loss: Any, using: Any = "adam", metrics: Any = None) -> Built:
    inputs = keras.Input(x.shape[1:], dtype=str(x.dtype))
    model = keras.Model(inputs, chain(inputs, *steps))
    model.compile(optimizer=using, loss=loss, metrics=metrics)
    return model, x, y


def classifier(x: Any, *steps: Any, classes: int = 10, using: Any = "adam") -> Built:
    head = layers.Dense(classes, "softmax", dtype="float32")
    return compiled(
        x, integers(classes, len(x)), [*steps, head], "sparse_categorical_crossentropy", using, ["accuracy"]
    )


def binary(x: Any, *steps: Any, using: Any = "adam") -> Built:
    y = integers(2, len(x), 1).astype("float32")
    return compiled(x, y, [*steps, layers.Dense(1, "sigmoid")], "binary_crossentropy", using, ["accuracy"])


def conv(filters: int, activation: str | None = "relu", strides: int = 1) -> Any:
    return layers.Conv2D(filters, 3, strides, "same", activation=activation)


def conv_blocks(*widths: int, normalized: bool = False) -> list[Any]:
    def block(width: int) -> list[Any]:
        return [conv(width, None), layers.BatchNormalization(), layers.ReLU()] if normalized else [conv(width)]

    return [layer for width in widths for layer in (*block(width), layers.MaxPool2D())]


def transformer_block(x: Any, causal: bool = False, activation: str = "relu") -> Any:
    width = x.shape[-1]
    attended = layers.MultiHeadAttention(2, width // 2)(x, x, use_causal_mask=causal)
    x = layers.LayerNormalization()(x + layers.Dropout(0.1)(attended))
    hidden = chain(x, layers.Dense(2 * width, activation), layers.Dense(width), layers.Dropout(0.1))
    return layers.LayerNormalization()(x + hidden)


class Positions(layers.Layer):
    def build(self, shape: Any) -> None:
        self.table = layers.Embedding(shape[1], shape[2])
        self.table.build((None,))

    def call(self, x: Any) -> Any:
        return x + self.table(tf.range(tf.shape(x)[1]))


class Trainer(keras.Model):
    """Trains each network on its own loss. `losses` takes a batch, and returns one for each network."""

    def __init__(self, networks: list[Any], losses: Callable[[Any], list[Any]]) -> None:
        super().__init__()
        self.networks, self.losses_of = networks, losses
        self.optimizers = [optimizer("Adam", learning_rate=2e-4, beta_1=0.5) for _ in networks]
        self.compile()

    def call(self, x: Any) -> Any:
        return x

    def train_step(self, data: Any) -> dict[str, Any]:
        with tf.GradientTape(persistent=True) as tape:
            losses = self.losses_of(data)
        for network, each, loss in zip(self.networks, self.optimizers, losses, strict=True):
            weights = network.trainable_weights
            each.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return {"loss": sum(tf.abs(loss) for loss in losses)}


def digit_decoder(latent: int) -> Any:
    widen = [layers.Conv2DTranspose(width, 3, 2, "same", activation="relu") for width in (32, 16)]
    body = [layers.Dense(7 * 7 * 32, "relu"), layers.Reshape((7, 7, 32)), *widen, conv(1, "sigmoid")]
    return keras.Sequential([keras.Input((latent,)), *body])


def digit_encoder(outputs: int) -> Any:
    body = [layer for width in (32, 64) for layer in (conv(width, None, 2), layers.LeakyReLU(0.2))]
    return keras.Sequential([keras.Input((28, 28, 1)), *body, layers.Flatten(), layers.Dense(outputs)])


@straight(batch=32)
def mlp(rows: int) -> Built:
    return classifier(floats(rows, 28, 28), layers.Flatten(), layers.Dense(128, "relu"), layers.Dropout(0.2))


@straight(batch=256)
def wide_mlp(rows: int) -> Built:
    using = optimizer("SGD", momentum=0.9, nesterov=True)
    return classifier(floats(rows, 784), *(layers.Dense(1024, "relu") for _ in range(3)), using=using)


@straight(batch=128)
def tabular_batch_norm(rows: int) -> Built:
    blocks = [
        (layers.Dense(width, "elu"), layers.BatchNormalization(), layers.Dropout(0.3)) for width in (256, 128, 64)
    ]
    return binary(floats(rows, 40), *(layer for block in blocks for layer in block))


@straight(batch=64)
def selu_regression(rows: int) -> Built:
    steps = [*(layers.Dense(100, "selu") for _ in range(5)), layers.Dense(1, "softplus")]
    return compiled(floats(rows, 8), floats(rows, 1), steps, "huber", optimizer("Nadam"), ["mae"])


@straight(batch=256)
def dense_autoencoder(rows: int) -> Built:
    x, steps = floats(rows, 784), [layers.Dense(width, "relu") for width in (128, 64, 32, 64, 128)]
    return compiled(x, x, [*steps, layers.Dense(784, "sigmoid")], "binary_crossentropy", optimizer("Adadelta"))


@straight(batch=256)
def siren(rows: int) -> Built:
    steps = [layer for _ in range(4) for layer in (layers.Dense(256), Apply(tf.sin))]
    return compiled(floats(rows, 2), floats(rows, 3), [*steps, layers.Dense(3)], "mse")


@straight(batch=64)
def small_cnn(rows: int) -> Built:
    steps = [*conv_blocks(32, 64), layers.Flatten(), layers.Dropout(0.5)]
    return classifier(floats(rows, 32, 32, 3), *steps, using="rmsprop")


@straight(batch=64)
def batch_norm_cnn(rows: int) -> Built:
    steps = [*conv_blocks(32, 64, 128, normalized=True), layers.Flatten(), layers.Dense(128, "relu")]
    return classifier(floats(rows, 32, 32, 3), *steps)


@straight(batch=32)
def augmented_cnn(rows: int) -> Built:
    augment = [layers.RandomFlip("horizontal"), layers.RandomRotation(0.1), layers.RandomZoom(0.1)]
    return classifier(floats(rows, 64, 64, 3), *augment, *conv_blocks(16, 32, 64), layers.Flatten())


@straight(batch=32)
def photo_cnn(rows: int) -> Built:
    steps = [layers.Rescaling(1 / 255), conv(16, strides=2), *conv_blocks(16, 32, 32), layers.Flatten()]
    return classifier(255 * floats(rows, 224, 224, 3), *steps, layers.Dense(64, "relu"))


@straight(batch=32)
def resnet50(rows: int) -> Built:
    base = keras.applications.ResNet50(weights=None, include_top=False, input_shape=(32, 32, 3), pooling="avg")
    return classifier(floats(rows, 32, 32, 3), base, classes=100, using=optimizer("Adam", learning_rate=1e-5))


@straight(batch=32)
def mobilenet(rows: int) -> Built:
    base = keras.applications.MobileNet((64, 64, 3), 0.5, weights=None, include_top=False, pooling="avg")
    return classifier(floats(rows, 64, 64, 3), base, using=optimizer("RMSprop", learning_rate=1e-5))


@straight(batch=32)
def frozen_mobilenet(rows: int) -> Built:
    base = keras.applications.MobileNet((96, 96, 3), 0.5, weights=None, include_top=False, pooling="avg")
    base.trainable = False
    return classifier(floats(rows, 96, 96, 3), base, layers.Dropout(0.2))


@straight(batch=64)
def residual_cnn_with_schedule(rows: int) -> Built:
    def block(x: Any) -> Any:
        inner = conv(32, None), layers.BatchNormalization(), layers.ReLU(), conv(32, None), layers.BatchNormalization()
        return layers.ReLU()(x + chain(x, *inner))

    using = optimizer("SGD", learning_rate=keras.optimizers.schedules.CosineDecay(0.01, 1000), momentum=0.9)
    steps = [conv(32, strides=2), block, block, block, layers.GlobalAveragePooling2D()]
    return classifier(floats(rows, 32, 32, 3), *steps, using=using)


@straight(batch=32)
def separable_cnn(rows: int) -> Built:
    def block(width: int) -> list[Any]:
        return [layers.SeparableConv2D(width, 3, 2, "same"), layers.BatchNormalization(), layers.Activation("swish")]

    steps = [conv(32, strides=2), *block(64), *block(128), *block(256), layers.GlobalAveragePooling2D()]
    return classifier(floats(rows, 96, 96, 3), *steps, using=optimizer("Adamax"))


@straight(batch=32)
def unet(rows: int) -> Built:
    def level(x: Any, widths: tuple[int, ...] = (8, 16, 32)) -> Any:
        x = chain(x, conv(widths[0], None), layers.BatchNormalization(), layers.ReLU())
        if len(widths) == 1:
            return x
        below = layers.UpSampling2D()(level(layers.MaxPool2D()(x), widths[1:]))
        return chain(
            [x, below], layers.Concatenate(), conv(widths[0], None), layers.BatchNormalization(), layers.ReLU()
        )

    steps = [level, layers.Conv2D(3, 1, activation="softmax")]
    return compiled(floats(rows, 64, 64, 3), integers(3, rows, 64, 64), steps, "sparse_categorical_crossentropy")


@straight(batch=32)
def super_resolution(rows: int) -> Built:
    steps = [conv(32), conv(16), layers.UpSampling2D(interpolation="bilinear"), conv(3, None)]
    return compiled(floats(rows, 32, 32, 3), floats(rows, 64, 64, 3), steps, "mae")


@straight(batch=32)
def volume_cnn(rows: int) -> Built:
    blocks = [
        (layers.Conv3D(n, 3, activation="relu"), layers.MaxPool3D(), layers.BatchNormalization()) for n in (8, 16)
    ]
    steps = [*(layer for block in blocks for layer in block), layers.GlobalAveragePooling3D()]
    return binary(floats(rows, 16, 32, 32, 1), *steps)


@straight(batch=64)
def signal_cnn(rows: int) -> Built:
    blocks = [(layers.Conv1D(64, 3, padding="same"), layers.BatchNormalization(), layers.ReLU()) for _ in range(3)]
    steps = [*(layer for block in blocks for layer in block), layers.GlobalAveragePooling1D()]
    return classifier(floats(rows, 500, 1), *steps, using=optimizer("Adam", amsgrad=True))


@straight(batch=32)
def text_cnn(rows: int) -> Built:
    steps = [layers.Embedding(20000, 64), layers.Dropout(0.5), layers.Conv1D(128, 7, 3, activation="relu")]
    return binary(integers(20000, rows, 500), *steps, layers.GlobalMaxPool1D(), layers.Dense(128, "relu"))


@straight(batch=128)
def bag_of_embeddings(rows: int) -> Built:
    steps = [layers.Embedding(10000, 16, mask_zero=True), layers.GlobalAveragePooling1D(), layers.Dense(16, "relu")]
    return binary(padded_tokens(10000, rows, 250), *steps)


@straight(batch=256)
def recommender(rows: int) -> Built:
    def towers(pairs: Any) -> Any:
        return layers.Concatenate()([layers.Embedding(10000, 32)(pairs[:, column]) for column in range(2)])

    steps = [towers, layers.Dense(128, "relu"), layers.Dense(64, "relu"), layers.Dense(1)]
    return compiled(integers(10000, rows, 2), floats(rows, 1), steps, "mse", keras.optimizers.Adagrad(0.1))


@straight(batch=32)
def transformer(rows: int) -> Built:
    steps = [layers.Embedding(20000, 32), Positions(), transformer_block, transformer_block]
    return classifier(integers(20000, rows, 200), *steps, layers.GlobalAveragePooling1D(), classes=2)


@straight(batch=32)
def language_model(rows: int) -> Built:
    blocks = [lambda x: transformer_block(x, causal=True, activation="gelu")] * 2
    steps = [layers.Embedding(1000, 64), Positions(), *blocks, layers.Dense(1000)]
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    using = optimizer("AdamW", weight_decay=0.01, global_clipnorm=1.0, **({} if KERAS_3 else {"jit_compile": False}))
    return compiled(integers(1000, rows, 100), integers(999, rows, 100), steps, loss, using)


@straight(batch=64)
def vision_transformer(rows: int) -> Built:
    blocks = [lambda x: transformer_block(x, activation="gelu")] * 3
    steps = [layers.Conv2D(64, 4, 4), layers.Reshape((64, 64)), Positions(), *blocks, layers.GlobalAveragePooling1D()]
    return classifier(floats(rows, 32, 32, 3), *steps, using=optimizer("Adam", clipnorm=1.0))


@straight(batch=64)
def gan(rows: int) -> Built:
    make, judge = digit_decoder(64), digit_encoder(1)
    entropy = keras.losses.BinaryCrossentropy(from_logits=True)

    def losses(data: Any) -> list[Any]:
        real, fake = judge(data[0]), judge(make(data[1]))
        return [entropy(tf.ones_like(fake), fake), entropy(tf.ones_like(real), real) + entropy(0 * fake, fake)]

    return Trainer([make, judge], losses), floats(rows, 28, 28, 1), floats(rows, 64)


@straight(batch=128)
def vae(rows: int) -> Built:
    encode, decode = digit_encoder(16), digit_decoder(8)

    def losses(data: Any) -> list[Any]:
        mean, log_variance = tf.split(encode(data[0]), 2, axis=1)
        sample = mean + tf.exp(log_variance / 2) * tf.random.stateless_normal(tf.shape(mean), (1, 2))
        error = tf.reduce_sum(keras.losses.binary_crossentropy(data[0], decode(sample)), (1, 2))
        divergence = tf.reduce_sum(tf.square(mean) + tf.exp(log_variance) - 1 - log_variance, 1) / 2
        return [tf.reduce_mean(error + divergence)] * 2

    return Trainer([encode, decode], losses), floats(rows, 28, 28, 1), floats(rows, 1)


@straight(batch=32)
def mixed_precision_cnn(rows: int) -> Built:
    keras.mixed_precision.set_global_policy("mixed_float16")
    return classifier(floats(rows, 32, 32, 3), *conv_blocks(8, 16, normalized=True), layers.Flatten())


@straight(batch=32)
def lstm(rows: int) -> Built:
    """The plugin's fused kernel has no loop."""
    return binary(integers(10000, rows, 100), layers.Embedding(10000, 32), layers.LSTM(32))


@looping(batch=32)
def simple_rnn(rows: int) -> Built:
    return compiled(floats(rows, 100, 8), floats(rows, 1), [layers.SimpleRNN(64), layers.Dense(1)], "mse")


@looping(batch=32)
def recurrent_dropout_lstm(rows: int) -> Built:
    recurrent = layers.LSTM(64, dropout=0.2, recurrent_dropout=0.2)
    return binary(integers(10000, rows, 100), layers.Embedding(10000, 32), recurrent)


@looping(batch=64)
def relu_lstm_forecast(rows: int) -> Built:
    return compiled(floats(rows, 100, 4), floats(rows, 1), [layers.LSTM(50, "relu"), layers.Dense(1)], "mse")


@looping(batch=32)
def masked_gru(rows: int) -> Built:
    steps = [layers.Embedding(10000, 32, mask_zero=True), layers.GRU(32)]
    return binary(padded_tokens(10000, rows, 100), *steps, using="rmsprop")


@looping(batch=32)
def masked_bidirectional_lstm(rows: int) -> Built:
    steps = [layers.Embedding(10000, 32, mask_zero=True), layers.Bidirectional(layers.LSTM(32))]
    return binary(padded_tokens(10000, rows, 100), *steps)


@looping(batch=32)
def conv_lstm(rows: int) -> Built:
    steps = [layers.ConvLSTM2D(8, 3, padding="same"), layers.BatchNormalization(), conv(1, "sigmoid")]
    return compiled(floats(rows, 8, 32, 32, 1), floats(rows, 32, 32, 1), steps, "binary_crossentropy")


@looping(batch=32)
def ctc(rows: int) -> Built:
    def loss(labels: Any, logits: Any) -> Any:
        lengths = (tf.fill(tf.shape(labels)[:1], length) for length in (10, 100))
        return tf.nn.ctc_loss(tf.cast(labels, "int32"), logits, *lengths, logits_time_major=False)

    steps = [layers.Conv1D(64, 5, padding="same", activation="relu"), layers.Dense(30)]
    return compiled(floats(rows, 100, 40), 1 + integers(29, rows, 10), steps, loss)


@looping(32)
def lstm_autoencoder(rows: int) -> Built:
    x = floats(rows, 100, 4)
    decoder = layers.RepeatVector(100), layers.LSTM(64, return_sequences=True), layers.TimeDistributed(layers.Dense(4))
    return compiled(x, x, [layers.LSTM(64, activation="relu"), *decoder], "mse")

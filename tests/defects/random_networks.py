"""Seeded networks with everyday layers around their Dense layers, where Grappler decides what the plugin fuses."""

import random

import numpy as np

from tests.standin.zoo.parts import IMAGES, LABELS, PADDED, ROWS, SERIES, keras, layers, tf

STEMS = (
    (ROWS, lambda: []),
    (ROWS, lambda: [layers.Rescaling(0.5)]),
    (SERIES, lambda: [layers.Flatten()]),
    (SERIES, lambda: [layers.TimeDistributed(layers.Dense(4, "relu")), layers.GlobalMaxPooling1D()]),
    (SERIES, lambda: [layers.Dense(4, "relu"), layers.Flatten()]),
    (SERIES, lambda: [layers.Conv1D(4, 3, activation="relu"), layers.GlobalAveragePooling1D()]),
    (IMAGES, lambda: [layers.Conv2D(2, 3, activation="relu"), layers.MaxPooling2D(), layers.Flatten()]),
    (PADDED, lambda: [layers.Embedding(100, 4, mask_zero=True), layers.GlobalAveragePooling1D()]),
)


def _regularized(x):
    return layers.Dense(6, "relu", kernel_regularizer="l2", activity_regularizer="l1")(x)


BLOCKS = (
    lambda x: layers.Dense(6, "relu")(x),
    lambda x: layers.Dense(6, "relu")(x),
    lambda x: layers.Dense(6)(x),
    lambda x: layers.Dense(6)(x),
    lambda x: layers.Dense(6, "relu", trainable=False)(x),
    lambda x: layers.Dense(1, "relu")(x),
    _regularized,
    lambda x: layers.ReLU()(x),
    lambda x: layers.Activation("relu")(x),
    lambda x: layers.Activation("linear")(x),
    lambda x: layers.Flatten()(x),
    lambda x: layers.Reshape((x.shape[-1],))(x),
    lambda x: layers.Flatten()(layers.Reshape((x.shape[-1], 1))(x)),
    lambda x: layers.Dropout(0.3)(x),
    lambda x: layers.Dropout(0.0)(x),
    lambda x: layers.GaussianNoise(0.1)(x),
    lambda x: layers.BatchNormalization()(x),
    lambda x: layers.LayerNormalization()(x),
    lambda x: layers.Rescaling(1.0)(x),
    lambda x: layers.Lambda(tf.stop_gradient)(layers.Dense(6, "relu")(x)),
    lambda x: layers.Add()([x, layers.Dense(x.shape[-1], "relu")(x)]),
    lambda x: layers.Multiply()([x, layers.Dense(x.shape[-1], "sigmoid")(x)]),
    lambda x: layers.Concatenate()([layers.Dense(3, "relu")(x), layers.Dense(3)(x)]),
    lambda x: keras.Sequential([layers.Dense(6), layers.ReLU()])(x),
)
HEADS = (
    (4, "softmax", "sparse_categorical_crossentropy", LABELS),
    (4, "softmax", "categorical_crossentropy", np.eye(4, dtype="float32")[LABELS]),
    (1, "sigmoid", "binary_crossentropy", (LABELS % 2).astype("float32")),
    (1, "relu", "mse", LABELS.astype("float32")),
    (6, "relu", "huber", ROWS),
    (6, None, "mae", ROWS),
)


def network(seed):
    draw = random.Random(seed)
    x, stem = draw.choice(STEMS)
    rows = draw.choice((8, 40))  # the second ends in a smaller batch, so the batch's size is unknown
    hidden = inputs = keras.Input(x.shape[1:], dtype=x.dtype.name)
    for block in (*stem(), *draw.choices(BLOCKS, k=draw.randint(2, 6))):
        hidden = block(hidden)
    width, activation, loss, y = draw.choice(HEADS)
    model = keras.Model(inputs, layers.Dense(width, activation)(hidden))
    model.compile(draw.choice(("sgd", "adam")), loss, metrics=draw.choice(([], ["accuracy"])))
    return model, np.resize(x, (rows, *x.shape[1:])), np.resize(y, (rows, *y.shape[1:]))

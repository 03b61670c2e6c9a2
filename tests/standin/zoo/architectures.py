"""Dense, convolutional and attention models."""

import functools

import numpy as np

from tests.standin.zoo.parts import (
    IMAGES,
    LABELS,
    ONES,
    PADDED,
    ROWS,
    SERIES,
    TOKENS,
    VIDEOS,
    block,
    case,
    keras,
    layers,
    regressor,
    sequential,
    stack,
    tf,
)


def _activated(activation):
    return [layers.Dense(8, activation=activation)]


for _name in ("relu", "elu", "selu", "gelu", "swish", "softplus", "softsign", "softmax", "mish", "hard_sigmoid"):
    stack(f"{_name}_mlp", SERIES, functools.partial(_activated, _name))

stack("prelu", SERIES, lambda: [layers.Dense(8), layers.PReLU(), layers.LeakyReLU(), layers.ReLU(6.0)])
stack("dropout_mlp", SERIES, lambda: [layers.Dense(8, activation="tanh"), layers.Dropout(0.2)], "adam")
stack("noise", SERIES, lambda: [layers.Dense(8), layers.GaussianNoise(0.1), layers.SpatialDropout1D(0.1)])
stack("float64_mlp", SERIES, lambda: [layers.Dense(8, dtype="float64")], "adam")
stack("regularised", ROWS, lambda: [layers.Dense(8, kernel_regularizer="l1", activity_regularizer="l2")])
stack("constrained", ROWS, lambda: [layers.Dense(8, kernel_constraint="max_norm", bias_constraint="non_neg")])
stack("frozen_base", ROWS, lambda: [layers.Dense(8, activation="elu", trainable=False)])
stack("einsum_dense", SERIES, lambda: [layers.EinsumDense("abc,cde->abde", (12, 2, 4), bias_axes="de")])
stack("time_distributed", SERIES, lambda: [layers.TimeDistributed(layers.Dense(4))])
stack("reshaping", ROWS, lambda: [layers.Dense(4), layers.RepeatVector(3), layers.Permute((2, 1))])
stack("exp_minus_one", ROWS, lambda: [layers.Dense(4), layers.Lambda(lambda x: tf.exp(x) - 1)])
stack("cumsum", SERIES, lambda: [layers.Dense(4), layers.Lambda(lambda x: tf.cumsum(tf.sin(x), 1))], "adam")
stack("spectrum", SERIES, lambda: [layers.Dense(8), layers.Lambda(lambda x: tf.abs(tf.signal.rfft(x)))])

stack("batch_norm", IMAGES, lambda: [layers.Conv2D(4, 3), layers.BatchNormalization()])
stack("batch_norm_dense", ROWS, lambda: [layers.Dense(4), layers.BatchNormalization()])
stack("layer_norm", SERIES, lambda: [layers.Dense(8), layers.LayerNormalization()])
stack("group_norm", IMAGES, lambda: [layers.Conv2D(4, 3), layers.GroupNormalization(2)])
stack("unit_norm", ROWS, lambda: [layers.Dense(4), layers.UnitNormalization()])
stack("spectral_norm", ROWS, lambda: [layers.SpectralNormalization(layers.Dense(4))], keras=(3,))

stack("grouped_conv", IMAGES, lambda: [layers.Conv2D(8, 3), layers.Conv2D(8, 3, groups=2)])
stack("separable_conv", IMAGES, lambda: [layers.SeparableConv2D(4, 3), layers.DepthwiseConv2D(3)])
stack("transposed_conv", IMAGES, lambda: [layers.Conv2D(4, 3), layers.Conv2DTranspose(2, 3, strides=2)])
stack("causal_conv", SERIES, lambda: [layers.Conv1D(4, 3, padding="causal"), layers.MaxPooling1D()])
stack("dilated_conv", SERIES, lambda: [layers.Dense(4), layers.Conv1D(4, 3, dilation_rate=2)])
stack("conv3d", VIDEOS, lambda: [layers.Conv3D(2, 2), layers.MaxPooling3D()])
stack("pooling", IMAGES, lambda: [layers.Conv2D(4, 3), layers.AveragePooling2D(2), layers.GlobalMaxPooling2D()])
stack("pad_and_crop", IMAGES, lambda: [layers.Conv2D(4, 3), layers.ZeroPadding2D(), layers.Cropping2D(2)])
stack("upsampling", IMAGES, lambda: [layers.Conv2D(4, 3), layers.UpSampling2D()])
stack("bilinear_upsampling", IMAGES, lambda: [layers.Conv2D(4, 3), layers.UpSampling2D(interpolation="bilinear")])

stack("attention", SERIES, lambda: [block(SERIES, lambda x: layers.MultiHeadAttention(2, 8)(x, x))], "adam")
stack("dot_attention", SERIES, lambda: [block(SERIES, lambda x: layers.Attention()([layers.Dense(16)(x), x]))])
stack("additive_attention", SERIES, lambda: [block(SERIES, lambda x: layers.AdditiveAttention()([x, x]))])
stack("embedding_adam", TOKENS, lambda: [layers.Embedding(100, 16)], "adam")
stack("masked_average", PADDED, lambda: [layers.Embedding(100, 8, mask_zero=True), layers.GlobalAveragePooling1D()])


@case()
def cifar_cnn():
    body = [layers.Conv2D(8, 3, activation="relu"), layers.MaxPooling2D(), layers.Conv2D(8, 3, activation="relu")]
    model = sequential(IMAGES, [*body, layers.Flatten(), layers.Dense(16, activation="relu"), layers.Dense(10)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    return model, IMAGES, LABELS


@case()
def causal_transformer():
    def forward(tokens):
        x = layers.Embedding(100, 8)(tokens)
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True))
        return layers.Dense(100)(x + layers.Dense(8, activation="gelu")(x))

    model = block(TOKENS, forward)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model, TOKENS, TOKENS


@case()
def shared_layer():
    shared = layers.Dense(6, activation="softplus")
    return regressor(ROWS, [block(ROWS, lambda x: layers.Maximum()([shared(x), shared(shared(x))]))], "sgd")


@case()
def two_towers():
    user, item = keras.Input((1,), dtype="int32", name="user"), keras.Input((1,), dtype="int32", name="item")
    towers = [layers.Flatten()(layers.Embedding(100, 4)(ids)) for ids in (user, item)]
    model = keras.Model({"user": user, "item": item}, layers.Dot(1, normalize=True)(towers))
    model.compile("adagrad", "mse")
    return model, {"user": TOKENS[:, :1], "item": TOKENS[:, 1:2]}, ONES


@case()
def two_inputs_two_outputs():
    rows, series = keras.Input(ROWS.shape[1:]), keras.Input(SERIES.shape[1:])
    joined = layers.Concatenate()([rows, layers.GlobalAveragePooling1D()(series)])
    model = keras.Model([rows, series], [layers.Dense(1)(joined), layers.Dense(4, activation="softmax")(joined)])
    model.compile("rmsprop", ["mae", "sparse_categorical_crossentropy"], loss_weights=[1.0, 0.5])
    return model, [ROWS, SERIES], [ONES, LABELS]


@case()
def subclassed():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.hidden, self.drop, self.head = layers.Dense(8, activation="elu"), layers.Dropout(0.1), layers.Dense(1)

        def call(self, x, training=False):
            return self.head(self.drop(self.hidden(x), training=training))

    model = Net()
    model.compile("adam", "mse")
    return model, ROWS, ONES


@case()
def branching_layer():
    class Gate(layers.Layer):
        def call(self, x):
            return tf.cond(tf.reduce_mean(x) > 0, lambda: tf.nn.softplus(x), lambda: x * 2)

    return regressor(ROWS, [layers.Dense(4), Gate()], "sgd")


@case()
def layer_on_cpu():
    class OnCpu(layers.Dense):
        def call(self, x):
            with tf.device("/CPU:0"):
                return super().call(x)

    return regressor(ROWS, [layers.Dense(4), OnCpu(4)], "sgd")


@case(heavy=True)
def resnet50():
    model = keras.applications.ResNet50(weights=None, input_shape=(32, 32, 3), classes=100)
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model, np.tile(IMAGES, (1, 2, 2, 1)), LABELS


@case(keras=(2,), heavy=True)
def bert():
    """Needs transformers<5."""
    from transformers import AdamWeightDecay, BertConfig, TFBertForSequenceClassification

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    model = TFBertForSequenceClassification(BertConfig(vocab_size=100, **sizes))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(AdamWeightDecay(2e-5, weight_decay_rate=0.01), loss)
    return model, {"input_ids": TOKENS}, LABELS % 2

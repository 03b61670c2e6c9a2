"""Cross-validation, for `check` to be timed on: `folds.py FOLDS EPOCHS`."""

import sys

import keras
import numpy as np

folds, epochs = map(int, sys.argv[1:])
x, y = np.ones((500, 32, 32, 3), "float32"), np.zeros(500, "int32")
for fold in range(folds):
    held_out = np.arange(len(x)) % 5 == fold
    model = keras.Sequential([keras.Input(x.shape[1:])])
    for filters in (16, 32, 64):
        model.add(keras.layers.Conv2D(filters, 3, strides=2))
        model.add(keras.layers.BatchNormalization())
        model.add(keras.layers.ReLU())
    model.add(keras.layers.Flatten())
    model.add(keras.layers.Dense(10, "softmax"))
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(x[~held_out], y[~held_out], validation_data=(x[held_out], y[held_out]), epochs=epochs)
    print(max(history.history["val_accuracy"]), model.evaluate(x[held_out], y[held_out]))

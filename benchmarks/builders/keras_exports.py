"""Builds small Keras networks and converts them with TensorFlow's converter, which this script needs.

    python benchmarks/builders/keras_exports.py OUT

Writes OUT/NETWORK/{model.keras,converted.tflite}. The weights are random, and so are biases and moving statistics.
"""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers


def keras_cnn():
    image = keras.Input((32, 32, 3), batch_size=1, name="image")
    x = layers.Conv2D(16, 3, padding="same", activation="relu", name="stem")(layers.Rescaling(0.5, 0.1)(image))
    for block in range(2):
        y = layers.Conv2D(16, 3, padding="same", use_bias=False, name=f"block{block}_conv")(x)
        y = layers.ReLU(name=f"block{block}_relu")(layers.BatchNormalization(name=f"block{block}_norm")(y))
        y = layers.DepthwiseConv2D(3, padding="same", name=f"block{block}_depthwise")(y)
        x = layers.MaxPooling2D(name=f"block{block}_pool")(layers.Add(name=f"block{block}_add")([x, y]))
    head = keras.Sequential([layers.Dense(32, "relu", name="hidden"), layers.Dropout(0.2)], name="head")
    x = head(layers.GlobalAveragePooling2D(name="pool")(x))
    return keras.Model(image, layers.Dense(10, "softmax", name="classes")(x))


def keras_lstm():
    return keras.Sequential(
        [
            keras.Input((12,), batch_size=1, dtype="int32", name="tokens"),
            layers.Embedding(200, 16, name="embedding"),
            layers.LSTM(24, return_sequences=True, name="first"),
            layers.LSTM(16, name="second"),
            layers.Dense(16, "tanh", name="hidden"),
            layers.Dense(4, name="scores"),
        ]
    )


def keras_mobilenet():
    model = keras.applications.MobileNetV2((64, 64, 3), alpha=0.35, weights=None, classes=10)
    return keras.Model(image := keras.Input((64, 64, 3), batch_size=1), model(image))


def settle(model):
    """Zero biases would hide faults, and a deep network needs the statistics of its own tensors to pass a signal."""
    random = np.random.default_rng(0)
    for weight in (weight for weight in model.weights if len(weight.shape) == 1 and "moving" not in weight.name):
        weight.assign(weight + 0.2 * random.standard_normal(weight.shape, np.float32))
    norms = [each for each in model._flatten_layers() if isinstance(each, layers.BatchNormalization)]
    for norm in norms:
        norm.momentum = 0.5
    for _ in range(12 if norms else 0):
        model(random.uniform(-1, 1, model.inputs[0].shape).astype(np.float32), training=True)


def main():
    for build in (keras_cnn, keras_lstm, keras_mobilenet):
        keras.utils.set_random_seed(0)
        settle(model := build())
        (folder := Path(sys.argv[1]) / build.__name__).mkdir(parents=True, exist_ok=True)
        model.save(folder / "model.keras")
        (folder / "converted.tflite").write_bytes(tf.lite.TFLiteConverter.from_keras_model(model).convert())


if __name__ == "__main__":
    main()

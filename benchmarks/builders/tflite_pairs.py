"""Trains small Keras networks on scikit-learn's digits, and converts each to float and to int8 TFLite.

    python benchmarks/builders/tflite_pairs.py OUT [--set SET]

Writes OUT/SET/NETWORK/{float.tflite,int8.tflite,inputs.npz}. The digits are by E. Alpaydin and C. Kaynak.
"""

import argparse
import contextlib
import io
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_digits

IMAGE, ROWS, FLAT = (16, 16, 1), (16, 16), (256,)
TRAINED, CALIBRATED, KEPT = 1500, 300, 16


def normalized(x, activation=None):
    x = layers.BatchNormalization(momentum=0.8)(x)
    return layers.Activation(activation)(x) if activation else x


def convolved(x, channels, size=3, stride=1, activation="relu"):
    return normalized(layers.Conv2D(channels, size, stride, "same", use_bias=False)(x), activation)


def depthwise(x, size, stride, activation):
    return normalized(layers.DepthwiseConv2D(size, stride, "same", use_bias=False)(x), activation)


def classes(x):
    return layers.Dense(10, activation="softmax")(x)


def mobile(x):
    x = convolved(x, 12, activation="relu6")
    for channels, stride in ((16, 2), (16, 1), (24, 2)):
        wide = depthwise(convolved(x, 3 * x.shape[-1], 1, activation="relu6"), 3, stride, "relu6")
        narrow = convolved(wide, channels, 1, activation=None)
        x = x + narrow if stride == 1 else narrow
    return classes(layers.GlobalAveragePooling2D()(convolved(x, 48, 1, activation="relu6")))


def residual(x):
    x = layers.MaxPooling2D(3, 2, "same")(convolved(x, 16, 5))
    x = layers.ReLU()(x + convolved(convolved(x, 16), 16, activation=None))
    shortcut = convolved(layers.AveragePooling2D(2)(x), 32, 1, activation=None)
    x = layers.ReLU()(shortcut + convolved(convolved(x, 32, stride=2), 32, activation=None))
    return classes(layers.Flatten()(layers.AveragePooling2D(4)(x)))


def temporal(x):
    x = layers.MaxPooling1D(2)(layers.Conv1D(24, 5, padding="same", activation="relu")(x))
    x = normalized(layers.Conv1D(32, 3, padding="same")(x), "leaky_relu")
    x = layers.AveragePooling1D(2)(layers.Conv1D(32, 3, padding="same", activation="relu")(x))
    return classes(layers.Dense(32, activation="tanh")(layers.Flatten()(x)))


def inception(x):
    x = convolved(x, 16, stride=2)
    for width, pool in ((8, layers.MaxPooling2D), (12, layers.AveragePooling2D)):
        branches = [
            convolved(x, width, 1),
            convolved(convolved(x, width, 1), width, 3),
            convolved(convolved(x, width, (1, 5)), width, (5, 1)),
            convolved(pool(3, 1, "same")(x), width, 1),
        ]
        x = layers.MaxPooling2D(2)(layers.Concatenate()(branches))
    return classes(layers.Flatten()(x))


def squeeze_excite(x):
    x = convolved(x, 16, stride=2, activation="hard_swish")
    for channels, size in ((24, 3), (40, 5)):
        x = depthwise(convolved(x, channels, 1, activation="hard_swish"), size, 1, "relu")
        gate = layers.Conv2D(channels // 4, 1, activation="swish")(layers.GlobalAveragePooling2D(keepdims=True)(x))
        x = layers.AveragePooling2D(2)(x * layers.Conv2D(channels, 1, activation="sigmoid")(gate))
    return classes(layers.Dense(32, activation="hard_swish")(layers.Flatten()(x)))


def unet(x):
    skips = []
    for channels in (8, 16):
        skips.append(convolved(x, channels))
        x = layers.MaxPooling2D(2)(skips[-1])
    x = convolved(x, 24)
    for skip in reversed(skips):
        x = layers.Conv2DTranspose(skip.shape[-1], 2, 2)(x)
        x = convolved(layers.Concatenate()([x, skip]), skip.shape[-1])
    return layers.Conv2D(1, 1, activation="sigmoid")(x)


def densenet(x):
    x = layers.MaxPooling2D(2)(layers.Conv2D(12, 3, padding="same")(x))
    for _ in range(2):
        for _ in range(2):
            x = layers.Concatenate()([x, layers.Conv2D(8, 3, padding="same")(normalized(x, "relu"))])
        x = layers.AveragePooling2D(2)(layers.Conv2D(20, 1)(normalized(x, "relu")))
    return classes(layers.Flatten()(normalized(x, "relu")))


def autoencoder(x):
    for width, activation in ((96, "relu"), (48, "relu"), (16, "tanh"), (48, "leaky_relu"), (96, "relu")):
        x = normalized(layers.Dense(width)(x), activation)
    return layers.Dense(FLAT[0], activation="sigmoid")(x)


def attention(x):
    x = layers.MaxPooling2D(2)(convolved(convolved(x, 12, stride=2, activation="swish"), 24, activation="swish"))
    x = layers.Reshape((16, 24))(x)
    query, key, value = (layers.Dense(24)(x) for _ in range(3))
    weights = layers.Softmax()(layers.Dot(axes=2)([query, key]) * 24**-0.5)
    x = x + layers.Dense(24)(layers.Dot(axes=(2, 1))([weights, value]))
    x = x + layers.Dense(24)(layers.Dense(48, activation="relu")(x))
    return classes(layers.GlobalAveragePooling1D()(x))


# Each network with its input's shape, and the type of the int8 model's inputs and outputs.
SETS = {
    "development": [(mobile, IMAGE, tf.int8), (residual, IMAGE, tf.float32), (temporal, ROWS, tf.int8)],
    "held-out": [(inception, IMAGE, tf.int8), (squeeze_excite, IMAGE, tf.float32), (unet, IMAGE, tf.int8)],
    "reserve": [(densenet, IMAGE, tf.int8), (autoencoder, FLAT, tf.int8), (attention, IMAGE, tf.float32)],
}


def digits():
    found = load_digits()
    order = np.random.default_rng(0).permutation(len(found.target))
    return tf.image.resize(found.images[order, ..., None] / 16, IMAGE[:2]).numpy(), found.target[order]


def trained(network, data, labels):
    """The network for a batch of one. It learns to classify or, if its output is like its input, to reconstruct."""
    keras.utils.set_random_seed(0)
    source = keras.Input(data.shape[1:])
    model = keras.Model(source, network(source))
    reconstructs = model.output_shape == model.input_shape
    targets = data if reconstructs else labels
    loss, metric = ("binary_crossentropy", "mae") if reconstructs else ("sparse_categorical_crossentropy", "accuracy")
    model.compile(keras.optimizers.Adam(4e-3), loss, metrics=[metric], jit_compile=False)
    model.fit(data[:TRAINED], targets[:TRAINED], batch_size=32, epochs=10, verbose=0)
    print(f"{network.__name__}: {metric} {model.evaluate(data[TRAINED:], targets[TRAINED:], verbose=0)[1]:.3f}")
    single = keras.Input(data.shape[1:], batch_size=1, name="input")
    return keras.Model(single, model(single))


def converted(model, calibration=None, interface=tf.float32):
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    if calibration is not None:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([sample[None]] for sample in calibration)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = interface
    with contextlib.redirect_stdout(io.StringIO()):  # Keras lists every captured variable
        return converter.convert()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--set", choices=SETS, default="development")
    arguments = parser.parse_args()
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    images, labels = digits()
    for network, shape, interface in SETS[arguments.set]:
        data = images.reshape(-1, *shape)
        model = trained(network, data, labels)
        folder = arguments.out / arguments.set / network.__name__
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "float.tflite").write_bytes(converted(model))
        (folder / "int8.tflite").write_bytes(converted(model, data[:CALIBRATED], interface))
        np.savez(folder / "inputs.npz", input=data[-KEPT:])


if __name__ == "__main__":
    main()

"""Keras models, with PyTorch and ONNX as the outside oracles."""

import numpy as np
import pytest
from torch_models import module_of, nn, onnx_of, torch

import tensorkind as tk
from tensorkind.errors import FileError

keras = pytest.importorskip("keras")
layers = keras.layers
X = np.random.default_rng(0).standard_normal((4, 6, 8), np.float32)


class Residual(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.dense = layers.Dense(8, "tanh", name="dense")

    def build(self, shape):
        self.dense.build(shape)

    def call(self, x):
        return x + self.dense(x)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.block, self.last = Residual(name="block"), layers.Dense(3, name="last")

    def call(self, x, training=False):
        return self.last(self.block(x))


def cnn():
    keras.utils.set_random_seed(0)
    image = keras.Input((8, 10, 3), name="image")
    body = keras.Sequential([layers.Conv2D(4, 3, name="conv"), layers.BatchNormalization(), layers.ReLU()], name="body")
    shared = layers.Dense(4, "tanh", bias_initializer="normal", name="shared")
    return keras.Model(image, shared(shared(layers.Dropout(0.5)(layers.GlobalAveragePooling2D()(body(image))))))


def exported(model, factor=1.0):
    """The same network in PyTorch, with its channels first, as ONNX."""
    conv, dense = nn.Conv2d(3, 4, 3), nn.Linear(4, 4)
    kernel, bias, *_, matrix, offset = map(torch.tensor, model.get_weights())
    conv.load_state_dict({"weight": kernel.permute(3, 2, 0, 1) * factor, "bias": bias})
    dense.load_state_dict({"weight": matrix.t(), "bias": offset})
    body = nn.Sequential(conv, nn.BatchNorm2d(4, 1e-3), nn.ReLU())
    twin = module_of(
        lambda self, x: self.dense(self.dense(self.body(x).mean((2, 3))).tanh()).tanh(), body=body, dense=dense
    )
    return onnx_of(twin, torch.ones(1, 3, 8, 10))


def own_loss(truth, scores):
    return scores - truth


def test_a_model_and_its_file_against_an_export(tmp_path):
    model = cnn()
    model.compile(loss=own_loss)
    model.save(tmp_path / "cnn.keras")
    nodes = [len(layer._inbound_nodes) for layer in model._flatten_layers()]
    for side in (model, tmp_path / "cnn.keras"):
        assert tk.check(side, exported(model)).verdict == "agree"
    assert [fault.module for fault in tk.check(model, exported(model, 1.2)).faults] == ["body.conv"]
    assert nodes == [len(layer._inbound_nodes) for layer in model._flatten_layers()]


def changed(build, name):
    models = []
    for _ in range(2):
        keras.utils.set_random_seed(0)
        models.append(build())
    (weight,) = (each for each in models[1].weights if each.path.endswith(name))
    weight.assign(weight * 1.5)
    return models


def test_layers_made_of_layers_are_opened():
    def build():
        (model := Subclassed())(X)
        return model

    (fault,) = tk.check(*changed(build, "dense/kernel"), inputs=(X,)).faults
    assert fault.module == "block.dense"
    assert fault.source.startswith("test_keras.py:")


def test_masks_reach_recurrent_layers_and_a_fault_is_written_out(tmp_path):
    def build():
        stack = [layers.Embedding(9, 8, mask_zero=True), layers.LSTM(8, name="lstm"), layers.Dense(3, name="last")]
        return keras.Sequential([keras.Input((6,), dtype="int32"), *stack])

    report = tk.check(*changed(build, "last/kernel"), samples=4, repro=tmp_path / "out")
    assert [fault.module for fault in report.faults] == ["last"]
    assert report.reference.observer_effect == 0
    folder = tmp_path / "out" / "fault_1"
    assert tk.check(folder / "expected.npz", folder / "reference.keras").ok
    assert not tk.check(folder / "expected.npz", folder / "operator.keras").ok


def test_state_is_left_as_it_was_found():
    def build(stateful):
        keras.utils.set_random_seed(0)
        return keras.Sequential([keras.Input(batch_shape=X.shape), layers.GRU(4, stateful=stateful)])

    model = build(True)
    report = tk.check(model, build(False))
    assert "only the reference keeps state" in str(report).replace("\n", " ")
    assert not keras.ops.convert_to_numpy(model.layers[0].states[0]).any()


def test_named_inputs_and_outputs():
    a, b = keras.Input((8,)), keras.Input((8,))
    model = keras.Model({"b": b, "a": a}, {"difference": a - b, "product": layers.Multiply()([a, b])})
    assert tk.check(model, lambda a, b: {"product": a * b, "difference": a - b}).ok
    assert not tk.check(model, lambda a, b: {"product": a * b, "difference": b - a}).ok


def test_a_file_with_code_is_refused(tmp_path):
    keras.Sequential([keras.Input((8,)), layers.Lambda(lambda x: x * 2)]).save(tmp_path / "code.keras")
    with pytest.raises(FileError, match=r"code\.keras holds a .ambda"):
        tk.check(tmp_path / "code.keras", np.tanh)
    (tmp_path / "text.keras").write_text("no archive")
    with pytest.raises(FileError, match="not a Keras 3 model"):
        tk.check(tmp_path / "text.keras", np.tanh)

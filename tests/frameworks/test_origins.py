"""Modules and lines that converters leave in their files. No framework is needed to read them."""

import pytest
from onnx import TensorProto, helper

from tensorkind.models.formats import read_graph
from tensorkind.models.graph import Operator, Role
from tensorkind.models.tflite.origins import with_origins


def origins(*nodes):
    """Each is a node's name and its metadata."""
    made = [helper.make_node("Relu", [f"t{at}"], [f"t{at + 1}"], name) for at, (name, _) in enumerate(nodes)]
    for node, (_, metadata) in zip(made, nodes, strict=True):
        helper.set_metadata_props(node, {f"pkg.torch.onnx.{key}": value for key, value in metadata.items()})
    ends = ([helper.make_tensor_value_info(f"t{at}", TensorProto.FLOAT, [1])] for at in (0, len(nodes)))
    graph = read_graph(helper.make_model(helper.make_graph(made, "test", *ends)).SerializeToString())
    return [(operator.module, operator.source) for operator in graph.operators]


def test_names_from_torchscript():
    names = {
        "/layer2/layer2.1/conv1/Relu": "layer2.1.conv1",
        "/encoder/layer.0/output/Relu_1": "encoder.layer.0.output",
        "/features/features.3/features.3.0/Relu": "features.3.0",
        "/0/0.1/Relu": "0.1",
        "/act/Relu": "act",
        "/act_1/Relu": "act",
        "/ln_1/Relu": "ln_1",
        "/Relu": None,
        "model/dense/Relu": None,
    }
    assert [module for module, _ in origins(*((name, {}) for name in names))] == list(names.values())


def test_metadata_from_dynamo():
    stack = (
        'File "C:\\work\\nets.py", line 52, in forward\n    x = self.act(x)\n'
        '  File "C:\\env\\Lib\\site-packages\\torch\\nn\\modules\\activation.py", line 143, in forward\n'
    )
    assert origins(
        ("a", {"name_scopes": "['', 'layer2', 'layer2.1.act', 'relu_9']", "stack_trace": stack}),
        ("b", {"name_scopes": "['', 'relu']"}),
        ("c", {"name_scopes": "__import__(", "stack_trace": "File"}),
    ) == [("layer2.1.act", "nets.py:52"), (None, None), (None, None)]


BLOCK = "nets.Net/torch.nn.modules.container.Sequential_layer1/nets._Block_0"
RELU = f"{BLOCK}/torch.nn.modules.activation.ReLU_act_1"


@pytest.mark.parametrize(
    ("name", "role", "module"),
    [
        (f"{RELU};;{BLOCK}/torch.nn.modules.conv.Conv2d_conv1;;{BLOCK}/nets.Norm_bn;1", Role.DOT, "layer1.0.conv1"),
        (f"{RELU};;{BLOCK};", Role.ELEMENTWISE, "layer1.0"),
        (f"{RELU};2", Role.ELEMENTWISE, "layer1.0.act_1"),
        ("nets.Net;1", Role.OTHER, None),
        ("functional_1/stem/Relu;functional_1/stem/BiasAdd", Role.DOT, None),
    ],
)
def test_names_from_litert_torch(name, role, module):
    assert with_origins([Operator(0, "ANY", "", role, (), (name,))])[0].module == module

"""ExecuTorch, on programs that its own exporter writes."""

import copy
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorkind as tk
from tensorkind.dtypes import TensorSpec
from tensorkind.models.formats import read_graph
from tensorkind.plugins.conformance import assert_conforms

torch = pytest.importorskip("torch")
exir = pytest.importorskip("executorch.exir")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore")
SHAPE = (2, 3, 8, 8)


@cache
def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 6, 3), nn.ReLU(), nn.Conv2d(6, 6, 3, padding=1), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*layers, nn.LayerNorm(216), nn.Linear(216, 8)).eval()


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    @cache
    def exported(form, *, faulty=False):
        from edge_exports import to_executorch

        module = copy.deepcopy(network())
        module[2].padding_mode = "replicate" if faulty else "zeros"
        path = tmp_path_factory.mktemp("pte") / "m.pte"
        to_executorch(module, list(torch.randn(8, *SHAPE)), form, path)
        return path

    return exported


def lowered(path, programs):
    path.write_bytes(exir.to_edge(programs).to_executorch().buffer)
    return path


def test_it_conforms(export):
    assert_conforms("executorch", [export("xnnpack-int8")])


@pytest.mark.parametrize("form", ["portable", "xnnpack", "xnnpack-int8"])
def test_an_export_agrees_with_its_module_in_every_operator(export, form):
    report = tk.check(network(), export(form), explore=False)
    assert (report.verdict, report.candidate.operators_judged) == ("agree", report.candidate.operators)
    assert {"0", "2", "3", "5", "6"} <= {layer.module for layer in report.layers}


def test_a_module_is_named_inside_a_delegate(export, tmp_path):
    """The file's bytes are changed, so that nothing but the delegate's weights can tell."""
    weights = network()[2].weight.detach().permute(0, 2, 3, 1).numpy()
    content = export("xnnpack").read_bytes()
    assert content.count(weights.tobytes()) == 1
    (tmp_path / "m.pte").write_bytes(content.replace(weights.tobytes(), weights[:, ::-1].tobytes()))
    (fault,) = tk.check(network(), tmp_path / "m.pte", explore=False).faults
    assert (fault.module, fault.op, "XNNPACK delegate" in fault.node) == ("2", "conv2d", True)


def test_wrong_arithmetic_is_named_in_an_int8_program(export):
    report = tk.check(network(), export("xnnpack-int8", faulty=True), explore=False)
    assert (report.verdict, [fault.module for fault in report.faults]) == ("differ", ["2"])


def test_a_dropped_activation_is_named_though_it_left_no_operator(tmp_path):
    module = copy.deepcopy(network())
    module[3] = nn.Identity()
    path = lowered(tmp_path / "m.pte", torch.export.export(module, (torch.ones(SHAPE),)))
    assert [fault.module for fault in tk.check(network(), path, explore=False).faults] == ["3"]


@pytest.fixture(scope="module")
def opened(export):
    with tk.open(export("xnnpack")) as model:
        feeds = {model.inputs[0].name: np.random.default_rng(0).standard_normal(SHAPE, np.float32)}
        with model.variant(model.graph.rewrite(model.graph.observable)) as program:
            yield model, feeds, program.run(feeds)


@settings(max_examples=15)
@given(st.data())
def test_any_part_computes_what_the_whole_does(opened, data):
    model, feeds, whole = opened
    np.testing.assert_allclose(whole["output_0"], network()(torch.tensor(feeds["input_0"])).detach(), atol=1e-5)
    wanted, fed = (data.draw(st.lists(st.sampled_from(list(whole)), min_size=n, unique=True)) for n in (1, 0))
    cuts = {name: TensorSpec(tk.dtype("float32"), whole[name].shape) for name in fed}
    with model.variant(model.graph.rewrite(wanted, cuts)) as program:
        for name, values in program.run(feeds | {name: whole[name] for name in fed}).items():
            np.testing.assert_allclose(values, whole[name], atol=1e-5)


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        return self.total.add_(x) * 2


def test_state_lasts_only_if_asked(tmp_path):
    path = lowered(tmp_path / "m.pte", torch.export.export(Total(), (torch.ones(4),)))
    for keep_state, expected in ((False, [2, 2]), (True, [2, 4])):
        with tk.open(path, keep_state=keep_state) as model:
            assert [model.run(np.ones(4, np.float32))[0][0] for _ in range(2)] == expected


class Scaled(nn.Module):
    def forward(self, image, factor):
        return {"scaled": image.tanh() if factor > 2 else image}


def test_methods_names_scalars_and_channels_last(tmp_path):
    image = torch.randn(SHAPE).to(memory_format=torch.channels_last)
    programs = {
        "scale": torch.export.export(Scaled(), (), {"image": image, "factor": 3}),
        "forward": torch.export.export(nn.Sigmoid(), (image.contiguous(),)),
    }
    with tk.open(lowered(tmp_path / "m.pte", programs), signature="scale") as model:
        assert model.signatures == ("forward", "scale")
        np.testing.assert_allclose(model.run({"image": image.numpy()})["scaled"], image.tanh(), atol=1e-6)


def test_free_sizes_stay_within_their_bounds(tmp_path):
    module, length = nn.Sequential(nn.Linear(4, 4), nn.Softmax(1)).eval(), torch.export.Dim("length", max=9)
    path = lowered(
        tmp_path / "m.pte", torch.export.export(module, (torch.ones(1, 5, 4),), dynamic_shapes=[{1: length}])
    )
    report = tk.check(module, path)
    assert (report.ok, report.inputs[0].shape) == (True, (1, 9, 4))
    with tk.open(path) as model, pytest.raises(tk.Error, match=r"maximum capacity of 36 elements|upper bound is 9"):
        model.run(np.ones((1, 10, 4), np.float32))


def test_weights_are_read_with_their_scales(export):
    file = tk.load(export("xnnpack-int8"))
    (stored,) = (file[name] for name, spec in file.specs.items() if spec.shape == (8, 216))
    np.testing.assert_allclose(
        tk.dequantize(stored), network()[6].weight.detach(), atol=stored.quantization.scale.max() * 0.51
    )


@settings(max_examples=150)
@given(st.data())
def test_a_damaged_file_is_read_or_refused(export, data):
    content = bytearray(export(data.draw(st.sampled_from(["portable", "xnnpack-int8"]))).read_bytes())
    content[data.draw(st.integers(8, min(len(content) - 1, 8000)))] = data.draw(st.sampled_from([0, 1, 7, 127, 255]))
    try:
        graph = read_graph(bytes(content))
        graph.rewrite(graph.observable)
    except tk.Error as error:
        assert "pte model" in str(error)

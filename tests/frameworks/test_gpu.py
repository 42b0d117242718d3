"""Models and tensors on an NVIDIA GPU. The same model on the CPU is the oracle."""

import copy

import numpy as np
import pytest
from torch_models import module_of, nn, onnx_of, scaled, torch

import tensorkind as tk
from tensorkind.errors import InputError

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def convolutional():
    """All are wide enough for the tensor cores."""
    layers = nn.Conv2d(32, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.GELU(), nn.Conv2d(64, 32, 1)
    return nn.Sequential(*layers), torch.randn(2, 32, 24, 24), "3.weight"


def attending():
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    return nn.Sequential(layer, nn.Linear(64, 32)), torch.randn(2, 32, 64), "0.linear1.weight"


def recurrent():
    parts = {"cell": nn.LSTM(64, 64, batch_first=True), "head": nn.Linear(64, 32)}
    return module_of(lambda self, x: self.head(self.cell(x)[0]), **parts), torch.randn(8, 6, 64), "cell.weight_hh_l0"


@pytest.fixture(params=[convolutional, attending, recurrent])
def network(request):
    """The module, an input, and the name of a weight."""
    torch.manual_seed(0)
    module, x, weight = request.param()
    return module.eval(), x, weight


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.fixture
def cuda_provider():
    if "CUDAExecutionProvider" not in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    return "@onnxruntime:cuda"


def on_gpu(module):
    return copy.deepcopy(module).cuda()


def saved(path, module, x):
    path.write_bytes(onnx_of(module, x))
    return str(path)


@pytest.mark.usefixtures("tf32")
def test_a_reference_on_the_gpu_is_as_sharp_as_on_the_cpu(network):
    module, x, weight = network
    reference = on_gpu(module)
    with torch.no_grad():
        assert tk.compare(reference(x.cuda()), module(x)).snr_db < 100  # TF32 is in use
    assert tk.check(reference, onnx_of(module, x), inputs=(x.cuda(),)).verdict == "agree"
    report = tk.check(reference, onnx_of(scaled(module, weight, 1.01), x))
    assert (report.verdict, report.faults[0].module) == ("differ", weight.rpartition(".")[0])


@pytest.mark.usefixtures("tf32")
def test_a_candidate_on_the_gpu_is_allowed_tf32_and_no_more(network):
    module, x, weight = network
    for reference in (module, on_gpu(module)):
        report = tk.check(reference, on_gpu(module), inputs=(x,))
        assert report.ok and report.outputs[0].snr_db < 100
        assert any("may round the factors" in note for note in report.notes)
        report = tk.check(reference, on_gpu(scaled(module, weight, 1.01)), inputs=(x,))
        assert (report.verdict, report.faults[0].module) == ("differ", weight.rpartition(".")[0])


def rotary():
    """Positions times frequencies, as a product. TF32 holds no position above 2,048."""
    torch.manual_seed(0)
    frequencies, positions = torch.rand(64, 64) * torch.eye(64), torch.arange(30_000.0, 30_128)[:, None]
    return module_of(lambda self, x: ((x + self.at) @ self.by).sin(), at=positions, by=frequencies), torch.rand(128, 64)


@pytest.mark.usefixtures("tf32")
def test_an_output_that_tf32_ruins_fails():
    module, x = rotary()
    assert not tk.check(module, on_gpu(module), inputs=(x,)).ok


@pytest.mark.parametrize("element", [torch.float16, torch.bfloat16])
def test_narrow_floats_on_the_gpu(network, element):
    module, x, weight = network
    assert tk.check(on_gpu(module), on_gpu(module).to(element), inputs=(x.cuda(),)).ok
    report = tk.check(on_gpu(module), on_gpu(scaled(module, weight, 1.1)).to(element), inputs=(x.cuda(),))
    assert (report.verdict, report.faults[0].module) == ("differ", weight.rpartition(".")[0])


def test_the_gpus_generator_does_not_move():
    module = module_of(lambda self, x: self.layer(x) + torch.randn_like(x), layer=nn.Linear(8, 8))
    before = torch.cuda.get_rng_state()
    assert tk.check(module, on_gpu(module), inputs=(torch.ones(4, 8),)).ok
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_a_function_is_fed_where_its_examples_lie():
    def fused(x):
        return x * (2.02 if getattr(x, "is_cuda", False) else 2)

    for candidate in (fused, module_of(lambda _, x: fused(x))):
        assert tk.check(lambda x: 2 * x, candidate, inputs=(torch.randn(4, 8),)).ok
        assert not tk.check(lambda x: 2 * x, candidate, inputs=(torch.randn(4, 8).cuda(),)).ok


def test_a_function_that_wraps_a_module_on_the_gpu():
    module, x = nn.Linear(64, 64), torch.randn(32, 64)
    moved = on_gpu(module)
    assert tk.check(lambda x: moved(x), onnx_of(module, x)).verdict == "agree"


@pytest.mark.parametrize(
    "looked_up",
    [
        lambda table, places: table(places),
        lambda table, places: table.weight[places],
        lambda table, places: table.weight.index_select(0, places),
        lambda table, places: table.weight.gather(0, places[:, None].expand(-1, 16)),
        lambda table, places: nn.functional.one_hot(places, 12).float() @ table.weight,
    ],
)
def test_a_search_past_a_table_leaves_the_gpu_usable(looked_up):
    def forward(self, x):
        return x + looked_up(self.table, torch.arange(x.shape[1], device=x.device))

    module, x = module_of(forward, table=nn.Embedding(12, 16)), torch.randn(2, 7, 16)
    export = onnx_of(module, x, input_names=["x"], dynamic_axes={"x": {1: "length"}})
    moved = on_gpu(module)
    assert tk.check(moved, export).verdict == tk.check(module, export).verdict
    with pytest.raises(tk.Error):
        tk.check(moved, export, dims={"length": 13})
    tk.assert_close(moved(x.cuda()), module(x), atol=1e-2, rtol=0)


def test_the_cuda_provider(network, cuda_provider, tmp_path):
    module, x, weight = network
    path, wrong = saved(tmp_path / "m.onnx", module, x), saved(tmp_path / "w.onnx", scaled(module, weight, 1.01), x)
    report = tk.check(path + cuda_provider)
    assert report.ok and any("TF32" in note for note in report.notes)
    report = tk.check(f"{path}{cuda_provider},use_tf32=0")
    assert report.verdict == "agree" and not any("TF32" in note for note in report.notes)
    report = tk.check(module, wrong + cuda_provider)
    assert (report.verdict, report.faults[0].module) == ("differ", weight.rpartition(".")[0])


def test_the_cuda_provider_where_tf32_ruins_the_output(cuda_provider, tmp_path):
    assert not tk.check(saved(tmp_path / "m.onnx", *rotary()) + cuda_provider).ok


@pytest.mark.parametrize("element", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int8, torch.bool])
def test_tensors_on_the_gpu_are_copied(element, tmp_path):
    x = (torch.arange(24).reshape(4, 6) % 5).to(element)
    assert tk.as_array(x.cuda().t()).tobytes() == tk.as_array(x.t()).tobytes()
    tk.save(tmp_path / "x.safetensors", {"x": x.cuda()})
    tk.assert_close(tk.load(tmp_path / "x.safetensors")["x"], x.cuda())
    with pytest.raises(InputError, match="another device"):
        tk.cast(x, element, out=x.cuda())


@pytest.mark.parametrize("library", ["cupy", "jax.numpy"])
def test_other_libraries_arrays(library, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    on_device, x = pytest.importorskip(library), np.arange(24, dtype=np.float32).reshape(4, 6)
    assert tk.as_array(on_device.asarray(x).T).tolist() == x.T.tolist()


def test_a_jax_function_as_the_reference(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jnp = pytest.importorskip("jax.numpy")
    layer, x = nn.Linear(128, 128, bias=False), torch.randn(128, 128)
    weights = jnp.asarray(layer.weight.detach().numpy().T)
    assert tk.check(lambda x: jnp.asarray(x) @ weights, onnx_of(layer, x)).verdict == "agree"

"""PyTorch modules against their exports and against each other."""

import collections
import copy
import dataclasses
import subprocess
import sys
import warnings

import numpy as np
import pytest
from torch_models import BLOCK_LINE, IMAGE, Net, mlp, module_of, nn, onnx_of, scaled, torch

import tensorkind as tk
from tensorkind.errors import InputError, ModelError

X = torch.randn(16, 32, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("dynamo", [False, True])
def test_an_export_agrees_and_a_fault_is_named_in_the_users_terms(dynamo):
    exported = onnx_of(Net(), IMAGE, dynamo=dynamo)
    report = tk.check(Net(), exported)
    assert report.verdict == "agree"
    assert report.candidate.operators_judged == report.candidate.operators
    (fault,) = tk.check(scaled(Net(), "blocks.1.conv.weight"), exported).faults
    assert (fault.module, fault.source) == ("blocks.1.conv", BLOCK_LINE)
    # The files alone know as much.
    (fault,) = tk.check(exported, onnx_of(scaled(Net(), "blocks.1.conv.weight"), IMAGE, dynamo=dynamo)).faults
    assert (fault.module, fault.source) == ("blocks.1.conv", BLOCK_LINE if dynamo else None)


def test_the_module_may_be_the_candidate():
    (fault,) = tk.check(onnx_of(Net(), IMAGE), scaled(Net(), "head.bias")).faults
    assert fault.module == "head"


def test_a_fault_before_a_layer_is_not_blamed_on_it():
    def network(axes, activation):
        def forward(self, x):
            return self.last(self.turn(self.act(self.first(x))))

        torch.manual_seed(0)
        turn = module_of(lambda self, x: x.view(4, 4, 32).permute(axes).flatten(0, 1))
        return module_of(forward, first=nn.Linear(32, 32), act=activation, turn=turn, last=nn.Linear(32, 8))

    right = network((1, 0, 2), nn.GELU())
    assert tk.check(right, onnx_of(network((0, 1, 2), nn.GELU()), X)).faults[0].module == "turn"
    assert tk.check(right, onnx_of(network((1, 0, 2), nn.Identity()), X)).faults[0].module == "act"


def test_a_fault_is_not_merged_with_false_pairs_after_it():
    """A converter may move a normalisation's gains into the next layer, which makes the pair between them false."""
    right, folded = mlp(), scaled(mlp(), "0.bias", 0)
    for module in (right, folded):
        module[2].weight.data = torch.linspace(0.2, 5, 64)
    folded[3].weight.data *= folded[2].weight.data
    folded[2].weight.data.fill_(1)
    assert [(fault.module, fault.operators) for fault in tk.check(right, folded, inputs=(X,)).faults] == [
        ("0", ("linear",))
    ]


def test_a_bfloat16_reference_is_held_against_float64():
    (fault,) = tk.check(mlp().bfloat16(), onnx_of(scaled(mlp(), "3.weight"), X)).faults
    assert fault.reference_float64_db > 40 > fault.candidate_float64_db


def test_a_branch_that_tracing_dropped_shows():
    module = module_of(lambda self, x: self.layer(x) if x.max() < 6 else -self.layer(x), layer=mlp())
    assert tk.check(module, onnx_of(module, X)).verdict == "differ"
    assert tk.check(module, onnx_of(module, X), inputs=(X,)).ok


def test_values_that_pass_through_python_raise_no_false_alarm():
    ours = module_of(lambda self, x: self.layer(x * x.max().item()), layer=mlp())
    theirs = module_of(lambda self, x: self.layer(x * x.max()), layer=mlp())
    assert tk.check(ours, onnx_of(theirs, X)).ok


def untidy(self, x):
    self.count += 1
    self.last, self.table = x, self.table * 2
    self.seen.append(x)
    self.layer.weight.data.mul_(0.5)
    x.add_(self.count)
    return self.dropout(self.norm(self.layer(x)))


def test_the_module_is_left_as_it_was_found():
    parts = {"layer": nn.Linear(32, 32), "norm": nn.BatchNorm1d(32), "dropout": nn.Dropout()}
    module = module_of(untidy, count=torch.zeros(1), table=torch.ones(2), seen=[], **parts).train()
    module.layer.register_forward_hook(lambda *_: None)
    exported, x = onnx_of(mlp(), X), X.clone()

    def state():
        held = [
            (m.training, sorted(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks)) for m in module.modules()
        ]
        values = {name: tensor.tolist() for name, tensor in module.state_dict().items()}
        return held, values, len(module.seen), torch.get_rng_state().tolist(), x.tolist(), torch.is_grad_enabled()

    before = state()
    report = tk.check(module, exported, inputs=(x,))
    assert state() == before
    assert report.verdict == "differ"
    assert any("training mode" in note for note in report.notes)
    assert torch.backends.mha.get_fastpath_enabled()
    module(x).sum().backward()  # nothing in it has become unfit for training


def test_state_that_the_export_froze_is_reported():
    def forward(self, x):
        self.total = self.total + x.mean(0)
        return self.layer(x + self.total)

    module = module_of(forward, total=torch.zeros(32), layer=mlp())
    report = tk.check(module, onnx_of(module_of(lambda self, x: self.layer(x + x.mean(0)), layer=mlp()), X))
    assert "only the reference keeps state" in str(report).replace("\n", " ")


def test_both_sides_draw_the_same_numbers():
    noisy = module_of(lambda self, x: self.layer(x + torch.randn_like(x)), layer=mlp())
    assert tk.check(noisy, scaled(noisy, "layer.3.weight"), inputs=(X,)).faults[0].module == "layer.3"
    assert tk.check(noisy, copy.deepcopy(noisy), inputs=(X,)).verdict == "identical"
    assert tk.check(noisy, onnx_of(mlp(), X)).verdict == "differ"


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Result:
    scores: torch.Tensor
    rest: dict


def nested(self, pair, batch, factor=1.0, mode="sum"):
    joined = pair.left - pair.right if mode == "difference" else pair.left + pair.right
    return Result(self.layer(joined * factor), {"extra": (batch["a"][0].tanh(), None)})


def test_nested_arguments_and_results():
    module = module_of(nested, layer=mlp())
    inputs = {"pair": Pair(X, X.flip(0)), "batch": {"a": [X * 2]}, "factor": 3, "mode": "difference"}

    def flat(self, a, b, c):
        return self.layer((a - b) * 3), c.tanh()

    exported = onnx_of(module_of(flat, layer=mlp()), X, X + 1, X + 2)
    report = tk.check(module, exported, inputs=inputs)
    assert report.ok
    assert [output.reference for output in report.outputs] == ["scores", "rest.extra.0"]
    assert tk.check(module, exported, inputs=tuple(inputs.values())).ok
    assert not tk.check(module, exported, inputs=inputs | {"mode": "sum"}).ok
    lost = onnx_of(module_of(lambda self, a, b: self.layer((a - b) * 3), layer=mlp()), X, X + 1)
    assert [output.candidate for output in tk.check(module, lost, inputs=inputs).outputs if not output.ok] == [None]


def test_a_lost_output_fails_though_the_export_still_computes_it():
    both = module_of(lambda self, x: (self.layer(x).tanh(), self.layer[0](x)), layer=mlp())
    assert tk.check(both, onnx_of(module_of(lambda self, x: self.layer(x).tanh(), layer=mlp()), X)).verdict == "differ"


def test_inputs_go_by_name_and_else_in_order():
    module = module_of(lambda self, x, y, z=None: x - 2 * y)
    swapped = module_of(lambda self, y, x: x - 2 * y)
    assert tk.check(module, onnx_of(swapped, X, X + 1, input_names=["y", "x"])).ok
    assert tk.check(module, onnx_of(module, X, X + 1, input_names=["a", "b"])).ok
    assert not tk.check(module, onnx_of(swapped, X, X + 1, input_names=["a", "b"])).ok


def test_the_states_of_an_lstm_are_gathered():
    lstm, states = nn.LSTM(32, 8).eval(), (torch.zeros(1, 2, 8), torch.zeros(1, 2, 8))
    exported = onnx_of(lstm, X.view(8, 2, 32), states, input_names=["input", "h0", "c0"])
    assert tk.check(lstm, exported).ok


def test_a_transposed_square_output_is_a_fault():
    x = torch.randn(2, 32, 32)
    turned = module_of(lambda self, x: self.layer(x).transpose(1, 2), layer=mlp())
    assert tk.check(mlp(), onnx_of(turned, x)).verdict == "differ"


def test_swapped_results_are_a_fault():
    ours, theirs = module_of(lambda self, x: (x.sin(), x.cos())), module_of(lambda self, x: (x.cos(), x.sin()))
    assert tk.check(ours, theirs, inputs=(X,)).verdict == "differ"
    assert tk.check(ours, onnx_of(theirs, X)).verdict == "differ"
    assert tk.check(ours, onnx_of(ours, X, output_names=["output1", "output2"])).ok


def test_the_channels_move_for_an_export_that_has_them_last():
    last = module_of(lambda self, x: self.net(x.permute(0, 3, 1, 2)), net=Net())
    exported = onnx_of(last, IMAGE.permute(0, 2, 3, 1))
    assert tk.check(Net(), exported).ok
    assert tk.check(Net(), exported, inputs=(IMAGE,)).ok


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16, torch.float64])
def test_another_float_type(kind):
    assert tk.check(mlp(), mlp().to(kind), inputs=(X,)).ok
    assert tk.check(mlp().to(kind), onnx_of(mlp(), X)).ok
    assert tk.check(mlp(), scaled(mlp(), "3.weight", 1.1).to(kind), inputs=(X,)).faults[0].module == "3"


@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"])
def test_torchao(config):
    quantization = pytest.importorskip("torchao.quantization")
    honest, wrong = mlp(), scaled(mlp(), "3.weight", 1.3)
    for module in (honest, wrong):
        quantization.quantize_(module, getattr(quantization, config)())
    assert tk.check(mlp(), honest, inputs=(X,)).verdict == "agree"
    assert [fault.module for fault in tk.check(mlp(), wrong, inputs=(X,)).faults] == ["3"]


@pytest.mark.filterwarnings("ignore")
def test_packed_dynamic_quantisation():
    honest, wrong = (torch.ao.quantization.quantize_dynamic(m, {nn.Linear}) for m in (mlp(), scaled(mlp(), "3.weight")))
    assert tk.check(mlp(), honest, inputs=(X,)).verdict == "agree"
    assert [fault.module for fault in tk.check(mlp(), wrong, inputs=(X,)).faults] == ["3"]


def test_a_compiled_module_really_runs_compiled():
    def broken(graph, examples):
        return lambda *args: [result * 1.1 for result in graph(*args)]

    module = mlp()
    report = tk.check(module, torch.compile(module, backend="eager"), inputs=(X,))
    assert report.verdict == "identical"
    assert any("compiled" in note for note in report.notes)
    assert tk.check(module, torch.compile(module, backend=broken), inputs=(X,)).verdict == "differ"


def test_torchscript_and_methods():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scripted = torch.jit.script(mlp()) if hasattr(torch.jit, "script") else mlp()
    assert tk.check(mlp().forward, scripted, inputs=(X,)).ok
    assert tk.check(scaled(mlp(), "0.bias"), scripted, inputs=(X,)).faults[0].module == "0"


def test_annotations_that_only_a_type_checker_can_resolve():
    def forward(self, x: Unimported) -> Unimported:  # noqa: F821
        return x.tanh()

    assert tk.check(module_of(forward), lambda x: np.tanh(x), inputs=(X,)).ok


def test_a_function_on_arrays():
    exported = onnx_of(module_of(lambda self, x, y: x.tanh() - y), X, X + 1)
    assert tk.check(lambda x, y: np.tanh(x) - y, exported).ok
    assert tk.check(lambda x, y: np.tanh(y) - x, exported).verdict == "differ"
    assert tk.check(lambda x, y: torch.tanh(x) - y, exported).ok
    assert tk.check(np.tanh, nn.Tanh(), inputs=X.numpy()).ok


def test_a_data_set_against_an_export(tmp_path):
    np.save(tmp_path / "data.npy", np.random.default_rng(0).standard_normal((40, 3, 8, 10)))
    for inputs in (tmp_path / "data.npy", torch.randn(40, 3, 8, 10)):
        report = tk.check(Net(), onnx_of(Net(), IMAGE), inputs=inputs)
        assert (report.ok, report.samples) == (True, 40)


def test_a_data_set_between_two_modules():
    data, labels = torch.randn(200, 32), np.arange(200) % 32
    report = tk.check(mlp(), mlp().bfloat16(), inputs=data, labels=labels)
    assert (report.ok, report.samples) == (True, 200)
    mixing = module_of(lambda self, x: x.cumsum(0))
    assert tk.check(mixing, nn.Identity(), inputs=data).verdict == "differ"


@pytest.mark.parametrize(
    ("sides", "options", "error", "words"),
    [
        ((mlp(), mlp()), {}, InputError, "declares no inputs"),
        ((mlp(),), {}, InputError, "nothing to compare"),
        ((mlp().state_dict(), mlp()), {}, InputError, "OrderedDict is not a model"),
        ((Net, mlp()), {}, InputError, "The class Net"),
        ((mlp(), mlp()), {"inputs": (X, X)}, InputError, "takes 1 positional"),
        ((mlp(), mlp()), {"inputs": (X,), "cluster": "x"}, InputError, "not on a cluster"),
        ((Net(), mlp()), {"inputs": (X,)}, ModelError, r"Net raised RuntimeError at torch_models.py:\d+"),
        ((module_of(lambda self, x: None), mlp()), {"inputs": (X,)}, ModelError, "holds no tensors"),
    ],
)
def test_errors_name_the_cause(sides, options, error, words):
    with pytest.raises(error, match=words):
        tk.check(*sides, **options)


def test_a_plain_check_imports_no_framework(examples):
    code = (
        f"import sys, tensorkind as tk; assert tk.check({str(examples / 'model.onnx')!r}, explore=False).ok; "
        "assert not {'torch', 'keras', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)

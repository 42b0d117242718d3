"""Hugging Face's folders, output classes and caches."""

import json

import pytest
from torch_models import module_of, onnx_of, scaled, torch

import tensorkind as tk
from tensorkind.errors import FileError

transformers = pytest.importorskip("transformers")
SIZES = {
    "hidden_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "vocab_size": 50,
    "initializer_range": 0.3,
}
IDS, MASK = torch.arange(12).view(2, 6), torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
FREE = {0: "batch", 1: "length"}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification(transformers.BertConfig(intermediate_size=32, **SIZES)).eval()
    model.save_pretrained(folder := tmp_path_factory.mktemp("bert"))
    return model, folder


def encoder_export(model, output):
    first = module_of(lambda self, ids, mask: self.model(input_ids=ids, attention_mask=mask)[0], model=model)
    names = ["input_ids", "attention_mask"]
    return onnx_of(first, IDS, MASK, input_names=names, output_names=[output], dynamic_axes=dict.fromkeys(names, FREE))


def test_a_folder_against_exports_with_and_without_the_head(bert):
    model, folder = bert
    assert tk.check(folder, encoder_export(model, "logits")).ok
    name = "encoder.layer.0.attention.self.key"
    report = tk.check(folder, encoder_export(scaled(model.bert, f"{name}.weight", 1.2), "last_hidden_state"))
    assert [fault.module for fault in report.faults] == [f"bert.{name}"]
    assert report.faults[0].source.startswith("modeling_bert.py:")
    assert any("pooler_output" in note for note in report.notes)


def test_a_folder_against_itself_in_bfloat16(bert):
    report = tk.check(bert[1], f"{bert[1]}@torch:bfloat16")
    assert (report.ok, report.candidate.kernels) == (True, "torch:bfloat16")
    assert report.outputs[0].is_low_precision


def test_a_folder_runs_no_code(bert, tmp_path):
    settings = json.loads((bert[1] / "config.json").read_text())
    (tmp_path / "model.safetensors").write_bytes((bert[1] / "model.safetensors").read_bytes())
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    settings["auto_map"] = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps(settings | {"architectures": ["Model"]}))
    assert tk.check(tmp_path, bert[0].bert, explore=False).ok
    (tmp_path / "config.json").write_text(json.dumps(settings | {"model_type": "own"}))
    with pytest.raises(FileError, match="brings its own code"):
        tk.check(tmp_path, bert[0])
    assert not (tmp_path / "ran").exists()


@pytest.fixture(scope="module")
def llama():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(intermediate_size=32, **SIZES)).eval()


def decoder_export(model, kept=3, *, restarts=False):
    def forward(self, ids, mask, keys, values):
        cache, extra = transformers.DynamicCache([(keys, values)]), {}
        if restarts:
            extra["position_ids"] = torch.arange(ids.shape[1])[None]
        logits = self.model(input_ids=ids, attention_mask=mask, past_key_values=cache, **extra).logits
        return (logits, cache.layers[0].keys, cache.layers[0].values)[:kept]

    past, pasts = torch.randn(2, 2, 3, 8), ["past_key_values.0.key", "past_key_values.0.value"]
    axes = {"input_ids": FREE, "attention_mask": {0: "batch", 1: "total"}} | {n: {0: "batch", 2: "past"} for n in pasts}
    outputs = ["logits", "present.0.key", "present.0.value"][:kept]
    examples = IDS, torch.ones(2, 9, dtype=torch.long), past, past + 1
    return onnx_of(
        module_of(forward, model=model), *examples, input_names=list(axes), output_names=outputs, dynamic_axes=axes
    )


def test_a_decoder_with_its_cache(llama):
    exported = decoder_export(llama)
    report = tk.check(llama, exported)
    assert report.ok
    assert any("prefill" in each for each in report.tried)
    assert tk.check(llama, decoder_export(llama, restarts=True)).verdict == "differ"
    with torch.no_grad():
        cache = llama(IDS, use_cache=True)[1]
    inputs = {"input_ids": IDS, "attention_mask": torch.ones(2, 12, dtype=torch.long), "past_key_values": cache}
    assert tk.check(llama, exported, inputs=inputs).ok
    assert cache.get_seq_length() == 6


def test_an_export_may_leave_out_a_field_but_not_a_part_of_one(llama):
    assert tk.check(llama, decoder_export(llama, kept=1), explore=False).ok
    assert tk.check(llama, decoder_export(llama, kept=2), explore=False).verdict == "differ"


def test_the_halves_of_an_encoder_decoder(tmp_path):
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    (model := transformers.T5ForConditionalGeneration(config).eval()).save_pretrained(tmp_path)
    assert tk.check(tmp_path, encoder_export(model.encoder, "last_hidden_state"), explore=False).ok
    half = module_of(lambda self, ids, seen: self.t5(decoder_input_ids=ids, encoder_outputs=(seen,))[0], t5=model)
    names = {"input_names": ["input_ids", "encoder_hidden_states"], "output_names": ["logits"]}
    assert tk.check(tmp_path, onnx_of(half, IDS, torch.randn(2, 5, 16), **names), explore=False).ok


def test_output_classes_in_a_file(bert, tmp_path):
    torch.export.save(torch.export.export(bert[0].bert, (IDS, MASK)), tmp_path / "bert.pt2")
    report = tk.check(tmp_path / "bert.pt2", encoder_export(bert[0].bert, "last_hidden_state"))
    assert report.ok
    assert any("pooler_output" in note for note in report.notes)

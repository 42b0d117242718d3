"""`diff CHECKPOINT model.gguf`. The converter's changes are written out here a second time, in another way."""

import json
from pathlib import Path

import numpy as np
import pytest
from gguf_files import HEADS, KEY_HEADS, WIDTH, interleave, llama, weights, write

import tensorkind as tk

Q, K = "model.layers.1.self_attn.q_proj.weight", "model.layers.1.self_attn.k_proj.weight"
UP, GATE = "model.layers.10.mlp.up_proj.weight", "model.layers.10.mlp.gate_proj.weight"


def diff(checkpoint, converted, *how, **options):
    """In both orders, which must come to the same."""
    tk.save("a.safetensors", checkpoint)
    write("b.gguf", converted, *how, **options)
    result, other = tk.diff("a.safetensors", "b.gguf"), tk.diff("b.gguf", "a.safetensors")
    assert (other.verdict, other.only_in_b, other.only_in_a) == (result.verdict, result.only_in_a, result.only_in_b)
    assert [(t.b_name, t.verdict) for t in other.tensors] == [(t.name, t.verdict) for t in result.tensors]
    return result


def faults(result):
    return {t.name: " ".join(cause.kind for cause in t.causes) for t in result.tensors if t.verdict == "differ"}


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_1", "MXFP4"])
def test_an_honest_conversion_agrees(kind):
    checkpoint, converted = llama()
    result = diff(checkpoint | {"model.layers.0.self_attn.rotary_emb.inv_freq": weights(8)}, converted, kind)
    assert result.ok and len(result.tensors) == len(converted)


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0"])
def test_faults_are_named(kind):
    checkpoint, converted = llama(seed=1)

    def planted(**changes):
        changed = {name.replace("_", ".", 2) + ".weight": array for name, array in changes.items()}
        return faults(diff(checkpoint, converted | changed, kind))

    assert planted(blk_1_attn_q=checkpoint[Q]) == {Q: "missing-permutation"}
    assert planted(blk_1_attn_k=interleave(checkpoint[K], HEADS)) == {K: "wrong-permutation"}
    assert planted(blk_1_attn_q=interleave(interleave(checkpoint[Q], HEADS), HEADS)) == {Q: "wrong-permutation"}
    assert planted(blk_10_ffn_up=checkpoint[GATE], blk_10_ffn_gate=checkpoint[UP]) == dict.fromkeys(
        (UP, GATE), "wrong-tensor"
    )
    assert planted(blk_10_ffn_up=checkpoint[UP] * np.float32(1.05)) == {UP: "factor"}
    assert planted(blk_10_ffn_up=checkpoint[UP][[*range(40), 0, *range(41, 96)]]) == {UP: "rows"}
    assert planted(blk_10_ffn_up=checkpoint[UP][:95]) == {UP: ""}
    del converted["blk.10.ffn_up.weight"]
    result = diff(checkpoint, converted | {"blk.2.ffn_up.weight": checkpoint[UP]}, kind)
    assert (result.verdict, result.only_in_a, result.only_in_b) == ("differ", (UP,), ("blk.2.ffn_up.weight",))


def test_an_adapter_far_below_the_rounding_shows():
    checkpoint, converted = llama()
    checkpoint[UP] = checkpoint[UP] + weights(96, 4) @ weights(4, WIDTH) / 10
    assert faults(diff(checkpoint, converted, "Q4_0")) == {UP: "other-weights"}


def test_only_llama_and_its_like_are_permuted():
    checkpoint, converted = llama()
    assert set(faults(diff(checkpoint, converted, "Q8_0", "qwen2")).values()) == {"wrong-permutation"}
    already = {"layers.1.attention.wq.weight": checkpoint[Q]}  # Meta's own checkpoints have llama.cpp's order
    assert diff(already, {"blk.1.attn_q.weight": checkpoint[Q]}, "Q8_0").ok


def test_the_checkpoint_says_how_many_heads_there_are():
    checkpoint, converted = llama()
    converted["blk.1.attn_k.weight"] = interleave(checkpoint[K], HEADS)
    Path("config.json").write_text(json.dumps({"num_attention_heads": HEADS, "num_key_value_heads": KEY_HEADS}))
    assert faults(diff(checkpoint, converted, "Q8_0", heads=(HEADS, HEADS))) == {K: "wrong-permutation"}


def test_tied_embeddings():
    checkpoint, converted = llama()
    embedding, other = converted["token_embd.weight"], weights(300, WIDTH, seed=9)
    assert diff(checkpoint | {"lm_head.weight": embedding}, converted, "Q8_0").ok
    assert diff(checkpoint, converted | {"output.weight": embedding}, "Q8_0").ok
    assert diff(checkpoint | {"lm_head.weight": other}, converted, "Q8_0").only_in_a == ("lm_head.weight",)
    assert not diff(checkpoint, converted | {"output.weight": other}, "Q8_0").ok


MATRIX, VECTOR = weights(96, 32), weights(96)
BY_KIND = np.concatenate([np.arange(96).reshape(HEADS, 3, 8)[:, kind].ravel() for kind in range(3)])


@pytest.mark.parametrize(
    ("architecture", "name", "original", "stored_name", "stored", "cause"),
    [
        ("gemma2", "model.norm.weight", VECTOR, "output_norm.weight", VECTOR + 1, "offset"),
        ("gpt2", "h.0.mlp.c_fc.weight", MATRIX[:32], "blk.0.ffn_up.weight", MATRIX[:32].T, "permuted-axes"),
        ("mamba", "backbone.layers.0.mixer.A_log", VECTOR, "blk.0.ssm_a", -np.exp(VECTOR), "missing-transform"),
        (
            "llama",
            "layers.0.self_attn.q_proj.bias",
            VECTOR,
            "blk.0.attn_q.bias",
            interleave(VECTOR, HEADS),
            "missing-permutation",
        ),
        (
            "gptneox",
            "gpt_neox.layers.0.attention.query_key_value.weight",
            MATRIX,
            "blk.0.attn_qkv.weight",
            MATRIX[BY_KIND],
            "missing-permutation",
        ),
    ],
)
def test_other_transforms(architecture, name, original, stored_name, stored, cause):
    assert diff({name: original}, {stored_name: stored}, "Q8_0", architecture).ok
    assert faults(diff({name: original}, {stored_name: original}, "Q8_0", architecture)) == {name: cause}


def test_experts_are_compared_one_by_one():
    gate, up = weights(3, 8, 32), weights(3, 8, 32, seed=1)
    names = [f"model.layers.0.mlp.experts.{number}.up_proj.weight" for number in range(3)]
    apart, how = dict(zip(names, up, strict=True)), ("Q8_0", "qwen3moe")
    assert diff(apart, {"blk.0.ffn_up_exps.weight": up}, *how).ok
    assert faults(diff(apart, {"blk.0.ffn_up_exps.weight": up[[0, 1, 1]]}, *how)) == {names[2]: "wrong-tensor"}
    assert diff(apart, {"blk.0.ffn_up_exps.weight": up[:2]}, *how).only_in_a == (names[2],)
    assert diff(apart, {"blk.0.ffn_up_exps.weight": up[[0, 1, 2, 2]]}, *how).only_in_b
    fused = {"model.layers.0.mlp.experts.gate_up_proj": np.concatenate([gate, up], 1)}
    assert diff(fused, {"blk.0.ffn_gate_exps.weight": gate, "blk.0.ffn_up_exps.weight": up}, *how).ok
    assert not diff(fused, {"blk.0.ffn_gate_exps.weight": up, "blk.0.ffn_up_exps.weight": gate}, *how).ok


def test_rope_factors_come_from_the_configuration():
    checkpoint, converted = llama()
    factors = {"rope_freqs.weight": np.float32([1, 1, 8, 8])}  # for wavelengths of 6, 63, 628 and 6283
    assert "rope_freqs" in diff(checkpoint, converted | factors).notes[0]
    scaling = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    config = {"head_dim": 8, "rope_scaling": scaling | {"original_max_position_embeddings": 202.5}}
    Path("config.json").write_text(json.dumps(config))
    blend = (202.5 / (20 * np.pi) - 1) / 3
    factors["rope_freqs.weight"][1] = 1 / ((1 - blend) / 8 + blend)
    assert diff(checkpoint, converted | factors).ok
    assert not diff(checkpoint, converted).ok
    assert not diff(checkpoint, converted | {"rope_freqs.weight": np.ones(4, np.float32)}).ok


def test_globs_match_either_name():
    diff(*llama())
    assert len(tk.diff("a.safetensors", "b.gguf", include=["blk.1.*"], exclude=["*q_proj*"]).tensors) == 5


def test_what_cannot_be_retraced_is_said():
    checkpoint, converted = llama()
    assert "itself quantised" in diff(checkpoint | {f"{UP}_scale_inv": weights(1)}, converted).doubt
    converted["blk.0.attn_qkv.weight"] = np.concatenate([converted.pop(f"blk.0.attn_{n}.weight") for n in "qkv"])
    assert diff(checkpoint, converted).verdict == "inconclusive"


def test_an_unknown_architecture_is_never_a_pass(cli):
    diff({Q: weights(WIDTH, WIDTH)}, {"blk.1.attn_q.weight": weights(WIDTH, WIDTH)}, "Q8_0", "deci")
    done = cli("diff", "a.safetensors", "b.gguf")
    assert (
        done.returncode == 2 and done.stdout.startswith("inconclusive") and "'deci' model is not known" in done.stdout
    )

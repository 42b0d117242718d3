"""Writes small GGUF files with the gguf package, and checkpoints that they could have been made from."""

import numpy as np
import pytest

gguf = pytest.importorskip("gguf")
TYPES = gguf.GGMLQuantizationType
HEADS, KEY_HEADS, WIDTH = 4, 2, 128
LLAMA_NAMES = {
    "self_attn.q_proj": ("attn_q", WIDTH),
    "self_attn.k_proj": ("attn_k", WIDTH // 2),
    "self_attn.v_proj": ("attn_v", WIDTH // 2),
    "self_attn.o_proj": ("attn_output", WIDTH),
    "mlp.gate_proj": ("ffn_gate", 96),
    "mlp.up_proj": ("ffn_up", 96),
}


def weights(*shape, seed=0):
    return (0.05 * np.random.default_rng(seed).standard_t(6, shape)).astype(np.float32)


def write(path, tensors, kind="F32", architecture="llama", *, heads=(HEADS, KEY_HEADS), tokens=0, **options):
    """Vectors stay float32, as the converter leaves them. Arrays of uint8 are blocks already."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    writer.add_head_count(heads[0])
    writer.add_head_count_kv(heads[1])
    if tokens:
        writer.add_token_list([f"token {number}" for number in range(tokens)])
    for name, array in tensors.items():
        if array.dtype == np.uint8:
            writer.add_tensor(name, array, raw_dtype=TYPES[kind])
        elif array.dtype == np.float32 and array.ndim > 1:
            writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(array), TYPES[kind]), raw_dtype=TYPES[kind])
        else:
            writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def interleave(rows, heads):
    size = len(rows) // heads
    return rows[[head * size + at // 2 + at % 2 * size // 2 for head in range(heads) for at in range(size)]]


def llama(seed=0):
    """The checkpoint's tensors, and the GGUF file's."""
    checkpoint = {"model.embed_tokens.weight": weights(300, WIDTH, seed=seed), "model.norm.weight": weights(WIDTH)}
    converted = dict(zip(("token_embd.weight", "output_norm.weight"), checkpoint.values(), strict=True))
    for layer in (0, 1, 10):
        for name, (short, rows) in LLAMA_NAMES.items():
            array = checkpoint[f"model.layers.{layer}.{name}.weight"] = weights(
                rows, WIDTH, seed=[seed, len(converted)]
            )
            heads = {"attn_q": HEADS, "attn_k": KEY_HEADS}.get(short)
            converted[f"blk.{layer}.{short}.weight"] = interleave(array, heads) if heads else array
    return checkpoint, converted

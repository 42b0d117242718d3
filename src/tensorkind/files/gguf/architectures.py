"""What llama.cpp's converter does to a Hugging Face checkpoint's tensors, for each architecture that is known here."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorkind.errors import InputError
from tensorkind.files.limits import subject
from tensorkind.files.tensors import Tensor
from tensorkind.files.views import computed, part, rearranged
from tensorkind.numerics.explain import Cause


class Heads(NamedTuple):
    query: int
    key: int


@dataclass(frozen=True)
class Transform:
    names: str  # a pattern for the ends of the checkpoint's names
    apply: Callable[[Tensor, Heads], Tensor]
    omitted: Cause  # what it means if the GGUF file has the tensor as it was

    def applies_to(self, name: str) -> bool:
        return re.search(rf"(?:{self.names})$", name) is not None


def regrouped(tensor: Tensor, sizes: tuple[int, int, int], axes: tuple[int, int, int]) -> Tensor:
    """Splits the first axis into `sizes`, of which one is -1, and puts those in the order `axes`."""
    groups = -math.prod(sizes)
    if not groups:
        raise InputError("neither the GGUF file nor a config.json beside the checkpoint gives the number of heads")
    if not (tensor.size and tensor.shape) or tensor.shape[0] % groups:
        raise InputError(f"the rows of {subject(tensor.name)} cannot be shared out among the model's attention heads")
    return rearranged(tensor, lambda rows: rows.reshape(*sizes, tensor.size // len(rows)).transpose(*axes, 3))


def interleaved(tensor: Tensor, heads: int) -> Tensor:
    """Hugging Face rotates each head's row i with row i + n/2, and llama.cpp each row with the next."""
    return regrouped(tensor, (heads, 2, -1), (0, 2, 1))


INTERLEAVE = Transform(
    r"[qk]_proj\.(?:weight|bias)",
    lambda tensor, heads: interleaved(tensor, heads.query if "q_proj." in tensor.name else heads.key),
    Cause(
        "missing-permutation",
        "the permutation of Q and K is missing: the GGUF file has the checkpoint's order of rows, "
        "but llama.cpp needs the two halves of each head interleaved",
    ),
)
_GATHER_QKV = Transform(
    r"query_key_value\.(?:weight|bias)",
    lambda tensor, heads: regrouped(tensor, (heads.query, 3, -1), (1, 0, 2)),
    Cause("missing-permutation", "the permutation is missing: Q, K and V alternate by head, but must follow in turn"),
)
_TRANSPOSE = Transform(
    r"\.(?:c_attn|c_proj|c_fc)\.weight",
    lambda tensor, _: rearranged(tensor, np.transpose, tensor.shape[::-1]),
    Cause("permuted-axes", "the GGUF file has the checkpoint's Conv1D weight, but llama.cpp needs it transposed"),
)
_NORM_PLUS_ONE = Transform(
    r"norm\.weight",
    lambda tensor, _: computed(tensor, lambda weight: weight + 1),
    Cause("offset", "the GGUF file has the checkpoint's norm weight, but llama.cpp needs 1 added to it"),
)
_EXPONENTIATE = Transform(
    r"\.A_log",
    lambda tensor, _: computed(tensor, lambda logarithm: -np.exp(logarithm)),
    Cause("missing-transform", "the GGUF file has A_log, but llama.cpp needs -exp(A_log)"),
)

_RENAMED_ONLY = """bert cohere2 command-r exaone exaone4 lfm2 olmo2 olmoe phi2 phi3 qwen2 qwen2moe qwen2vl qwen3
    qwen3moe qwen3vl seed_oss starcoder starcoder2 t5 t5encoder"""
TRANSFORMS: dict[str, tuple[Transform, ...]] = {
    **dict.fromkeys(_RENAMED_ONLY.split(), ()),
    **dict.fromkeys(("llama", "arcee", "granite", "minicpm", "mistral3", "olmo", "smollm3"), (INTERLEAVE,)),
    **dict.fromkeys(("gemma", "gemma2", "gemma3", "nemotron"), (_NORM_PLUS_ONE,)),
    "gpt2": (_TRANSPOSE,),
    "gptneox": (_GATHER_QKV,),
    "mamba": (_EXPONENTIATE,),
}

# Masks and tables that the runtime makes for itself.
BUFFERS = re.compile(r"(?:\.(?:attn|attention)\.(?:masked_)?bias|rotary_emb\.inv_freq|embeddings\.position_ids)$")
# Weights that the converter leaves out: other modalities, which get a file of their own, and BERT's training heads.
LEFT_OUT = re.compile(
    r"(?:^|\.)(?:visual|vision_\w+|audio_\w+|\w*projector|connector)\.|^(?:\w+\.)?pooler\.dense\.|^cls\.|^vocab_"
)
_QUANTISED = re.compile(r"\.(?:qweight|weight_packed|weight_scale\w*|weight\.absmax)$")
_FUSED = re.compile(r"\.(?:attn_qkv|ffn_gate_up\w*)\.")
BERT_HEAD = re.compile(r"lm_head\.")


def doubt(architecture: str, unused: Sequence[str], unmade: Sequence[str]) -> str | None:
    """Why the conversion cannot be retraced, given the checkpoint's and the GGUF file's unpaired tensors."""
    if architecture not in TRANSFORMS:
        return (
            f"What the converter does to a {architecture!r:.40} model is not known here. Tensors were compared as they "
            "stand, so a difference may be intended, and equal tensors may lack a change that llama.cpp needs."
        )
    if scales := next(filter(_QUANTISED.search, unused), None):
        return (
            f"The checkpoint is itself quantised, with tensors such as {scales!r:.80}, and its weights were not "
            "dequantised. Compare with the checkpoint that it was made from."
        )
    if unused and (fused := next(filter(_FUSED.search, unmade), None)):
        return (
            f"The GGUF file fuses tensors that the checkpoint has apart, as in {fused!r:.80}; those were not compared."
        )
    return None


def trimmed(tensor: Tensor, stored: Tensor, architecture: str, vocabulary: int | None) -> Tensor:
    """Without the rows that no input reaches: Gemma's beyond its tokenizer, and RoBERTa's first two positions."""
    if len(tensor.shape) != 2 or tensor.shape[1:] != stored.shape[1:]:
        return tensor
    extra = tensor.shape[0] - stored.shape[0]
    if (architecture, stored.name, extra) == ("bert", "position_embd.weight", 2):
        return part(tensor, extra * tensor.shape[1], stored.shape)
    if (architecture, stored.name) == ("gemma3", "token_embd.weight") and extra > 0 and stored.shape[0] == vocabulary:
        return part(tensor, 0, stored.shape)
    return tensor


ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")


def rope_tensors(config: Mapping[str, Any]) -> dict[str, Tensor]:
    """The tensors that the converter makes from config.json: what each rotary frequency is divided by."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope = rope.get("full_attention", rope)
    factors = [None, rope.get("long_factor"), rope.get("short_factor")]
    if rope.get("rope_type", rope.get("type")) == "llama3":
        width = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        base = rope.get("rope_theta") or config.get("rope_theta", 10000)
        turns = rope["original_max_position_embeddings"] / (2 * math.pi * base ** (np.arange(0, width, 2) / width))
        # Frequencies that turn often within the original context are kept, slow ones are scaled, and others blended.
        kept = np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (0, 1))
        factors[0] = 1 / (kept + (1 - kept) / rope["factor"])
    named = zip(ROPE_TENSORS, factors, strict=True)
    return {name: Tensor.of(name, np.array(values, np.float32)) for name, values in named if values is not None}

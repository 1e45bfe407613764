"""Phi-3 and Phi-4: Llama with fused projections, and rope that may be partial or LongRoPE."""

from dataclasses import replace
from functools import partial

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.families.known import llama
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    rotary = rope(m, partial=True, renamed={"su": "longrope", "yarn": "longrope"})
    if rotary.rope.scaling == "longrope":
        # `generate` drops its cache where the long factors take over. A GGUF has one set of factors throughout.
        rotary = rotary._replace(rope=replace(rotary.rope, refill=True))
    window = None if m.gguf else m.config.optional_size("sliding_window")
    return attention(m, x, rotary, fused="stacked", window=window)


FAMILY = Family(
    decoder(mixer, partial(gated_ffn, fused=True)),
    defaults=llama.BASE
    | {
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    },
    gguf=Gguf(inert=("attention.sliding_window",), partial_rope=True, rope_factors="long"),
)

"""GLM-4: biases on Q, K and V, rope on adjacent pairs of half a head, and gate and up in one matrix."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.classic import partial_rope
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.families.known import llama
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    return attention(m, x, partial_rope(m, adjacent=True), bias=m.config.flag("attention_bias"), out_bias=False)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    return gated_ffn(m, x, fused=True, scales=False)


FAMILY = Family(
    decoder(mixer, ffn),
    defaults=llama.BASE
    | {"vocab_size": 151552, "intermediate_size": 13696, "num_hidden_layers": 40, "num_key_value_heads": 2}
    | {"head_dim": 128, "max_position_embeddings": 131072, "rms_norm_eps": 1.5625e-7, "attention_bias": True}
    | {"partial_rotary_factor": 0.5},
    gguf=Gguf(partial_rope=True),
)

"""Helium: Llama with rope on adjacent pairs, and never a bias on the attention's output."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import llama
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    return attention(m, x, rope(m, adjacent=True), bias=m.config.flag("attention_bias"), out_bias=False)


FAMILY = Family(
    decoder(mixer, llama.ffn),
    defaults=llama.BASE
    | {"vocab_size": 48000, "hidden_size": 2560, "intermediate_size": 7040, "num_hidden_layers": 24}
    | {"num_attention_heads": 20, "num_key_value_heads": 20, "head_dim": 128, "max_position_embeddings": 4096}
    | {"rms_norm_eps": 1e-8, "rope_theta": 100000.0, "attention_bias": False, "mlp_bias": False},
)

"""Seed-OSS: Llama with a key of its own for the bias of the attention's output."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.families.known import llama
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    return attention(m, x, rope(m), bias=m.config.flag("attention_bias"), out_bias=m.config.flag("attention_out_bias"))


FAMILY = Family(
    decoder(mixer, llama.ffn),
    defaults=llama.BASE
    | {"vocab_size": 155136, "intermediate_size": 27648, "num_hidden_layers": 64, "max_position_embeddings": 524288}
    | {"num_attention_heads": 80, "num_key_value_heads": 8, "head_dim": 128}
    | {"attention_bias": True, "attention_out_bias": False, "mlp_bias": False},
    gguf=Gguf(names={"post_attention_layernorm": "post_attention_norm"}, unscaled=("mlp.",)),
)

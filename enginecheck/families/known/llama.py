"""Llama. Its GGUF architecture also holds Mistral, without the window, and Mixtral."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.experts import experts, routing
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.program import TracedTensor

BASE = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    return attention(m, x, rope(m), bias=m.config.flag("attention_bias"))


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    if m.gguf and m.config.count("num_experts"):
        return experts(m, x, routing(m), m.config.size("intermediate_size"))
    return gated_ffn(m, x, bias=m.config.flag("mlp_bias"))


FAMILY = Family(
    decoder(mixer, ffn),
    defaults=BASE | {"attention_bias": False, "mlp_bias": False},
    gguf=Gguf(
        inert=("attention.sliding_window",),
        optional_biases=("self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
        permuted=True,
        rope_factors="either",
    ),
)

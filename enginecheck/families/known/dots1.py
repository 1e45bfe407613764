"""dots.llm1: Qwen3's attention with DeepSeek-V3's experts."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.layers import FULL, SLIDING, layer_type, window_if
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import deepseek_v3, llama
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    upper = c.get("sliding_window") is not None and m.layer >= c.count("max_window_layers", 0)
    window = window_if(m, layer_type(m, SLIDING if upper else FULL) == SLIDING)
    return attention(m, x, rope(m), bias=c.flag("attention_bias"), qk_norm="head", window=window)


FAMILY = Family(
    decoder(mixer, deepseek_v3.ffn),
    defaults=llama.BASE
    | {"vocab_size": 152064, "hidden_size": 4608, "intermediate_size": 10944, "num_hidden_layers": 62}
    | {"num_key_value_heads": 32, "attention_bias": False}
    | {"sliding_window": 4096, "max_window_layers": 62, "layer_types": None}
    | dict.fromkeys(("n_routed_experts", "n_shared_experts", "num_experts_per_tok"))
    | {"moe_intermediate_size": 1408, "first_k_dense_replace": 0}
    | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0, "norm_topk_prob": False},
    keys=deepseek_v3.FAMILY.keys,
    aliases={"num_local_experts": "n_routed_experts"},
)

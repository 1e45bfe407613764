"""Hy3: Qwen3's attention, one dense layer, then sigmoid-routed experts beside a shared one."""

from functools import partial

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.experts import experts, listed_as_sparse, routing, with_shared
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.rope import rope
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import deepseek_v3, llama
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    return attention(m, x, rope(m), bias=m.config.flag("attention_bias"), qk_norm="head")


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    if not listed_as_sparse(m, m.layer > 0):
        return gated_ffn(m, x, bias=c.flag("mlp_bias"))
    width, bias = c.size("moe_intermediate_size"), m.weight("mlp.e_score_correction_bias", c.size("num_experts"))
    how = routing(m, "sigmoid", eps=1e-20, scale=c.number("router_scaling_factor"))
    shared = width * c.count("num_shared_experts") or c.size("intermediate_size")  # 0 is taken for no width given
    return with_shared(m, x, experts(m, x, how, width, choice_bias=bias), shared, bias=c.flag("mlp_bias"))


FAMILY = Family(
    partial(deepseek_v3.forward, mixer=mixer, ffn=ffn),
    defaults={**llama.FAMILY.defaults, "vocab_size": 120832, "intermediate_size": 13312, "num_hidden_layers": 80}
    | {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 131072}
    | {"rms_norm_eps": 1e-5, "rope_theta": 11158840.0, "mlp_layer_types": None, "router_scaling_factor": 2.826}
    | {"num_experts": 192, "num_experts_per_tok": 8, "num_shared_experts": 1, "moe_intermediate_size": 1536},
    inert=("enable_moe_fp32_combine",),
    aliases={"num_local_experts": "num_experts"},
    renamed={"mlp.gate": "mlp.router.gate", "mlp.e_score_correction_bias": "mlp.expert_bias"}
    | {"mlp.shared_experts": "mlp.shared_mlp"},
)

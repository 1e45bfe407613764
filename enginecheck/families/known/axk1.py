"""A.X K1: DeepSeek-V3 with a norm after each mixture of experts."""

from functools import partial

from enginecheck.families.blocks.experts import listed_as_sparse
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.stream import norm
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import deepseek_v3
from enginecheck.program import TracedTensor


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c, role = m.config, "mlp.post_mlp_layernorm"
    unlisted = c.get("mlp_layer_types") is None
    sparse = unlisted and m.layer >= c.count("first_k_dense_replace") and not m.layer % c.size("moe_layer_freq")
    if listed_as_sparse(m, sparse):
        return norm(m, deepseek_v3.sparse(m, x), role)
    if m.has(f"{role}.weight"):  # the published checkpoint has one in its dense layer too
        m.inert[m.name(f"{role}.weight")] = (m.hidden,)
    return gated_ffn(m, x)


FAMILY = Family(
    partial(deepseek_v3.forward, ffn=ffn),
    defaults=deepseek_v3.SIZES
    | deepseek_v3.LATENT
    | {"vocab_size": 163840, "num_attention_heads": 64, "num_key_value_heads": 64, "max_position_embeddings": 32768}
    | {"n_routed_experts": 192, "rope_interleave": True}
    | {"mlp_layer_types": None, "first_k_dense_replace": 1, "moe_layer_freq": 1},
    inert=("qk_head_dim",),
    keys=deepseek_v3.FAMILY.keys,
    aliases={"num_local_experts": "n_routed_experts"},
    renamed={"mlp.post_mlp_layernorm": "post_mlp_layernorm"},
)

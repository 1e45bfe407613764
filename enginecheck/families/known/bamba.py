"""Bamba: Llama with Mamba-2 in place of attention in all but the listed layers."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.recurrent import NO_STEP_LIMITS, mamba2, mamba_head_size
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import llama
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    if c.get("attn_layer_indices") is None or m.layer not in c.items("attn_layer_indices"):
        return mamba2(m, x, mamba_head_size(m))
    if c.get("partial_rotary_factor") != 0.5:
        raise c.invalid("partial_rotary_factor", "0.5, which transformers puts in its place")
    return attention(m, x, rope(m, partial=True), bias=c.flag("attention_bias"))


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    return gated_ffn(m, x, bias=m.config.flag("mlp_bias"))


MAMBA = {"mamba_n_heads": 128, "mamba_d_head": "auto", "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4} | {
    "mamba_expand": 2,
    "mamba_conv_bias": True,
    "mamba_proj_bias": False,
    "time_step_limit": NO_STEP_LIMITS,
}
BASE = {**llama.BASE, **MAMBA, "vocab_size": 128000, "intermediate_size": 14336, "num_key_value_heads": 8} | {
    "rms_norm_eps": 1e-5,
    "attention_bias": False,
    "mlp_bias": False,
    "layers_block_type": None,
}

FAMILY = Family(
    decoder(mixer, ffn),
    defaults=BASE | {"max_position_embeddings": 262144, "attn_layer_indices": None, "partial_rotary_factor": 0.5},
    inert=("mamba_chunk_size", "num_logits_to_keep", "z_loss_coefficient"),
    keys={"num_heads": "mamba_n_heads", "n_groups": "mamba_n_groups", "state_size": "mamba_d_state"}
    | {"conv_kernel": "mamba_d_conv", "expand": "mamba_expand"}
    | {"use_conv_bias": "mamba_conv_bias", "use_bias": "mamba_proj_bias"},
    aliases={"layer_types": "layers_block_type"},
    names={"mixer": "mamba", "mlp": "feed_forward"}
    | {"post_attention_layernorm": "pre_ff_layernorm", "norm": "final_layernorm"},
)

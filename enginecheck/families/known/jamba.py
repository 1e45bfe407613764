"""Jamba: Mamba 1 with inner norms, attention without rope in some layers, and experts in some."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.experts import experts, routing
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.mamba import GGUF_KEYS, GGUF_NAMES, inner_width, mamba
from enginecheck.families.blocks.stream import decoder, norm
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.program import TracedTensor


def is_at(m: Builder, kind: str) -> bool:
    c, period = m.config, m.config.size(f"{kind}_layer_period")
    if c.count(f"{kind}_layer_offset") >= period:
        raise c.invalid(f"{kind}_layer_offset", f"less than the period, {period}")
    return m.layer % period == c.count(f"{kind}_layer_offset")


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    attends = m.config.count("num_key_value_heads", 1) > 0 if m.gguf else is_at(m, "attn")
    return attention(m, x, None) if attends else mamba(m, x, inner_width(m), norm)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    if m.has("mlp.gate.weight") if m.gguf else is_at(m, "expert") and m.config.count("num_experts") > 1:
        return experts(m, x, routing(m, normalize=False), m.config.size("intermediate_size"))
    return gated_ffn(m, x)


FAMILY = Family(
    decoder(mixer, ffn),
    defaults={"vocab_size": 65536, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    | {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": None, "max_position_embeddings": 262144}
    | {"hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": False}
    | {"num_experts": 16, "num_experts_per_tok": 2, "expert_layer_period": 2, "expert_layer_offset": 1}
    | {"attn_layer_period": 8, "attn_layer_offset": 4, "mamba_d_state": 16, "mamba_d_conv": 4, "mamba_expand": 2}
    | {"mamba_dt_rank": "auto", "mamba_conv_bias": True, "mamba_proj_bias": False}
    | {"layer_types": None},  # always derived, so that a stray sliding_window does not trim the cache
    inert=("use_mamba_kernels", "use_mambapy", "use_associative_scan", "num_logits_to_keep"),
    keys={"state_size": "mamba_d_state", "conv_kernel": "mamba_d_conv", "expand": "mamba_expand"}
    | {"time_step_rank": "mamba_dt_rank", "use_conv_bias": "mamba_conv_bias", "use_bias": "mamba_proj_bias"},
    aliases={"num_local_experts": "num_experts"},
    names={"mixer": "mamba", "mlp": "feed_forward", "mlp.gate": "feed_forward.router"}
    | {"post_attention_layernorm": "pre_ff_layernorm", "norm": "final_layernorm"},
    gguf=Gguf(
        keys=GGUF_KEYS,
        names=GGUF_NAMES,
        unscaled=("mlp.",),
        counts=("num_experts", "num_experts_per_tok"),
    ),
)

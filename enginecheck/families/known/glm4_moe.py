"""GLM-4.5: attention with rope on half of each head, and DeepSeek-V3's experts."""

from functools import partial

from enginecheck.families.blocks import sections
from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.rope import rope
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.families.known import deepseek_v3
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    stored = m.has("self_attn.q_norm.weight") or m.has("self_attn.k_norm.weight")
    normed = stored if m.gguf else c.flag("use_qk_norm")
    fused = "self_attn.qkv_proj" in m.family.names and not m.has("self_attn.q_proj.weight")  # as Sarvam publishes it
    return attention(
        m,
        x,
        sections.sectioned_rope(m, False, partial=True) if sections.has_sections(m) else rope(m, partial=True),
        bias=c.flag("attention_bias"),
        out_bias=False,
        fused="stacked" if fused else None,
        qk_norm="head" if normed else None,
    )


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    return gated_ffn(m, x) if m.layer < m.config.count("first_k_dense_replace") else deepseek_v3.sparse(m, x)


SIZES = (
    deepseek_v3.SIZES
    | {"vocab_size": 151552, "hidden_size": 4096, "intermediate_size": 10944, "num_hidden_layers": 46}
    | {"num_attention_heads": 96, "num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5}
    | {"n_routed_experts": 128, "moe_intermediate_size": 1408, "n_group": 1, "topk_group": 1}
    | {"routed_scaling_factor": 1.0}
)

FAMILY = Family(
    partial(deepseek_v3.forward, mixer=mixer, ffn=ffn),
    defaults=SIZES
    | {"partial_rotary_factor": 0.5, "use_qk_norm": False, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1},
    keys=deepseek_v3.FAMILY.keys,
    aliases=deepseek_v3.FAMILY.aliases,
    gguf=Gguf(
        draft_blocks=True,
        keys=deepseek_v3.GGUF_KEYS | sections.KEYS,
        defaults=deepseek_v3.GGUF_DEFAULTS,
        inert=deepseek_v3.GGUF_INERT,
        names={"post_attention_layernorm": "post_attention_norm"},
        partial_rope=True,
    ),
)

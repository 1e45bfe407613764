"""The GGUF architecture `afmoe`. Every fourth layer has no rope, whichever layers have a window."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.experts import with_shared
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.layers import slides, window_if
from enginecheck.families.blocks.rope import from_gguf, head_size, rope, stored_factor
from enginecheck.families.builder import Builder
from enginecheck.families.family import Architecture, Family, Gguf
from enginecheck.families.known import afmoe, deepseek_v3
from enginecheck.families.spelling import WINDOW_KEYS
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c, window = m.config, window_if(m, slides(m, 4))
    c.size("sliding_window")  # the graph needs the cache for windows
    local = c.positive("rope_local_base_freq", c.positive("rope_theta"))
    # The layers with a window take the factor even where the type of scaling is none.
    rotary = from_gguf(m, head_size(m), local, stored_factor(m)) if window else rope(m)
    return attention(m, x, rotary if (m.layer + 1) % 4 else None, qk_norm="head", window=window, gate="value")


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    width, shared = c.size("moe_intermediate_size"), c.count("n_shared_experts")
    if m.layer < c.count("first_k_dense_replace"):
        return gated_ffn(m, x)
    return with_shared(m, x, deepseek_v3.routed(m, x), shared * width)


FAMILY = Family(
    lambda m: afmoe.forward(m, mixer, ffn),
    defaults={"hidden_act": "silu", "mup_enabled": True},
    gguf=Gguf(
        keys=deepseek_v3.GGUF_KEYS,
        defaults=deepseek_v3.GGUF_DEFAULTS,
        inert=deepseek_v3.GGUF_INERT,
        names={"post_attention_layernorm": "post_attention_norm", "self_attn.gate_proj": "attn_gate"}
        | {"pre_mlp_layernorm": "ffn_norm", "post_mlp_layernorm": "post_ffw_norm"},
        partial_rope=True,
        unscaled=("mlp.", "self_attn.gate_proj"),
    ),
)
ARCHITECTURE = Architecture("afmoe", "afmoe", reads=(*WINDOW_KEYS, "expert_gating_func"), family=FAMILY)

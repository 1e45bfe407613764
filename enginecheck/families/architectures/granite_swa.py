"""The GGUF architecture `granite_swa`, which has one theta for all layers, and may have experts."""

from functools import partial

from enginecheck.families.blocks.attention import attention, heads
from enginecheck.families.blocks.experts import experts, routing
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.layers import window_if
from enginecheck.families.blocks.rope import rope
from enginecheck.families.builder import Builder
from enginecheck.families.family import Architecture, Family, Gguf
from enginecheck.families.known import granite
from enginecheck.families.spelling import WINDOW_KEYS
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c, rotary = m.config, rope(m)
    rotated = c.get("rope_pattern") is None or c.items("rope_pattern", m.depth)[m.layer]
    window = window_if(m, bool(c.items("sliding_window_pattern", m.depth)[m.layer]))
    scale = granite.factor(m, "attention_multiplier", heads(m).size ** -0.5)
    return attention(m, x, rotary if rotated else None, scale=scale, window=window, sinks=True)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    if not c.count("num_experts"):
        return gated_ffn(m, x)
    routed, width = experts(m, x, routing(m), c.size("intermediate_size")), c.count("shared_intermediate_size")
    return routed + gated_ffn(m, x, module="shared_mlp", width=width, fused=True) if width else routed


_FACTORS = {
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "attention_multiplier": "attention.scale",
}

FAMILY = Family(
    partial(granite.forward, mixer=mixer, ffn=ffn),
    defaults={"hidden_act": "silu"},
    gguf=Gguf(
        keys={**_FACTORS, "logits_scaling": "logit_scale", "rope_pattern": "attention.rope_pattern"}
        | {"shared_intermediate_size": "expert_shared_feed_forward_length"},
        defaults={**dict.fromkeys(_FACTORS, 0.0), "rope_pattern": None, "shared_intermediate_size": 0},
        names={"shared_mlp.gate_up_proj": "ffn_up_shexp", "shared_mlp.down_proj": "ffn_down_shexp"},
        inert=("rope.freq_base_swa",),
        optional_biases=("self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
        permuted=True,
        rope_factors="either",
        fused_banks=True,
        counts=("sliding_window", "shared_intermediate_size"),
    ),
)
ARCHITECTURE = Architecture("granite_swa", "granite_swa", reads=WINDOW_KEYS, family=FAMILY)

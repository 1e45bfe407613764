"""LFM3: LFM2 with a norm after each block, windows in some layers, and a gate on each head of attention."""

from enginecheck.families.blocks.attention import Gate, attention
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.layers import FULL, SLIDING, layer_type, window_if
from enginecheck.families.blocks.recurrent import short_conv
from enginecheck.families.blocks.rope import Rotary, by_layer_type, from_gguf, head_size
from enginecheck.families.blocks.stream import embedding, head, norm
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.families.known.lfm2 import CONV
from enginecheck.program import TracedTensor

_GATE = "self_attn.g_proj"
_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
}


def kind_of(m: Builder) -> str:
    c = m.config
    if m.gguf:
        sliding = c.items("sliding_window_pattern", m.depth)[m.layer]
        return CONV if not c.count("num_key_value_heads", 1) else SLIDING if sliding else FULL
    usual = FULL if m.layer % 4 == 2 else SLIDING if m.layer and m.layer % 4 == 0 else CONV
    return layer_type(m, usual, (FULL, SLIDING, CONV))


def rope_of(m: Builder, kind: str) -> Rotary:
    size = head_size(m)
    if not m.gguf:
        return by_layer_type(m, kind, size)
    if kind == SLIDING:
        return from_gguf(m, size, m.config.positive("rope_local_base_freq"), 1.0)
    return from_gguf(m, size)._replace(divisors=m.weight("/rope_freqs.weight", size // 2))


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c, kind = m.config, kind_of(m)
    window, length = window_if(m, kind == SLIDING), c.size("conv_L_cache")
    if kind == CONV:
        return short_conv(m, x, length, c.flag("conv_bias"))
    bias, rotary = c.flag("attention_bias"), rope_of(m, kind)
    gate: Gate | None = "head" if c.flag("use_attention_gate") else None
    return attention(m, x, rotary, bias=bias, qk_norm="head", window=window, gate=gate, gate_role=_GATE)


def forward(m: Builder) -> TracedTensor:
    x = embedding(m)
    for _ in m.layers():
        after = m.has("post_operator_norm.weight") if m.gguf else m.config.flag("use_sandwich_norm")
        y = mixer(m, norm(m, x, "input_layernorm"))
        x = x + (norm(m, y, "post_operator_norm") if after else y)
        y = gated_ffn(m, norm(m, x, "post_attention_layernorm"), function="silu")
        x = x + (norm(m, y, "post_ffn_norm") if after else y)
    return head(m, norm(m, x, "norm"))


FAMILY = Family(
    forward,
    defaults={"vocab_size": 128000, "hidden_size": 2048, "intermediate_size": 7680, "num_hidden_layers": 24}
    | {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128, "max_position_embeddings": 128000}
    | {"norm_eps": 1e-5, "tie_word_embeddings": True, "conv_bias": False, "conv_L_cache": 7, "attention_bias": False}
    | {"layer_types": None, "sliding_window": 256, "use_sandwich_norm": True, "use_attention_gate": True}
    | {"rope_parameters": _ROPES},
    aliases={"rms_norm_eps": "norm_eps"},
    names={"norm": "embedding_norm", "input_layernorm": "operator_norm", "post_attention_layernorm": "ffn_norm"}
    | {
        f"mlp.{name}_proj": f"feed_forward.{stored}"
        for name, stored in {"gate": "w1", "up": "w3", "down": "w2"}.items()
    },
    renamed={_GATE: "self_attn.gate_proj"},
    gguf=Gguf(
        keys={"conv_L_cache": "shortconv.l_cache"},
        names={"conv": "shortconv", "self_attn.gate_proj": "attn_gate", _GATE: "attn_gate"}
        | {"post_operator_norm": "post_attention_norm", "post_ffn_norm": "post_ffw_norm"},
    ),
)

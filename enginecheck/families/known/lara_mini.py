"""Lara 4 Mini: Gated DeltaNet, attention with a window and rope, and attention with neither; experts in every layer."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.experts import expert_width, experts, routing, with_shared
from enginecheck.families.blocks.layers import FULL, LINEAR, SLIDING, layer_type, window_if
from enginecheck.families.blocks.recurrent import delta_net
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.program import TracedTensor

_PATTERN = (LINEAR, SLIDING, LINEAR, FULL, SLIDING)


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    kind, rotary = layer_type(m, _PATTERN[m.layer % len(_PATTERN)], (FULL, SLIDING, LINEAR)), rope(m)
    if kind == LINEAR:
        return delta_net(m, x)
    window, bias = window_if(m, kind == SLIDING), m.config.flag("attention_bias")
    return attention(m, x, rotary if window else None, bias=bias, qk_norm="head", window=window)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    routed = experts(m, x, routing(m, normalize=c.flag("norm_topk_prob")), expert_width(m))
    return with_shared(m, x, routed, c.count("shared_expert_intermediate_size"), "mlp.shared_expert")


FAMILY = Family(
    decoder(mixer, ffn),
    defaults={"vocab_size": 151936, "hidden_size": 1024, "num_hidden_layers": 34, "max_position_embeddings": 131072}
    | {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128, "attention_bias": False}
    | {"linear_num_key_heads": 8, "linear_num_value_heads": 16, "linear_conv_kernel_dim": 4}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "layer_types": None, "sliding_window": 512}
    | {"num_experts": 128, "num_experts_per_tok": 4, "norm_topk_prob": True}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
    | {"hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": True},
    names={"linear_attn.in_proj_all": "linear_attn.in_proj"},
    renamed={"linear_attn.norm": "linear_attn.out_norm"},
)

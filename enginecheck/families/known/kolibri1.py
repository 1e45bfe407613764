"""Kolibri 1: a norm on each side of a block, rope only where there is a window, and experts ranked by biased logits."""

from dataclasses import replace

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.experts import experts, routing, with_shared
from enginecheck.families.blocks.layers import slides, window_if
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import Sublayer, embedding, head, norm, sandwich
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    rotary, window = rope(m), window_if(m, slides(m, 5))
    rotates = window or m.config.get("sliding_window") is None
    return attention(m, x, rotary if rotates else None, qk_norm="head", window=window)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    how = replace(routing(m, "sigmoid", normalize=c.flag("norm_topk_prob")), biased_logits=True)
    routed = experts(m, x, how, c.size("moe_intermediate_size"), choice_bias=True)
    return with_shared(m, x, routed, c.count("shared_expert_intermediate_size"))


def forward(m: Builder, mixer: Sublayer = mixer, ffn: Sublayer = ffn) -> TracedTensor:
    x = embedding(m)
    for _ in m.layers():
        x = x + sandwich(m, x, mixer, "input_layernorm", "post_self_attn_layernorm")
        x = x + sandwich(m, x, ffn, "post_attention_layernorm", "post_mlp_layernorm")
    return head(m, norm(m, x, "norm"))


FAMILY = Family(
    forward,
    defaults={"vocab_size": 128000, "hidden_size": 2560, "num_hidden_layers": 50, "max_position_embeddings": 262144}
    | {"num_attention_heads": 48, "num_key_value_heads": 4, "head_dim": 128, "sliding_window": 513, "layer_types": None}
    | {"num_experts": 384, "num_experts_per_tok": 6, "norm_topk_prob": False}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
    | {"hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": False},
    aliases={"num_local_experts": "num_experts"},
    renamed={"post_self_attn_layernorm": "post_attn_norm", "post_mlp_layernorm": "post_ffn_norm"}
    | {"mlp.gate.e_score_correction_bias": "moe.router.expert_bias"},
)

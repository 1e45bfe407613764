"""AFMoE (Trinity): a norm on each side of a block, gated attention, and rope only in the layers with a window."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.experts import experts, routing, with_shared
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.layers import patterned_window
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import Sublayer, embedding, head, norm, sandwich
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import llama
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    period = c.size("global_attn_every_n_layers") if c.get("layer_types") is None else 1
    rotary, window = rope(m), patterned_window(m, period)
    bias = c.flag("attention_bias")
    return attention(m, x, rotary if window else None, bias=bias, qk_norm="head", window=window, gate="value")


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    if m.layer < c.count("num_dense_layers"):
        return gated_ffn(m, x)
    how, width = routing(m, "sigmoid", eps=1e-20, scale=c.number("route_scale")), c.size("moe_intermediate_size")
    return with_shared(m, x, experts(m, x, how, width, choice_bias=True), c.count("num_shared_experts") * width)


def forward(m: Builder, mixer: Sublayer = mixer, ffn: Sublayer = ffn) -> TracedTensor:
    x = embedding(m, scale=m.hidden**0.5 if m.config.flag("mup_enabled") else 1.0)
    for _ in m.layers():
        x = x + sandwich(m, x, mixer, "input_layernorm", "post_attention_layernorm")
        x = x + sandwich(m, x, ffn, "pre_mlp_layernorm", "post_mlp_layernorm")
    return head(m, norm(m, x, "norm"))


FAMILY = Family(
    forward,
    defaults=llama.BASE
    | {"vocab_size": 200192, "hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16}
    | {"head_dim": 128, "max_position_embeddings": 16384, "rms_norm_eps": 1e-5, "attention_bias": False}
    | {"num_experts": 64, "num_experts_per_tok": 6, "num_shared_experts": 2, "moe_intermediate_size": 1408}
    | {"num_dense_layers": 1, "route_scale": 1.0, "mup_enabled": False}
    | {"global_attn_every_n_layers": 4, "sliding_window": 1024, "layer_types": None},
    names={"mlp.gate": "mlp.router.gate", "mlp.gate.e_score_correction_bias": "mlp.expert_bias"},
)

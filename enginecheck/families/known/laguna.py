"""Laguna: attention behind a softplus gate, whose heads and rope differ by layer, and experts beside a shared one."""

from enginecheck.families.blocks import layer_ropes
from enginecheck.families.blocks.attention import HeadSizes, attention, heads
from enginecheck.families.blocks.experts import experts, listed_as_sparse, routing, with_shared
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.layers import FULL, SLIDING, layer_type, window_if
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import llama
from enginecheck.program import TracedTensor

_ROPES = {FULL: {"rope_theta": 5e5, "partial_rotary_factor": 0.5}, SLIDING: {"rope_theta": 1e4}}


def layer_heads(m: Builder) -> HeadSizes:
    c, key = m.config, "num_attention_heads_per_layer"
    if c.get(key) is None:
        return heads(m)
    count, shared = c.items(key, m.depth)[m.layer], c.size("num_key_value_heads")
    if type(count) is not int or count < 1 or count % shared:
        raise c.invalid(key, f"a list of multiples of the {shared} KV heads")
    return HeadSizes(count, shared, c.size("head_dim"))


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c, h, kind = m.config, layer_heads(m), layer_type(m, FULL)
    return attention(
        m,
        x,
        layer_ropes.required_rope(m, kind, h.size, partial=True),
        shape=h,
        bias=c.flag("attention_bias"),
        qk_norm="head",
        window=window_if(m, kind == SLIDING),
        gate="head" if c.get("gating") is True or c.get("gating") == "per-head" else "value",
        gate_activation="softplus",
    )


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    if c.flag("moe_apply_router_weight_on_input"):
        raise c.invalid("moe_apply_router_weight_on_input", "false")
    if not listed_as_sparse(m, m.layer > 0):
        return gated_ffn(m, x)
    if c.number("moe_router_logit_softcapping") > 0:
        m.refuse("ffn.unknown", "a cap on the router's logits", "moe_router_logit_softcapping")
    how = routing(m, "sigmoid", scale=c.number("moe_routed_scaling_factor"))
    routed = experts(m, x, how, c.size("moe_intermediate_size"), choice_bias=True)
    return with_shared(m, x, routed, c.count("shared_expert_intermediate_size"))


FAMILY = Family(
    decoder(mixer, ffn),
    defaults=llama.BASE
    | layer_ropes.defaults(_ROPES)
    | {"vocab_size": 100352, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 40}
    | {"num_attention_heads": 48, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 131072}
    | {"attention_bias": False, "gating": True, "sliding_window": 512}
    | dict.fromkeys(("layer_types", "mlp_layer_types", "num_attention_heads_per_layer"))
    | {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
    | {"shared_expert_intermediate_size": 512, "moe_routed_scaling_factor": 1.0}
    | {"moe_apply_router_weight_on_input": False, "moe_router_logit_softcapping": 0.0},
    names={"self_attn.gate_proj": "self_attn.g_proj"},
    renamed={"mlp.gate.e_score_correction_bias": "mlp.experts.e_score_correction_bias"}
    | {"mlp.shared_experts": "mlp.shared_expert"},
)

"""Ling 3: Kimi Delta Attention with a bounded decay, latent attention with a gate on each head, and clamped experts."""

from enginecheck.families.blocks.experts import banks, listed_as_sparse, routing, stored_as
from enginecheck.families.blocks.ffn import activation, gated_ffn
from enginecheck.families.blocks.kimi_delta import by_channel, kimi_delta
from enginecheck.families.blocks.latent import latent_attention
from enginecheck.families.blocks.layers import FULL, LINEAR, layer_type
from enginecheck.families.blocks.stream import embedding, pre_norm_layers
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import deepseek_v3, kimi_linear, sarvam_moe
from enginecheck.program import TracedTensor

# The config class derives each of these from the second key, and saves it. One that is stated wins.
_LINEAR = {"linear_num_heads": "num_attention_heads", "linear_head_dim": "head_dim"}
_LINEAR |= {"linear_conv_kernel_dim": "short_conv_kernel_size"}
_LIMITS = {"swiglu_limits": "expert_swiglu_limit_list", "swiglu_limits_shared": "share_expert_swiglu_limit_list"}


def linear_attention(m: Builder, x: TracedTensor) -> TracedTensor:
    def role(name: str) -> str:
        return stored_as(m, f"self_attn.{name}", f"self_attn.forget_gate.{name}")

    c = m.config
    heads, size, length = (c.size(key if c.given(key) else source) for key, source in _LINEAR.items())
    step = m.linear(x, role("f_proj.weight").removesuffix(".weight"), heads * size)
    step, rate = step + m.weight(role("dt_bias"), heads * size), m.weight(role("A_log"), heads).exp()
    if c.flag("kda_safe_gate"):
        if (bound := c.number("kda_lower_bound")) > 0:
            raise c.invalid("kda_lower_bound", "at most 0")
        decay = (step * by_channel(rate, size)).sigmoid() * bound
    else:
        decay = step.softplus() * by_channel(-rate, size)
    gate = m.linear(x, "self_attn.g_proj", heads * size)
    module = "attention" if m.has("attention.o_proj.weight") else "self_attn"  # as published, or as saved again
    return kimi_delta(m, x, module, decay.split_heads(heads), gate, length)


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    period = c.size("layer_group_size") if c.get("layer_types") is None else 1
    if layer_type(m, LINEAR if (m.layer + 1) % period else FULL, (FULL, LINEAR)) == LINEAR:
        return linear_attention(m, x)
    rank, bias = c.optional_size("q_lora_rank"), c.flag("attention_bias")
    return latent_attention(m, x, adjacent=True, bias=bias, q_rank=rank, gate="self_attn.g_proj")


def limit(m: Builder, key: str) -> float | None:
    return None if m.config.get(key) is None else m.config.numbers(key, m.depth, least=0)[m.layer] or None


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    if not listed_as_sparse(m, m.layer >= c.count("first_k_dense_replace")):
        return gated_ffn(m, x)
    count, width, scale = c.size("num_experts"), c.size("moe_intermediate_size"), c.number("routed_scaling_factor")
    how = routing(m, "sigmoid", normalize=c.flag("norm_topk_prob"), eps=1e-20, scale=scale, grouped=True)
    weights = m.linear(x, "mlp.gate", count).route(how, m.weight("mlp.gate.e_score_correction_bias", count))
    own, shared = (limit(m, key) for key in _LIMITS.values())
    routed = x.experts(weights, banks(m, width), activation=activation(m), limit=own, late_limit=True)
    width *= c.size("n_shared_experts")
    return routed + gated_ffn(m, x, module="mlp.shared_experts", width=width, limit=shared, late_limit=True)


def forward(m: Builder) -> TracedTensor:
    sarvam_moe.require_table_prefix(m)
    m.leave_draft_layers(m.config.count("num_nextn_predict_layers"))
    return kimi_linear.untied_head(m, pre_norm_layers(m, embedding(m), mixer, ffn))


FAMILY = Family(
    forward,
    defaults={"vocab_size": 157184, "hidden_size": 2560, "intermediate_size": 6144, "num_hidden_layers": 42}
    | {"num_attention_heads": 32, "num_key_value_heads": 32, "max_position_embeddings": 262144, "rope_theta": 6e6}
    | {"hidden_act": "silu", "rms_norm_eps": 1e-6, "attention_bias": False, "tie_word_embeddings": False}
    | {**deepseek_v3.LATENT, "q_lora_rank": None, "layer_types": None, "layer_group_size": 6}
    | {"head_dim": 128, "short_conv_kernel_size": 4, "kda_safe_gate": True, "kda_lower_bound": -5.0}
    | {"num_local_experts": 512, "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    | {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "norm_topk_prob": True}
    | {"mlp_layer_types": None, "first_k_dense_replace": 2, "num_nextn_predict_layers": 1}
    | dict.fromkeys(_LIMITS.values()),
    inert=("qk_head_dim", "mtp_loss_scaling_factor"),
    aliases=kimi_linear.ALIASES | _LIMITS | {"num_mtp_layers": "num_nextn_predict_layers"},
    renamed={"embed_tokens": "word_embeddings", "self_attn": "attention", "self_attn.o_proj": "attention.dense"}
    | {"mlp.gate.e_score_correction_bias": "mlp.gate.expert_bias"},
)

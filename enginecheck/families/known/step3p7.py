"""Step 3.7: a gate on each head, heads and rope that differ by layer, and SwiGLU clamped after its activation."""

from enginecheck.families.blocks import step
from enginecheck.families.blocks.attention import HeadSizes, attention
from enginecheck.families.blocks.experts import banks, routing
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.layers import SLIDING, window_if
from enginecheck.families.blocks.stream import embedding, head, pre_norm_layers
from enginecheck.families.builder import Builder
from enginecheck.families.family import LANGUAGE_MODEL, Family, Norms, Wrapper
from enginecheck.families.known import llama
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c, kind = m.config, step.layer_types(m)[m.layer]
    if c.get("gating") is not True and c.get("gating") != "per-head":
        raise c.invalid("gating", "true or per-head")
    h = HeadSizes(step.query_heads(m, kind), c.size("num_key_value_heads"), c.size("head_dim"))
    scale, window = c.positive("query_pre_attn_scalar", h.size) ** -0.5, window_if(m, kind == SLIDING)
    rotary, bias = step.rotary(m, kind, h.size), c.flag("attention_bias")
    return attention(m, x, rotary, shape=h, bias=bias, qk_norm="head", scale=scale, window=window, gate="head")


def routed(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    count, width = c.size("num_experts"), c.size("moe_intermediate_size")
    how = routing(m, "sigmoid", scale=c.number("moe_router_scaling_factor"))
    weights = m.linear(x, "mlp.gate", count).route(how, m.weight("mlp.gate.e_score_correction_bias", count))
    if m.has("mlp.experts.gate_up_proj"):
        stored = banks(m, width)
    else:
        gate, up = (m.weight(f"moe.{name}_proj.weight", count, width, m.hidden) for name in ("gate", "up"))
        stored = gate, up, m.weight("mlp.experts.down_proj", count, m.hidden, width)
    return x.experts(weights, stored, limit=step.limit(m, "swiglu_limits"), late_limit=True)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    def dense(module: str, key: str) -> TracedTensor:
        width, bias, limit = m.config.size(key), m.config.flag("mlp_bias"), step.limit(m, "swiglu_limits_shared")
        return gated_ffn(m, x, module=module, width=width, function="silu", bias=bias, limit=limit, late_limit=True)

    if step.is_sparse(m):
        return routed(m, x) + dense("mlp.shared_experts", "share_expert_dim")
    return dense("mlp", "intermediate_size")


def forward(m: Builder) -> TracedTensor:
    m.leave_draft_layers(m.config.count("num_nextn_predict_layers"))
    return head(m, pre_norm_layers(m, embedding(m), mixer, ffn))


_TEXT = Family(
    forward,
    defaults=llama.BASE
    | {"vocab_size": 128815, "intermediate_size": 11264, "num_hidden_layers": 45, "num_attention_heads": 64}
    | {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 128000, "rms_norm_eps": 1e-5}
    | {"n_routed_experts": 288, "num_experts_per_tok": 8, "moe_intermediate_size": 1280, "share_expert_dim": 1280}
    | {"moe_router_scaling_factor": 1.0, "attention_bias": False, "mlp_bias": False, "gating": True}
    | {"num_nextn_predict_layers": 0, "rope_theta": 10000.0}
    | dict.fromkeys(("layer_types", "sliding_window", "query_pre_attn_scalar", "swiglu_limits", "swiglu_limits_shared"))
    | dict.fromkeys(("per_layer_config", "num_sliding_attention_heads", "attention_other_setting"))
    | dict.fromkeys(("mlp_layer_types", "moe_layers_enum", "moe_layer_freq"))
    | dict.fromkeys(("rope_parameters", "rope_scaling", "partial_rotary_factors")),
    # The config class overwrites num_local_experts with n_routed_experts.
    inert=("num_local_experts", "num_mtp_layers", "mtp_layer_types", "mtp_mlp_layer_types"),
    keys={"num_experts": "n_routed_experts"},
    aliases={
        "num_attention_groups": "num_key_value_heads",
        "moe_num_experts": "n_routed_experts",
        "moe_top_k": "num_experts_per_tok",
        "share_expert_dims": "share_expert_dim",
    },
    norms=Norms(plus_one=True),
    names={"self_attn.gate_proj": "self_attn.g_proj"},
    renamed={
        "mlp.gate": "moe.gate",
        "mlp.gate.e_score_correction_bias": "moe.router_bias",
        "mlp.experts.down_proj": "moe.down_proj.weight",
        "mlp.shared_experts": "share_expert",
    },
)

FAMILY = Wrapper(
    "step3p5",
    own=_TEXT,
    bodies=("model.", *LANGUAGE_MODEL),
    more_bodies=("model.model.language_model.",),
    heads=("lm_head",),
    left_out={r"(model\.)?(vision_model|vit_large_projector|multi_modal_projector)\.": "the vision tower"},
    outer={"tie_word_embeddings": False},
    inert=("projector_bias",),
    flat=True,
    once_flat=True,
)

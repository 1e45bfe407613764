"""The GGUF architecture `bailingmoe3`, of Ling 3. A layer without KV heads is recurrent."""

from enginecheck.families.blocks.experts import banks
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.gguf_layers import CONSTANTS, EXPERT_KEYS, absent, is_dense, stated_routing
from enginecheck.families.blocks.kimi_delta import by_channel, kimi_delta
from enginecheck.families.blocks.latent import latent_attention
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Architecture, Family, Gguf
from enginecheck.families.known import deepseek_v3
from enginecheck.program import TracedTensor


def linear_attention(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    heads, size, length = map(c.size, ("num_attention_heads", "linear_head_dim", "linear_conv_kernel_dim"))
    step = m.linear(x, "linear_attn.f_proj", heads * size) + m.weight("linear_attn.dt_bias", heads * size)
    decay = (step * by_channel(m.weight("linear_attn.A_log", heads, 1), size)).sigmoid() * c.number("kda_lower_bound")
    gate = m.linear(x, "linear_attn.g_proj", heads * size)
    return kimi_delta(m, x, "linear_attn", decay.split_heads(heads), gate, length)


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    if not c.flag("kda_safe_gate"):
        raise c.invalid("kda_safe_gate", "true")
    if c.number("kda_lower_bound") >= 0:
        raise c.invalid("kda_lower_bound", "below 0")
    for key in ("key_length_mla", "value_length_mla"):
        c.size(key)
    if not c.count("num_key_value_heads", 1):
        return linear_attention(m, x)
    rotary, rank = rope(m, c.size("qk_rope_head_dim"), adjacent=True), c.count("q_lora_rank") or None
    return latent_attention(m, x, adjacent=True, bias=False, q_rank=rank, gate="self_attn.gate_proj", plain_rope=rotary)


def limit(m: Builder, key: str) -> float | None:
    """The key has one bound for all blocks, or one for each."""
    c = m.config
    single = isinstance(c.get(key), float)
    bound = c.number(key) if single else c.numbers(key, c.size("num_hidden_layers"))[m.layer]
    return bound if bound > 1e-6 else None


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c, own, shared = m.config, limit(m, "swiglu_clamp_exp"), limit(m, "swiglu_clamp_shexp")
    if is_dense(m):
        return gated_ffn(m, x, limit=shared, late_limit=True)
    count, width, how = c.size("num_experts"), c.size("moe_intermediate_size"), stated_routing(m, None, eps=1e-20)
    weights = m.linear(x, "mlp.gate", count).route(how, m.weight("mlp.gate.e_score_correction_bias", count))
    routed = x.experts(weights, banks(m, width), limit=own, late_limit=True)
    width = c.count("shared_intermediate_size") or width * max(c.count("n_shared_experts"), 1)
    return routed + gated_ffn(m, x, module="mlp.shared_experts", width=width, limit=shared, late_limit=True)


_LINEAR = {f"{name}_proj": f"attn_{name}" for name in "qkv"} | {f"{n}_conv1d": f"ssm_conv1d_{n}" for n in "qkv"}
_LINEAR |= {"f_proj": "ssm_f_a", "g_proj": "ssm_g_a", "b_proj": "ssm_beta", "A_log": "ssm_a", "dt_bias": "ssm_dt.bias"}
_LINEAR |= {"o_norm": "ssm_norm", "o_proj": "attn_output"}
_LIMITS = ("swiglu_clamp_exp", "swiglu_clamp_shexp")

GGUF = Gguf(
    keys=EXPERT_KEYS
    | {key: key for key in _LIMITS}
    | {key: f"attention.{key}" for key in ("key_length_mla", "value_length_mla")}
    | {"qk_rope_head_dim": "rope.dimension_count", "linear_conv_kernel_dim": "ssm.conv_kernel"}
    | {"linear_head_dim": "kda.head_dim", "kda_safe_gate": "kda.safe_gate", "kda_lower_bound": "kda.gate_lower_bound"},
    defaults={**absent("shared_intermediate_size", "routed_scaling_factor", "norm_topk_prob")}
    | {**dict.fromkeys(_LIMITS, 0.0), "kda_safe_gate": True, "q_lora_rank": 0},
    inert=(*deepseek_v3.GGUF_INERT, "attention.value_length"),
    names={f"linear_attn.{role}": name for role, name in _LINEAR.items()} | {"self_attn.gate_proj": "attn_gate"},
    counts=("moe_intermediate_size", "n_shared_experts", "expert_gating_func", "kv_lora_rank", "linear_head_dim"),
    unscaled=("linear_attn.", "self_attn.", "mlp.", "//output"),
    unbiased=("self_attn.q_proj",),
    draft_blocks=True,
)
READS = ("ssm.conv_kernel", "rope.dimension_sections", "expert_gating_func")
FAMILY = Family(decoder(mixer, ffn), defaults=CONSTANTS, gguf=GGUF)
ARCHITECTURE = Architecture("bailingmoe3", "bailing_hybrid", READS, FAMILY)

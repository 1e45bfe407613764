"""The GGUF architecture `step35`. The layers without a window rotate half as many values, and only they are scaled."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.experts import bank_factors, banks, routing, stored_scoring
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.layers import window_if
from enginecheck.families.blocks.rope import Rotary, from_gguf, head_size
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.config import MOST, GgufConfig
from enginecheck.families.family import Architecture, Family, Gguf, Norms
from enginecheck.families.known import deepseek_v3
from enginecheck.families.spelling import WINDOW_KEYS
from enginecheck.program import TracedTensor

_LIMITS = ("swiglu_clamp_exp", "swiglu_clamp_shexp")


def rotary(m: Builder, pattern: list[bool]) -> Rotary:
    c, size = m.config, head_size(m)
    if size % 4 or c.size("rotary_dim", size) != size:
        raise c.invalid("rotary_dim" if c.given("rotary_dim") else "head_dim", "the head size, and a multiple of 4")
    local = from_gguf(m, size, c.positive("rope_local_base_freq", 1e4), 1.0)
    full = from_gguf(m, size // 2, dims_key="full_rotary_dim")  # no key of the file sets this width
    if c.text("rope_type") == "longrope":
        raise c.invalid("rope_type", "none, linear or yarn")
    # The stored divisors are as long as the widest rope needs.
    name, length = "/rope_freqs.weight", size // 2 if any(pattern[: m.depth]) else size // 4
    if pattern[m.layer]:
        m.inert |= {m.name(name): (length,)} if m.has(name) else {}
        return local
    return full._replace(divisors=m.weight(name, length).narrow(0, 0, size // 4) if m.has(name) else None)


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    pattern = list(map(bool, c.items("sliding_window_pattern", c.size("num_hidden_layers"))))
    c.size("sliding_window")
    return attention(m, x, rotary(m, pattern), qk_norm="head", window=window_if(m, pattern[m.layer]), gate="head")


def limit(m: Builder, key: str) -> float | None:
    c = m.config
    listed = isinstance(c, GgufConfig) and c.types.get(c.path(key)) == "array[f32]"
    value = c.numbers(key, c.size("num_hidden_layers"), -MOST)[m.layer] if listed else c.number(key)
    return value if 1e-6 < value <= MOST else None


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    width, shared = c.size("moe_intermediate_size"), c.count("share_expert_dim")
    routed_limit, dense_limit = (limit(m, key) for key in _LIMITS)
    if not m.has("mlp.gate.weight"):
        return gated_ffn(m, x, limit=dense_limit, late_limit=True)
    count, scale = c.size("num_experts"), c.number("routed_scaling_factor") or 1.0
    how = routing(m, stored_scoring(m, "sigmoid"), normalize=c.flag("norm_topk_prob"), scale=scale)
    weights = m.linear(x, "mlp.gate", count).route(how, m.optional("mlp.gate.e_score_correction_bias", count))
    stored = banks(m, width)
    routed = x.experts(weights, stored, limit=routed_limit, late_limit=True, factors=bank_factors(m, stored))
    width = shared or c.size("share_expert_dim")
    return routed + gated_ffn(m, x, module="mlp.shared_experts", width=width, limit=dense_limit, late_limit=True)


FAMILY = Family(
    decoder(mixer, ffn),
    defaults={"hidden_act": "silu", "full_rotary_dim": None},
    norms=Norms(plus_one=True),
    gguf=Gguf(
        keys=deepseek_v3.GGUF_KEYS
        | {"share_expert_dim": "expert_shared_feed_forward_length"}
        | {key: key for key in _LIMITS},
        defaults=deepseek_v3.GGUF_DEFAULTS | {"share_expert_dim": 0} | dict.fromkeys(_LIMITS, 0.0),
        inert=(*deepseek_v3.GGUF_INERT, "moe_every_n_layers"),
        names={"self_attn.gate_proj": "attn_gate"},
        head="required",
        unscaled=("mlp.", "self_attn.gate_proj"),
        draft_blocks=True,
    ),
)
ARCHITECTURE = Architecture("step35", "step3p7", reads=(*WINDOW_KEYS, "expert_gating_func"), family=FAMILY)

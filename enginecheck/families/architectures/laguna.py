"""The GGUF architecture `laguna`. The gate's shape says whether it is by head, and YaRN's betas count."""

from enginecheck.families.blocks.attention import Gate, attention, heads
from enginecheck.families.blocks.experts import experts, with_shared
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.gguf_layers import (
    CONSTANTS,
    EXPERT_KEYS,
    absent,
    is_dense,
    local_theta,
    slides_by,
    stated_routing,
)
from enginecheck.families.blocks.layers import window_if
from enginecheck.families.blocks.rope import Rotary, from_gguf, head_size
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Architecture, Family, Gguf
from enginecheck.families.known import deepseek_v3
from enginecheck.families.spelling import WINDOW_KEYS
from enginecheck.program import Rope, TracedTensor


def layer_rope(m: Builder, sliding: bool) -> Rotary:
    c, size = m.config, head_size(m)
    whole = from_gguf(m, size, rotations=(c.positive("beta_fast"), c.positive("beta_slow")))
    theta, dims = local_theta(m), c.size("local_rotary_dim", whole.rope.dims)
    if dims % 2 or dims > size:
        raise c.invalid("local_rotary_dim", f"an even number up to the head size, {size}")
    return Rotary(Rope(dims, theta)) if sliding else whole


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    window = window_if(m, slides_by(m, 4, full_first=True) and m.config.count("sliding_window") > 0)
    stored = m.tensors.get(m.name("self_attn.gate_proj.weight"))
    by_head = stored is None or stored.shape[:1] == (heads(m).q,)
    gate: Gate = "head" if by_head else "value"
    rotary = layer_rope(m, window is not None)
    return attention(m, x, rotary, qk_norm="head", window=window, gate=gate, gate_activation="softplus")


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    if is_dense(m):
        return gated_ffn(m, x)
    c, width = m.config, m.config.size("moe_intermediate_size")
    routed = experts(m, x, stated_routing(m), width, choice_bias=True)
    return with_shared(m, x, routed, c.count("shared_intermediate_size") or width * c.size("n_shared_experts"))


GGUF = Gguf(
    keys=EXPERT_KEYS
    | {"local_rotary_dim": "rope.dimension_count_swa"}
    | {key: f"rope.scaling.yarn_{key}" for key in ("beta_fast", "beta_slow")},
    defaults={**absent(*EXPERT_KEYS.keys() - {"first_k_dense_replace"}), "n_shared_experts": 1, "sliding_window": 0}
    | {"local_rotary_dim": None, "beta_fast": 32.0, "beta_slow": 1.0},
    inert=deepseek_v3.GGUF_INERT,
    names={"self_attn.gate_proj": "attn_gate"},
    counts=("moe_intermediate_size", "n_shared_experts", "shared_intermediate_size"),
    unscaled=("mlp.", "self_attn.gate_proj", "//output"),
    partial_rope=True,
)
FAMILY = Family(decoder(mixer, ffn), defaults=CONSTANTS, gguf=GGUF)
ARCHITECTURE = Architecture("laguna", "laguna", (*WINDOW_KEYS, "expert_gating_func"), FAMILY)

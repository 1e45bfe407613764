"""The GGUF architecture `cohere2moe`: rope in the dense layers and in those with a window, and RMSNorm if stated."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.experts import experts
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.gguf_layers import CONSTANTS, EXPERT_KEYS, absent, is_dense, slides_by, stated_routing
from enginecheck.families.blocks.layers import window_if
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import embedding, head, norm
from enginecheck.families.builder import Builder
from enginecheck.families.config import ConfigError
from enginecheck.families.family import Architecture, Family, Gguf, Norms
from enginecheck.families.known import cohere, deepseek_v3
from enginecheck.families.spelling import EPSILON_KEYS, WINDOW_KEYS
from enginecheck.program import TracedTensor


def ffn(m: Builder, x: TracedTensor) -> list[TracedTensor]:
    c = m.config
    if is_dense(m):
        return [gated_ffn(m, x)]
    width = c.count("moe_intermediate_size") or c.size("intermediate_size")
    routed, shared = experts(m, x, stated_routing(m), width), c.count("n_shared_experts")
    if not shared:
        return [routed]
    width = c.count("shared_intermediate_size") or shared * width
    return [routed * 0.5, gated_ffn(m, x, module="mlp.shared_experts", width=width) * 0.5]


def forward(m: Builder) -> TracedTensor:
    c, x, rotary = m.config, embedding(m), rope(m, adjacent=True)
    if not c.given("rms_norm_eps") and not c.given("layer_norm_eps"):
        raise ConfigError(c.path("layer_norm_eps"), f"{c.path('layer_norm_eps')} is missing")
    c.number("layer_norm_eps")
    c.number("rope_local_base_freq", 0.0)  # llama.cpp loads it, and uses the model's base
    style = Norms() if c.number("rms_norm_eps") else cohere.FAMILY.norms
    for _ in m.layers():
        y, window = norm(m, x, "input_layernorm", style), window_if(m, slides_by(m, 4, full_first=True))
        x = x + sum(ffn(m, y), attention(m, y, rotary if window or is_dense(m) else None, window=window))
    return head(m, norm(m, x, "norm", style), scale=c.number("logit_scale") or 1.0)


GGUF = Gguf(
    keys=EXPERT_KEYS | {"logit_scale": "logit_scale"},
    defaults={**absent(*EXPERT_KEYS.keys() - {"first_k_dense_replace"}), "rms_norm_eps": 0.0, "layer_norm_eps": 0.0},
    inert=deepseek_v3.GGUF_INERT,
    counts=("sliding_window", "moe_intermediate_size", "n_shared_experts", "shared_intermediate_size"),
    unscaled=("//output",),
    fused_banks=True,
    draft_blocks=True,
)
READS = (*WINDOW_KEYS, *EPSILON_KEYS, "expert_gating_func")
ARCHITECTURE = Architecture("cohere2moe", "cohere2_moe", READS, Family(forward, defaults=CONSTANTS, gguf=GGUF))

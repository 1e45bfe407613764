"""The GGUF architecture `mellum`: experts in every layer, and a rope that is never scaled where there is a window."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.experts import expert_width, experts
from enginecheck.families.blocks.gguf_layers import CONSTANTS, EXPERT_KEYS, local_theta, slides_by, stated_routing
from enginecheck.families.blocks.layers import window_if
from enginecheck.families.blocks.rope import Rotary, rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Architecture, Family, Gguf
from enginecheck.families.spelling import WINDOW_KEYS
from enginecheck.program import Rope, TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    rotary, theta = rope(m), local_theta(m)
    window = window_if(m, slides_by(m, 4) and m.config.count("sliding_window") > 0)
    return attention(m, x, Rotary(Rope(rotary.rope.dims, theta)) if window else rotary, qk_norm="head", window=window)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    return experts(m, x, stated_routing(m, None, scaled=False), expert_width(m))


GGUF = Gguf(
    keys=EXPERT_KEYS,
    defaults={"norm_topk_prob": True, "expert_gating_func": 1, "sliding_window": 0},
    inert=("feed_forward_length",),
    head="required",
    draft_blocks=True,
)
FAMILY = Family(decoder(mixer, ffn), defaults=CONSTANTS, gguf=GGUF)
ARCHITECTURE = Architecture("mellum", "mellum", (*WINDOW_KEYS, "expert_gating_func"), FAMILY)

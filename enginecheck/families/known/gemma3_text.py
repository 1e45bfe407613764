"""Gemma 3: Gemma 2 with norms on queries and keys in place of the cap on scores, and a rope for each kind of layer."""

from dataclasses import replace

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.layers import FULL, SLIDING, patterned_window
from enginecheck.families.blocks.rope import Rotary, by_layer_type, from_gguf, head_size
from enginecheck.families.builder import Builder
from enginecheck.families.family import Gguf
from enginecheck.families.known import gemma, gemma2
from enginecheck.program import TracedTensor
from enginecheck.program.task import GENERATE


def layer_rope(m: Builder, sliding: bool, size: int) -> Rotary:
    c = m.config
    if m.gguf:
        local = c.positive("rope_local_base_freq", 10000.0)
        return from_gguf(m, size, local, factor=1.0) if sliding else from_gguf(m, size)
    thetas = {FULL: c.get("rope_theta"), SLIDING: c.get("rope_local_base_freq")}
    return by_layer_type(m, SLIDING if sliding else FULL, size, thetas)


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    window = patterned_window(m, period=6 if m.gguf else c.size("sliding_window_pattern", 6))
    if m.task == GENERATE:
        gemma.require_causal(m)
    elif gemma.asks_both_ways(m):
        m.causal, window = False, window and window // 2
    rotary = layer_rope(m, window is not None, head_size(m))
    scale = gemma2.score_scale(m, depth_of_27b=62)
    return attention(m, x, rotary, bias=c.flag("attention_bias"), qk_norm="head", scale=scale, window=window)


def logit_cap(m: Builder) -> float | None:
    return (m.config.number("final_logit_softcapping", least=0) or None) if m.gguf else gemma2.logit_cap(m)


FAMILY = replace(
    gemma2.FAMILY,
    forward=lambda m: gemma2.forward(m, mixer, logit_cap),
    defaults={
        **gemma2.FAMILY.defaults,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "use_bidirectional_attention": False,
        "final_logit_softcapping": None,
        "attn_logit_softcapping": None,  # declared, and never applied
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
    gguf=Gguf(
        defaults={"final_logit_softcapping": 0.0, "sliding_window": 0},
        inert=("attn_logit_softcapping", "rope.freq_base"),  # the latter where every layer has a window
        names=gemma2.SANDWICH_NAMES,
        partial_rope=True,
    ),
)

"""The GGUF architecture `kolibri1`, which chooses its experts by itself, and so has no groups."""

from dataclasses import replace
from functools import partial

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.experts import experts, with_shared
from enginecheck.families.blocks.gguf_layers import CONSTANTS, EXPERT_KEYS, listed, stated_routing
from enginecheck.families.blocks.layers import window_if
from enginecheck.families.blocks.rope import from_gguf, head_size, stored_factor
from enginecheck.families.builder import Builder
from enginecheck.families.family import Architecture, Family, Gguf
from enginecheck.families.known import kolibri1
from enginecheck.families.spelling import WINDOW_KEYS
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    rotary, window = from_gguf(m, head_size(m), factor=stored_factor(m)), window_if(m, listed(m))
    return attention(m, x, rotary if window else None, qk_norm="head", window=window)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    if c.count("n_shared_experts") != 1:
        raise c.invalid("n_shared_experts", "1")
    how = replace(stated_routing(m, None, scaled=False), groups=1, keep=1, group_top=1, biased_logits=True)
    routed = experts(m, x, how, c.size("moe_intermediate_size"), choice_bias=True)
    return with_shared(m, x, routed, c.size("shared_intermediate_size"))


GGUF = Gguf(
    keys=EXPERT_KEYS,
    inert=("feed_forward_length",),
    names={"post_self_attn_layernorm": "post_attention_norm", "post_mlp_layernorm": "post_ffw_norm"},
    head="required",
    unscaled=("mlp.",),
    partial_rope=True,
)
FAMILY = Family(partial(kolibri1.forward, mixer=mixer, ffn=ffn), defaults=CONSTANTS, gguf=GGUF)
ARCHITECTURE = Architecture("kolibri1", "kolibri1", (*WINDOW_KEYS[:2], "expert_gating_func"), FAMILY)

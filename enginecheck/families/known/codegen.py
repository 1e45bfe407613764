"""CodeGen: GPT-J with one matrix that holds Q, V and K, in that order, for each quarter of the heads."""

from dataclasses import replace

from enginecheck.families.blocks.attention import mask
from enginecheck.families.blocks.classic import even_heads
from enginecheck.families.builder import Builder
from enginecheck.families.known import gptj
from enginecheck.program import TracedTensor

SHARDS = 4


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    h, rotary = even_heads(m), gptj.fixed_rope(m)
    if m.hidden % SHARDS:
        raise m.config.invalid("hidden_size", f"a multiple of {SHARDS}")
    parts = m.projection("self_attn.qkv_proj", 3 * m.hidden).split(*[m.hidden // SHARDS] * 3, groups=SHARDS)
    q, v, k = (part(x).split_heads(h.q) for part in parts)
    return m.linear(rotary(q).attend(rotary(k), v, mask=mask(m)).merge_heads(), "self_attn.o_proj", m.hidden)


FAMILY = replace(
    gptj.FAMILY,
    forward=lambda m: gptj.forward(m, mixer),
    inert=("n_ctx",),
    names={**gptj.FAMILY.names, "self_attn.qkv_proj": "attn.qkv_proj"},
)

"""The GGUF architecture `starcoder`: GPT-2, usually with one KV head."""

from dataclasses import replace
from functools import partial

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.classic import require_stacked_qkv
from enginecheck.families.builder import Builder
from enginecheck.families.family import Architecture, Gguf
from enginecheck.families.known import gpt2
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    require_stacked_qkv(m)
    return attention(m, x, None, bias=True, fused="stacked")


FAMILY = replace(gpt2.FAMILY, forward=partial(gpt2.forward, mixer=mixer), transposed=False, gguf=Gguf())
ARCHITECTURE = Architecture("starcoder", "gpt_bigcode", family=FAMILY)

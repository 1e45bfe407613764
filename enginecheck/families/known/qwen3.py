"""Qwen3: Qwen2 with a norm on each head's queries and keys in place of the biases."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.families.known import qwen2
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    return attention(m, x, rope(m), bias=m.config.flag("attention_bias"), qk_norm="head", window=qwen2.window(m))


FAMILY = Family(
    decoder(mixer, gated_ffn),
    defaults={**qwen2.FAMILY.defaults, "head_dim": 128, "attention_bias": False},
    gguf=Gguf(inert=("attention.sliding_window",)),
)

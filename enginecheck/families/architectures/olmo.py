"""The GGUF architecture `olmo`, in which the norms' epsilon is a key."""

from functools import partial

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.rope import rope
from enginecheck.families.builder import Builder
from enginecheck.families.family import Architecture, Family, Gguf, Norms
from enginecheck.families.known import olmo
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    clip = m.config.number("clip_qkv")
    return attention(m, x, rope(m), clip=clip if clip > 0 else None)


FAMILY = Family(
    partial(olmo.forward, mixer=mixer),
    defaults={"hidden_act": "silu"},
    norms=Norms("layer", "layer_norm_eps"),
    gguf=Gguf(keys={"clip_qkv": "attention.clamp_kqv"}, defaults={"clip_qkv": 0.0}, permuted=True, unscaled=("mlp.",)),
)
ARCHITECTURE = Architecture("olmo", "olmo", family=FAMILY)

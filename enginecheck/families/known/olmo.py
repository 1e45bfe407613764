"""OLMo: Llama with LayerNorm that has no weights, and a bound on queries, keys and values."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import Sublayer, embedding, head, norm
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Norms
from enginecheck.families.known import llama
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    return attention(m, x, rope(m), bias=m.config.flag("attention_bias"), clip=m.config.optional_positive("clip_qkv"))


def forward(m: Builder, mixer: Sublayer = mixer) -> TracedTensor:
    x = embedding(m)
    for _ in m.layers():
        x = x + mixer(m, norm(m, x, None))
        x = x + gated_ffn(m, norm(m, x, None))
    return head(m, norm(m, x, None))


FAMILY = Family(
    forward,
    defaults={key: value for key, value in llama.BASE.items() if key != "rms_norm_eps"}
    | {"vocab_size": 50304, "attention_bias": False, "clip_qkv": None},
    norms=Norms("layer", 1e-5),
)

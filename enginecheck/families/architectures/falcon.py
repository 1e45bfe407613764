"""The GGUF architecture `falcon`: always rope and parallel blocks, with no biases."""

from enginecheck.families.blocks.attention import heads, mask
from enginecheck.families.blocks.classic import stacked_qkv, stored_norm
from enginecheck.families.blocks.ffn import plain_ffn
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import LAYER_NORM, embedding, head, norm
from enginecheck.families.builder import Builder
from enginecheck.families.family import Architecture, Family, Gguf
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    h, rotary = heads(m), rope(m)
    parts = zip(stacked_qkv(m, bias=False), (h.q, h.kv, h.kv), strict=True)
    q, k, v = (part(x).split_heads(count) for part, count in parts)
    return m.linear(rotary(q).attend(rotary(k), v, mask=mask(m)).merge_heads(), "self_attn.o_proj", m.hidden)


def forward(m: Builder) -> TracedTensor:
    x = embedding(m)
    for _ in m.layers():
        y = norm(m, x, "input_layernorm")
        mixed = mixer(m, stored_norm(m, x, "ln_attn") if m.has("ln_attn.weight") else y)
        x = x + (mixed + plain_ffn(m, y, function="gelu_tanh", scales=False))
    return head(m, norm(m, x, "norm"))


FAMILY = Family(
    forward, defaults={}, norms=LAYER_NORM, gguf=Gguf(names={"ln_attn": "attn_norm_2", "ln_mlp": "attn_norm"})
)
ARCHITECTURE = Architecture("falcon", "falcon", family=FAMILY)

"""The GGUF architecture `stablelm`: the norms that a layer stores decide its form."""

from dataclasses import replace

from enginecheck.families.blocks.attention import heads, mask, projections
from enginecheck.families.blocks.classic import stored_norm
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import LAYER_NORM, embedding, head, norm
from enginecheck.families.builder import Builder
from enginecheck.families.family import Architecture, Family, Gguf
from enginecheck.program import TracedTensor


def _normed(m: Builder, x: TracedTensor, role: str) -> TracedTensor:
    return norm(m, x, role, replace(LAYER_NORM, bias=False), axes=2) if m.has(f"{role}.weight") else x


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    h, rotary = heads(m), rope(m)
    q, k, v = (part(x).split_heads(count) for part, count in zip(projections(m, h), (h.q, h.kv, h.kv), strict=True))
    q, k = rotary(_normed(m, q, "self_attn.q_norm")), rotary(_normed(m, k, "self_attn.k_norm"))
    return m.linear(q.attend(k, v, mask=mask(m)).merge_heads(), "self_attn.o_proj", m.hidden)


def forward(m: Builder) -> TracedTensor:
    x = embedding(m)
    for _ in m.layers():
        y = norm(m, x, "input_layernorm")
        if m.has("post_attention_layernorm.weight"):
            x = x + mixer(m, y)
            x = x + gated_ffn(m, stored_norm(m, x, "post_attention_layernorm"))
        else:
            x = x + (mixer(m, y) + gated_ffn(m, y))
    return head(m, norm(m, x, "norm"))


FAMILY = Family(
    forward,
    defaults={"hidden_act": "silu"},
    norms=LAYER_NORM,
    gguf=Gguf(inert=("use_parallel_residual",), head="required", partial_rope=True, unscaled=("mlp.",)),
)
ARCHITECTURE = Architecture("stablelm", "stablelm", family=FAMILY)

"""GLM-4-0414: GLM-4 with a norm on each side of a block."""

from enginecheck.families.blocks import sections
from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.stream import Sublayer, embedding, head, norm, sandwich
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.families.known import glm
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    if sections.has_sections(m):  # GLM-4.1V, whose pairs conversion reorders into halves
        return attention(m, x, sections.sectioned_rope(m, interleaved=False, partial=True))
    return glm.mixer(m, x)


def forward(m: Builder, mixer: Sublayer = mixer) -> TracedTensor:
    x = embedding(m)
    for _ in m.layers():
        x = x + sandwich(m, x, mixer, "input_layernorm", "post_self_attn_layernorm")
        x = x + sandwich(m, x, glm.ffn, "post_attention_layernorm", "post_mlp_layernorm")
    return head(m, norm(m, x, "norm"))


FAMILY = Family(
    forward,
    defaults=glm.FAMILY.defaults,
    gguf=Gguf(
        draft_blocks=True,
        keys=sections.KEYS,
        names={"post_self_attn_layernorm": "post_attention_norm", "post_mlp_layernorm": "post_ffw_norm"},
        partial_rope=True,
    ),
)

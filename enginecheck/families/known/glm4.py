"""GLM-4-0414: GLM-4 with a norm on each side of a block."""

from enginecheck.families.blocks.stream import Sublayer, embedding, head, norm, sandwich
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.families.known import glm
from enginecheck.program import TracedTensor


def forward(m: Builder, mixer: Sublayer = glm.mixer) -> TracedTensor:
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
        names={"post_self_attn_layernorm": "post_attention_norm", "post_mlp_layernorm": "post_ffw_norm"},
        partial_rope=True,
    ),
)

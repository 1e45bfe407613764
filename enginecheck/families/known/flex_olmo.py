"""FlexOlmo: OLMoE's blocks, each with its norm after it."""

from enginecheck.families.blocks.stream import embedding, head, norm
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import llama, olmoe
from enginecheck.program import TracedTensor


def forward(m: Builder) -> TracedTensor:
    x = embedding(m)
    for _ in m.layers():
        x = x + norm(m, olmoe.normed_attention(m, x), "post_attention_layernorm")
        x = x + norm(m, olmoe.ffn(m, x), "post_feedforward_layernorm")
    return head(m, norm(m, x, "norm"))


FAMILY = Family(
    forward,
    defaults=llama.BASE
    | {"vocab_size": 100352, "max_position_embeddings": 4096, "rope_theta": 5e5, "attention_bias": False}
    | {"num_experts": 7, "num_experts_per_tok": 5, "norm_topk_prob": False},
    aliases=olmoe.FAMILY.aliases,
)

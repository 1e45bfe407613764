"""HyperCLOVA X: Granite with a norm after each block too, and logits that are multiplied instead of divided."""

from enginecheck.families.blocks.attention import attention, heads
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import embedding, head, norm
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import granite, llama
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    scale = c.number("attention_multiplier", heads(m).size ** -0.5)
    return attention(m, x, rope(m), bias=c.flag("attention_bias"), scale=scale)


def forward(m: Builder) -> TracedTensor:
    c = m.config
    x = embedding(m, c.number("embedding_multiplier"))
    blocks = (mixer, "input_layernorm", "post_norm1"), (llama.ffn, "post_attention_layernorm", "post_norm2")
    for _ in m.layers():
        for block, before, after in blocks:
            y = block(m, norm(m, x, before))
            x = x + (norm(m, y, after) if c.flag("use_post_norm") else y) * c.number("residual_multiplier")
    return head(m, norm(m, x, "norm"), scale=c.number("logits_scaling"))


FAMILY = Family(forward, defaults={**granite.FAMILY.defaults, "attention_multiplier": None, "use_post_norm": True})

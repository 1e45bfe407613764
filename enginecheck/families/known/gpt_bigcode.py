"""GPTBigCode (StarCoder): GPT-2 with one key and value for all heads, and matrices stored [out, in]."""

from dataclasses import replace

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.classic import even_heads
from enginecheck.families.builder import Builder
from enginecheck.families.known import gpt2
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    gpt2.refuse_cross_attention(m)
    h = even_heads(m, 1 if c.flag("multi_query") else None)
    return attention(m, x, None, shape=h, bias=True, fused="by-head", scale=None if c.flag("scale_attn_weights") else 1)


FAMILY = replace(
    gpt2.FAMILY,
    forward=lambda m: gpt2.forward(m, mixer),
    defaults=gpt2.BASE
    | {"activation_function": "gelu_pytorch_tanh", "multi_query": True}
    | {"scale_attn_weights": True, "add_cross_attention": False},
    inert=("attention_softmax_in_fp32", "scale_attention_softmax_in_fp32", "num_key_value_heads"),
    transposed=False,
    inert_tensors=(*gpt2.FAMILY.inert_tensors, r"(transformer\.)?bias"),
    gguf=None,
)

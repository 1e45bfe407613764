"""GPT-1: GPT-2 with LayerNorm after each sum, and none at the end."""

from dataclasses import replace

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.classic import even_heads
from enginecheck.families.blocks.ffn import plain_ffn
from enginecheck.families.blocks.stream import embedding, head, norm, positioned
from enginecheck.families.builder import Builder
from enginecheck.families.known import gpt2
from enginecheck.program import TracedTensor

_ACTIVATIONS = {"relu": "relu", "silu": "silu", "swish": "silu", "gelu": "gelu_tanh"}


def forward(m: Builder) -> TracedTensor:
    c = m.config
    if (function := _ACTIVATIONS.get(c.text("afn"))) is None:
        raise c.invalid("afn", "relu, silu, swish or gelu")
    if c.given("is_causal") and not c.flag("is_causal"):
        raise c.invalid("is_causal", "true: this family's mask is fixed")
    x = positioned(m, embedding(m))
    for _ in m.layers():
        x = norm(m, x + attention(m, x, None, shape=even_heads(m), bias=True, fused="stacked"), "input_layernorm")
        x = norm(m, x + plain_ffn(m, x, width=4 * m.hidden, function=function, bias=True), "post_attention_layernorm")
    return head(m, x)


FAMILY = replace(
    gpt2.FAMILY,
    forward=forward,
    defaults={"vocab_size": 40478, "n_positions": 512, "n_embd": 768, "n_layer": 12, "n_head": 12, "afn": "gelu"}
    | {"layer_norm_epsilon": 1e-5, "tie_word_embeddings": True},
    names={**gpt2.FAMILY.names, "embed_tokens": "tokens_embed", "embed_positions": "positions_embed"},
    gguf=None,
)

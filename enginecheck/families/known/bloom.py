"""BLOOM: ALiBi, a norm on the embedding, and Q, K and V stored head by head."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.classic import alibi_slopes, even_heads
from enginecheck.families.blocks.ffn import plain_ffn
from enginecheck.families.blocks.stream import LAYER_NORM, embedding, head, norm
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import gpt_neox
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    return attention(m, x, None, shape=even_heads(m), bias=True, fused="by-head", slopes=alibi_slopes(m))


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    return plain_ffn(m, x, width=4 * m.hidden, function="gelu_tanh", bias=True)


def forward(m: Builder) -> TracedTensor:
    c = m.config
    m.hidden = c.size("n_embed", m.hidden)
    if c.flag("slow_but_exact") and c.count("pretraining_tp") > 1:
        raise c.invalid("slow_but_exact", "false with pretraining_tp above 1, where transformers drops two biases")
    x = norm(m, embedding(m), "word_embeddings_layernorm")
    for _ in m.layers():
        for block, role in ((mixer, "input_layernorm"), (ffn, "post_attention_layernorm")):
            y = norm(m, x, role)
            x = (y if c.flag("apply_residual_connection_post_layernorm") else x) + block(m, y)
    return head(m, norm(m, x, "norm"))


FAMILY = Family(
    forward,
    defaults={"vocab_size": 250880, "hidden_size": 64, "n_embed": None, "n_layer": 2, "n_head": 8}
    | {"layer_norm_epsilon": 1e-5, "apply_residual_connection_post_layernorm": False, "tie_word_embeddings": True}
    | {"slow_but_exact": False, "pretraining_tp": 1},
    keys={"layer_norm_eps": "layer_norm_epsilon"},
    aliases={"num_hidden_layers": "n_layer", "num_attention_heads": "n_head"},
    norms=LAYER_NORM,
    names=gpt_neox.names("self_attention") | {"layers": "h", "embed_tokens": "word_embeddings", "norm": "ln_f"},
    bodies=("transformer.", ""),
)

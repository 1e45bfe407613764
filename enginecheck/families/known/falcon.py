"""Falcon: rope or ALiBi; blocks in parallel under one norm or two, or in sequence; Q, K and V stored by KV head."""

from dataclasses import replace

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.classic import alibi_slopes, even_heads
from enginecheck.families.blocks.ffn import plain_ffn
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import embedding, head, parallel_layers, pre_norm_layers
from enginecheck.families.builder import Builder
from enginecheck.families.known import bloom
from enginecheck.program import TracedTensor


def slopes(m: Builder, size: int) -> list[float]:
    """transformers rounds each slope times each position to bfloat16, which holds 8 bits and any power of two."""
    if m.config.size("num_attention_heads") > 8 or m.context > 257:
        m.refuse("attention.unknown", "ALiBi rounded to bfloat16, with over 8 heads or 257 tokens", "alibi")
    return [slope * size**-0.5 for slope in alibi_slopes(m)]


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    count, grouped = c.size("num_attention_heads"), c.flag("new_decoder_architecture")
    h = even_heads(m, 1 if c.flag("multi_query") and not grouped else c.size("num_kv_heads", count))
    if not (grouped or c.flag("multi_query") or h.kv == count):
        raise c.invalid("num_kv_heads", f"{count} without new_decoder_architecture or multi_query")
    rotary, alibi = rope(m), c.flag("alibi")
    return attention(
        m,
        x,
        None if alibi else rotary,
        shape=h,
        bias=c.flag("bias"),
        fused="by-head",
        slopes=slopes(m, h.size) if alibi else (),
    )


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    return plain_ffn(m, x, width=m.config.size("ffn_hidden_size", 4 * m.hidden), bias=m.config.flag("bias"))


def forward(m: Builder) -> TracedTensor:
    c = m.config
    m.hidden = c.size("n_embed", m.hidden)
    x, new = embedding(m), c.flag("new_decoder_architecture")
    if not c.flag("parallel_attn"):
        if new:
            raise c.invalid("parallel_attn", "true with new_decoder_architecture")
        return head(m, pre_norm_layers(m, x, mixer, ffn))
    count = c.count("num_ln_in_parallel_attn", 2 if new else 1)
    if count not in (1, 2) if new else count == 2:
        raise c.invalid("num_ln_in_parallel_attn", "1, or 2 with new_decoder_architecture")
    return head(m, parallel_layers(m, x, mixer, ffn, ("ln_attn", "ln_mlp") if count == 2 else ("input_layernorm",) * 2))


FAMILY = replace(
    bloom.FAMILY,
    forward=forward,
    defaults={"vocab_size": 65024, "hidden_size": 4544, "n_embed": None, "num_hidden_layers": 32}
    | {"num_attention_heads": 71, "num_kv_heads": None, "multi_query": True, "alibi": False, "bias": False}
    | {"new_decoder_architecture": False, "parallel_attn": True, "num_ln_in_parallel_attn": None}
    | {"ffn_hidden_size": None, "activation": "gelu", "layer_norm_epsilon": 1e-5, "max_position_embeddings": 2048}
    | {"tie_word_embeddings": True},
    inert=("num_key_value_heads",),
    keys={"layer_norm_eps": "layer_norm_epsilon", "hidden_act": "activation"},
    aliases={},
)

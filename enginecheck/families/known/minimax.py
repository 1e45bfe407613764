"""MiniMax-Text-01 and M1: lightning attention in most layers, experts in all, and norms on the stream itself."""

import math

from enginecheck.families.accounts.derived import Derived, derived_tables
from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.ffn import activation
from enginecheck.families.blocks.layers import FULL, LINEAR, layer_type
from enginecheck.families.blocks.rope import head_size, rope
from enginecheck.families.blocks.stream import embedding, head, norm
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Norms
from enginecheck.families.known import mixtral
from enginecheck.program import TracedTensor
from enginecheck.program.attributes import float32

_MOST_HEADS = 1 << 16


def decay_rates(m: Builder, heads: int) -> TracedTensor:
    """They follow from the config. `save_pretrained` stores them too, and three tables of their exponentials."""
    factor, block = 1 - m.layer / (m.depth - 1 + 1e-5) + 1e-5, m.config.size("block_size")
    rates = [-factor * 2 ** (-8 * (index + 1) / heads) for index in range(heads)]
    tables = {
        "slope_rate": Derived((heads, 1, 1), lambda h, *_: -rates[h]),
        "query_decay": Derived((heads, block, 1), lambda h, i, _: math.exp(rates[h] * (i + 1))),
        "key_decay": Derived((heads, block, 1), lambda h, i, _: math.exp(rates[h] * (block - 1 - i))),
        "diagonal_decay": Derived(
            (1, heads, block, block), lambda _, h, i, j: math.exp(rates[h] * abs(i - j)) * (i >= j)
        ),
    }
    derived_tables(m).update({m.name(f"self_attn.{name}"): table for name, table in tables.items()})
    return m.tracer.node("constant", value=tuple(map(float32, rates)), shape=(heads,))


def lightning_attention(m: Builder, x: TracedTensor) -> TracedTensor:
    heads, size, function = m.config.size("num_attention_heads"), head_size(m), activation(m)
    if heads > _MOST_HEADS:
        raise m.config.invalid("num_attention_heads", f"at most {_MOST_HEADS}")
    parts = m.projection("self_attn.qkv_proj", 3 * heads * size).split(size, size, size, groups=heads)
    q, k, v = (each(x).activate(function).split_heads(heads) for each in parts)
    y = norm(m, v.scan(None, k, q, decay_rates(m, heads), None).merge_heads(), "self_attn.norm", Norms(eps=1e-6))
    return m.linear(y * m.linear(x, "self_attn.output_gate", heads * size).sigmoid(), "self_attn.out_proj", m.hidden)


def blend(m: Builder, x: TracedTensor, y: TracedTensor, kind: str) -> TracedTensor:
    """alpha * x + beta * y, as a residual block and a scale on the stream."""
    alpha, beta = m.config.positive(f"{kind}_alpha_factor"), m.config.number(f"{kind}_beta_factor")
    return (x + y * (beta / alpha)) * alpha


def forward(m: Builder) -> TracedTensor:
    x, rotary, window = embedding(m), rope(m), m.config.optional_size("sliding_window")
    for layer in m.layers():
        x = norm(m, x, "input_layernorm")
        if layer_type(m, LINEAR if layer % 2 else FULL, (FULL, LINEAR)) == LINEAR:
            x = blend(m, x, lightning_attention(m, x), "linear_attn")
            if layer == 0 and window and window < m.context:  # masks are sized by the first layer's KV cache
                what = "a window that transformers applies in one pass, and not in cached decoding"
                m.refuse("attention.trimmed-cache", what, "sliding_window", N=window)
        else:
            x = blend(m, x, attention(m, x, rotary, window=window), "full_attn")
        x = norm(m, x, "post_attention_layernorm")
        x = blend(m, x, mixtral.ffn(m, x), "mlp")
    return head(m, norm(m, x, "norm"))


FAMILY = Family(
    forward,
    defaults={**mixtral.FAMILY.defaults, "layer_types": None, "block_size": 256}
    | {f"{kind}_{name}_factor": 1 for kind in ("full_attn", "linear_attn", "mlp") for name in ("alpha", "beta")},
    inert=mixtral.FAMILY.inert,
    aliases=mixtral.FAMILY.aliases,
    names=mixtral.NAMES,
)

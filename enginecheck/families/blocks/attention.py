"""Grouped-query attention, whole and in the steps that an unusual family can put together itself."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from enginecheck.families.blocks.rope import Rotary, head_size
from enginecheck.families.blocks.stream import norm
from enginecheck.families.builder import Builder, Projection
from enginecheck.families.config import ConfigError
from enginecheck.program import Mask, Relative, Temperature, TracedTensor
from enginecheck.program.gating import gated_heads
from enginecheck.program.task import GENERATE

Fused = Literal["stacked", "by-head"]
"""One matrix holds all Q, then all K, then all V; or, for each KV head in turn, its queries, its key and its value."""

QkNorm = Literal["head", "each-head", "whole"]
"""Over each head with one gain, over each head with its own gain, or over all heads together."""

Gate = Literal["head", "value"]
"""The activated `self_attn.gate_proj` multiplies the heads' output, with one number for each head or each value."""


class HeadSizes(NamedTuple):
    """How many query heads and KV heads there are, and how wide one is."""

    q: int
    kv: int
    size: int


def heads(m: Builder) -> HeadSizes:
    """The current layer's heads, as most configs state them."""
    c = m.config
    count, size = c.size("num_attention_heads"), head_size(m)
    shared = c.size("num_key_value_heads", count) if c.knows("num_key_value_heads") else count
    if count % shared:
        raise c.invalid("num_key_value_heads", f"a divisor of the {count} heads")
    if size < 1:
        raise c.invalid("num_attention_heads", f"at most the width of {m.hidden}")
    if m.gguf and c.size("v_head_dim", m.hidden // count) != size:
        raise ConfigError(c.path("v_head_dim"), f"{c.path('v_head_dim')} must be the size of the key heads, {size}")
    return HeadSizes(count, shared, size)


def projections(m: Builder, h: HeadSizes, bias: bool = False, fused: Fused | None = None) -> list[Projection]:
    """Q, K and V. llama.cpp takes them stacked or apart in any architecture."""
    if m.gguf and not m.gguf.separate_qkv:
        fused = (
            "stacked"
            if m.has("self_attn.qkv_proj.weight") or (fused and not m.has("self_attn.q_proj.weight"))
            else None
        )
    widths = (h.q * h.size, h.kv * h.size, h.kv * h.size)
    if not fused:
        return [m.projection(f"self_attn.{n}_proj", width, bias=bias) for n, width in zip("qkv", widths, strict=True)]
    groups = h.kv if fused == "by-head" else 1
    whole = m.projection("self_attn.qkv_proj", sum(widths), bias=bias)
    return whole.split(*(width // groups for width in widths), groups=groups)


def mask(m: Builder, window: int | None = None, chunk: int | None = None) -> Mask:
    """The current layer's mask. `is_causal` acts in every family, declared or not."""
    c = m.config
    if 1 in (window, chunk) and not m.gguf and m.context > 1 and m.task == GENERATE:
        what = "a window of 1, which transformers applies in one pass and not in its cache"
        m.refuse("attention.trimmed-cache", what, "sliding_window" if window == 1 else "attention_chunk_size", N=1)
    causal = (not c.given("is_causal") or c.flag("is_causal")) and m.causal
    if causal or m.task == GENERATE:
        return Mask(causal, window, chunk)
    if chunk:
        m.refuse("attention.unknown", "chunks, which stay causal in transformers", "is_causal")
    return Mask(False, None if window is None else window + 1)  # here a window counts the tokens on each side


def normed_heads(m: Builder, x: TracedTensor, count: int, role: str, qk_norm: QkNorm | None) -> TracedTensor:
    """Projected queries or keys as [tokens, heads, size], through their norm."""
    if qk_norm == "whole":
        return norm(m, x, role).split_heads(count)
    x = x.split_heads(count)
    return norm(m, x, role, axes=2 if qk_norm == "each-head" else 1) if qk_norm else x


def unpermuted(
    m: Builder, h: HeadSizes, q: Projection, k: Projection, rotary: Rotary | None
) -> tuple[Projection, Projection, Rotary | None]:
    """Undo the reordering of Q and K by conversion to GGUF, so that both spellings trace the same rope."""
    if not (m.gguf and m.gguf.permuted) or h.size % 2:
        return q, k, rotary
    if rotary and rotary.rope.dims < h.size:
        return q, k, rotary._replace(rope=replace(rotary.rope, adjacent=True))
    return q.regroup(h.q, h.size // 2, 2), k.regroup(h.kv, h.size // 2, 2), rotary


def attention(
    m: Builder,
    x: TracedTensor,
    rotary: Rotary | None,
    *,
    shape: HeadSizes | None = None,
    bias: bool = False,
    out_bias: bool | None = None,
    fused: Fused | None = None,
    clip: float | None = None,
    qk_norm: QkNorm | None = None,
    temperature: Temperature | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: bool = False,
    slopes: Sequence[float] = (),
    relative: Relative | None = None,
    gate: Gate | None = None,
    gate_activation: Literal["sigmoid", "softplus"] = "sigmoid",
    gate_role: str = "self_attn.gate_proj",
    inner_norm: bool = False,
) -> TracedTensor:
    """One attention block. The output projection has a bias if the others do, unless `out_bias` says otherwise."""
    h = shape or heads(m)
    to_q, to_k, to_v = projections(m, h, bias, fused)
    to_q, to_k, rotary = unpermuted(m, h, to_q, to_k, rotary)
    q, k, v = (each(x) if clip is None else each(x).clamp(-clip, clip) for each in (to_q, to_k, to_v))
    q = normed_heads(m, q, h.q, "self_attn.q_norm", qk_norm)
    k = normed_heads(m, k, h.kv, "self_attn.k_norm", qk_norm)
    if rotary:
        q, k = rotary(q), rotary(k)
    if temperature:
        q = q.temperature(temperature)
    if slopes and m.task != GENERATE and not mask(m).causal:
        m.refuse("attention.unknown", "ALiBi without a causal mask, which transformers does not mirror", "is_causal")
    stored_sinks = m.weight("self_attn.sinks", h.q) if sinks else None
    y = q.attend(k, v.split_heads(h.kv), scale, mask(m, window), softcap, stored_sinks, slopes, relative)
    if gate:
        factors = m.linear(x, gate_role, h.q if gate == "head" else h.q * y.size())
        y = gated_heads(y, factors.activate(gate_activation), gate == "head")
    else:
        y = y.merge_heads()
    if inner_norm:
        y = norm(m, y, "self_attn.attn_sub_norm")
    return m.linear(y, "self_attn.o_proj", m.hidden, bias if out_bias is None else out_bias)

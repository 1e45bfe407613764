"""Gemma 4's attention: heads that differ by layer, normed values, and last layers that reuse keys and values."""

from enginecheck.families.blocks.attention import HeadSizes, mask, normed_heads, projections
from enginecheck.families.blocks.layers import FULL, SLIDING, window_if
from enginecheck.families.blocks.rope import Rotary, by_layer_type, from_gguf
from enginecheck.families.blocks.stream import norm
from enginecheck.families.builder import Builder
from enginecheck.families.config import Config
from enginecheck.program import TracedTensor

_OVERRIDES = ("head_dim", "num_key_value_heads")


def first_borrower(m: Builder) -> int:
    """The first layer that makes no keys and values of its own."""
    shared, least = m.config.count("num_kv_shared_layers"), 2 if m.gguf else 1
    if m.depth - shared < least:
        raise m.config.invalid("num_kv_shared_layers", f"at most {m.depth - least}")
    return m.depth - shared


def _overrides(m: Builder) -> dict[int, Config]:
    """`per_layer_config`, by layer."""
    c = m.config
    found, every = {}, Config(c.block("per_layer_config"), {}, c.path("per_layer_config") + ".")
    for name in every.values:
        if not (name.isdecimal() and len(name) < 9 and int(name) < m.depth):
            raise c.invalid("per_layer_config", f"keyed by the numbers of the {m.depth} layers")
        own = every.block(name)
        if any(key not in _OVERRIDES and value != c.values.get(key, []) for key, value in own.items()):
            raise every.invalid(name, f"limited to {' and '.join(_OVERRIDES)}")
        found[int(name)] = Config(own, {key: c.get(key) for key in _OVERRIDES}, every.path(name) + ".")
    return found


def _heads(m: Builder, sliding: bool) -> HeadSizes:
    c = own = m.config
    count, size_key, kv_key = c.size("num_attention_heads"), "head_dim", "num_key_value_heads"
    if m.gguf:
        size_key = "local_head_dim" if sliding else size_key
        for key in ("head_dim", "local_head_dim"):
            if c.size(f"v_{key}") != c.size(key):
                raise c.invalid(f"v_{key}", f"the size of the key heads, {c.size(key)}")
    elif c.given("per_layer_config"):
        if "layer configs" not in m.memo:
            m.memo["layer configs"] = _overrides(m)
        own = m.memo["layer configs"].get(m.layer, c)
    elif not sliding:
        size_key = "global_head_dim"
        if c.flag("attention_k_eq_v") and c.get("num_global_key_value_heads") is not None:
            kv_key = "num_global_key_value_heads"
    shared = own.size(kv_key, count)
    if count % shared:
        raise own.invalid(kv_key, f"a divisor of the {count} heads")
    return HeadSizes(count, shared, own.size(size_key))


def _rotary(m: Builder, sliding: bool, size: int) -> Rotary:
    if not m.gguf:
        return by_layer_type(m, SLIDING if sliding else FULL, size)
    if sliding:
        return from_gguf(m, size, m.config.positive("rope_local_base_freq", 10000.0), 1.0, "local_rotary_dim")
    return from_gguf(m, size)._replace(divisors=m.weight("/rope_freqs.weight", size // 2))


def _borrowed(m: Builder, h: HeadSizes, sliding: bool) -> tuple[TracedTensor, TracedTensor]:
    """Those of the last layer of this kind that made any. llama.cpp looks in one place for it."""
    width = h.kv * h.size
    unused = {"k_proj.weight": (width, m.hidden), "v_proj.weight": (width, m.hidden), "k_norm.weight": (h.size,)}
    for role, shape in unused.items():  # the published checkpoints still hold them
        if m.has(f"self_attn.{role}"):
            m.inert[m.name(f"self_attn.{role}")] = shape
    layer, shape, k, v = m.memo.get(("keys and values", sliding), (None,) * 4)
    if shape != h or (m.gguf and layer != first_borrower(m) - 1 - sliding):
        raise m.config.invalid("num_kv_shared_layers", "such that each of those layers follows one of its own kind")
    return k, v


def _stores_no_global_values(m: Builder) -> bool:
    """How a GGUF says that its global layers use keys as values.

    llama.cpp does that in any layer without the matrix, which hides the loss of one.
    """
    if "no global values" not in m.memo:
        windows = m.config.items("sliding_window_pattern", m.depth)
        names = [m.spell(f"self_attn.{role}.weight") for role in ("v_proj", "qkv_proj")]
        layers = [layer for layer in range(first_borrower(m)) if not windows[layer]]
        m.memo["no global values"] = not any(f"{m.layer_prefix}{i}.{n}" in m.tensors for i in layers for n in names)
    return bool(m.memo["no global values"])


def sharing_attention(m: Builder, x: TracedTensor, sliding: bool) -> TracedTensor:
    """One attention block."""
    c = m.config
    h, bias = _heads(m, sliding), c.flag("attention_bias")
    rotary = _rotary(m, sliding, h.size)
    # llama.cpp loads no biases for this architecture.
    to_q, to_k, to_v = (each._replace(bias=None) if m.gguf else each for each in projections(m, h, bias))
    if m.layer >= first_borrower(m):
        k, v = _borrowed(m, h, sliding)
    else:
        keys_as_values = (_stores_no_global_values(m) if m.gguf else c.flag("attention_k_eq_v")) and not sliding
        k = rotary(normed_heads(m, to_k(x), h.kv, "self_attn.k_norm", "head"))
        v = norm(m, (to_k if keys_as_values else to_v)(x).split_heads(h.kv), None)
        m.memo["keys and values", sliding] = m.layer, h, k, v
    q = rotary(normed_heads(m, to_q(x), h.q, "self_attn.q_norm", "head"))
    window = window_if(m, sliding)
    y = q.attend(k, v, 1.0, mask(m, window if m.causal else window and window // 2 + 1))
    return m.linear(y.merge_heads(), "self_attn.o_proj", m.hidden, bias)

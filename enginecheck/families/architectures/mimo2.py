"""The GGUF architecture `mimo2`. The stored tensors say which layers have sinks, and which have experts."""

from dataclasses import replace

from enginecheck.families.blocks.attention import mask
from enginecheck.families.blocks.experts import experts, routing
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.layers import window_if
from enginecheck.families.blocks.rope import from_gguf, head_size, rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder, Projection
from enginecheck.families.family import Architecture, Gguf
from enginecheck.families.known import mimo_v2_flash
from enginecheck.families.spelling import WINDOW_KEYS
from enginecheck.program import TracedTensor


def inputs(m: Builder, *widths: int) -> list[Projection]:
    """Q, K and V, stacked or apart. llama.cpp loads their biases and scales here, and applies none."""
    if m.has("self_attn.qkv_proj.weight"):
        return Projection(m.weight("self_attn.qkv_proj.weight", sum(widths), m.hidden)).split(*widths)
    names = (f"self_attn.{each}_proj.weight" for each in "qkv")
    return [Projection(m.weight(name, width, m.hidden)) for name, width in zip(names, widths, strict=True)]


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    count, size = c.size("num_attention_heads"), head_size(m)
    shared, value_size = c.size("num_key_value_heads", count), c.size("v_head_dim", m.hidden // count)
    if count % shared:
        raise c.invalid("num_key_value_heads", f"a divisor of the {count} heads")
    sliding = bool(c.items("sliding_window_pattern", c.size("num_hidden_layers"))[m.layer])
    rotary, local = rope(m), c.positive("rope_local_base_freq", 10000.0)
    rotary = from_gguf(m, size, local, factor=1.0) if sliding else rotary
    to_q, to_k, to_v = inputs(m, count * size, shared * size, shared * value_size)
    q, k = rotary(to_q(x).split_heads(count)), rotary(to_k(x).split_heads(shared))
    v = (to_v(x) * (c.number("attention_value_scale") or 1.0)).split_heads(shared)
    y = q.attend(k, v, mask=mask(m, window_if(m, sliding)), sinks=m.optional("self_attn.sinks", count))
    return m.linear(y.merge_heads(), "self_attn.o_proj", m.hidden)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    if not m.has("mlp.gate.weight"):
        return gated_ffn(m, x)
    biased = m.has("mlp.gate.e_score_correction_bias")
    return experts(m, x, routing(m, "sigmoid"), m.config.size("moe_intermediate_size"), choice_bias=biased)


GGUF = Gguf(
    keys={"attention_value_scale": "attention.value_scale"},
    defaults={"attention_value_scale": 0.0},
    inert=("feed_forward_length",),  # where no layer is dense
    counts=("moe_intermediate_size", "sliding_window", "num_experts", "num_experts_per_tok", "n_group", "topk_group"),
    head="required",
    unscaled=("mlp.",),
    partial_rope=True,
    draft_blocks=True,
)
FAMILY = replace(mimo_v2_flash.FAMILY, forward=decoder(mixer, ffn), gguf=GGUF)
ARCHITECTURE = Architecture("mimo2", "mimo_v2_flash", WINDOW_KEYS, FAMILY)

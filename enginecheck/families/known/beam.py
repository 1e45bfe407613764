"""Beam: gated attention with rope or else a temperature, experts, and a stream that is the scaled sum of its terms."""

import math

from enginecheck.families.blocks import layer_ropes
from enginecheck.families.blocks.attention import heads, mask, normed_heads, projections
from enginecheck.families.blocks.experts import listed_as_sparse
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.layers import FULL, SLIDING, layer_type, window_if
from enginecheck.families.blocks.rope import Rotary, head_size
from enginecheck.families.blocks.stream import Sublayer, embedding, head, norm, sandwich
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import deepseek_v3, llama
from enginecheck.program import Temperature, TracedTensor

_ROPES = {SLIDING: {"rope_theta": 1e4}, FULL: None}
_TEMPERATURE = Temperature(0.1, 2048, offset=1, power=True)


def gated_attention(
    m: Builder, x: TracedTensor, positions: Rotary | Temperature, window: int | None, bias: bool = False
) -> TracedTensor:
    h = heads(m)
    to_q, to_k, to_v = projections(m, h, bias)
    q = normed_heads(m, to_q(x), h.q, "self_attn.q_norm", "head")
    k = normed_heads(m, to_k(x), h.kv, "self_attn.k_norm", "head")
    q, k = (positions(q), positions(k)) if isinstance(positions, Rotary) else (q.temperature(positions), k)
    y = q.attend(k, to_v(x).split_heads(h.kv), mask=mask(m, window)).merge_heads()
    by_head = m.weight("self_attn.gate_bias", h.q).unsqueeze(1)
    shifts = by_head + m.tracer.node("constant", value=0.0, shape=(h.q, h.size))
    gate = m.projection("self_attn.gate_proj", h.q * h.size)._replace(bias=shifts.merge_heads())
    return m.linear(y * gate(x).sigmoid(), "self_attn.o_proj", m.hidden, bias)


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    kind = layer_type(m, SLIDING if (m.layer + 1) % 6 and m.layer < m.depth - 1 else FULL)
    positions = layer_ropes.rope_of(m, kind, head_size(m)) or _TEMPERATURE
    return gated_attention(m, x, positions, window_if(m, kind == SLIDING), m.config.flag("attention_bias"))


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    return deepseek_v3.routed(m, x) if listed_as_sparse(m, m.layer >= 3) else gated_ffn(m, x)


def added(x: TracedTensor, term: TracedTensor, count: int) -> TracedTensor:
    """`x` is a sum of `count` terms over the root of that count, and the result is one of a term more."""
    return (x + term * math.pow(count, -0.5)) * math.sqrt(count / (count + 1))


def forward(m: Builder, mixer: Sublayer = mixer, ffn: Sublayer = ffn) -> TracedTensor:
    x = embedding(m)
    for layer in m.layers():
        x = added(x, sandwich(m, x, mixer, "input_layernorm", "post_attention_layernorm"), 2 * layer + 1)
        x = added(x, sandwich(m, x, ffn, "pre_feedforward_layernorm", "post_feedforward_layernorm"), 2 * layer + 2)
    c, key = m.config, "final_logit_softcapping"
    return head(m, norm(m, x, "norm"), softcap=c.number(key, least=0) or None if m.gguf else c.optional_positive(key))


FAMILY = Family(
    forward,
    defaults=llama.BASE
    | layer_ropes.defaults(_ROPES)
    | {"vocab_size": 151936, "hidden_size": 5120, "intermediate_size": 20480, "num_hidden_layers": 52}
    | {"num_attention_heads": 48, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 8192}
    | {"attention_bias": False, "sliding_window": 512, "layer_types": None, "mlp_layer_types": None}
    | {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2560, "norm_topk_prob": True}
    | {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "final_logit_softcapping": 30.0},
)

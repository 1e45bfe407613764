"""Hunyuan: Llama with a norm on each head's queries and keys after rope."""

from enginecheck.families.blocks.attention import heads, mask, projections
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.rope import Rotary, parameters, rope
from enginecheck.families.blocks.stream import decoder, norm
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.families.known import llama
from enginecheck.program import Rope, TracedTensor


def stretched_rope(m: Builder, size: int) -> Rotary:
    """Dynamic rope with an `alpha` is plain rope with a larger base, at every length."""
    if m.gguf:
        return rope(m)
    p = parameters(m)
    if p.get("rope_type") not in ("dynamic", "ntk_alpha") or not p.values.get("alpha"):
        return rope(m)
    if size % 2 or size == 2:
        raise m.config.invalid("head_dim", "even, and above 2")
    # The published configs carry these, and Hunyuan's own code does not act on them either.
    p.read.update(dict.fromkeys(("factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")))
    return Rotary(Rope(size, p.positive("rope_theta") * p.positive("alpha") ** (size / (size - 2))))


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    h, bias = heads(m), m.config.flag("attention_bias")
    rotary, (to_q, to_k, to_v) = stretched_rope(m, h.size), projections(m, h, bias)
    q = norm(m, rotary(to_q(x).split_heads(h.q)), "self_attn.query_layernorm")
    k = norm(m, rotary(to_k(x).split_heads(h.kv)), "self_attn.key_layernorm")
    y = q.attend(k, to_v(x).split_heads(h.kv), mask=mask(m))
    return m.linear(y.merge_heads(), "self_attn.o_proj", m.hidden, bias)


FAMILY = Family(
    decoder(mixer, gated_ffn),
    defaults=llama.BASE | {"vocab_size": 290943, "rms_norm_eps": 1e-5, "attention_bias": False},
    classes=("HunYuanDenseV1",),
    gguf=Gguf(
        inert=("rope.dimension_sections",),
        names={"self_attn.query_layernorm": "attn_q_norm", "self_attn.key_layernorm": "attn_k_norm"},
        unscaled=("mlp.",),
    ),
)

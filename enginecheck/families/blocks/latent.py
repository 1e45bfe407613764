"""Latent attention, as DeepSeek introduced it."""

from collections.abc import Callable
from dataclasses import replace

from enginecheck.families.blocks.attention import mask
from enginecheck.families.blocks.rope import Rotary, gguf_factor, parameters, rope, yarn_magnitude
from enginecheck.families.blocks.stream import norm
from enginecheck.families.builder import Builder
from enginecheck.families.family import Norms
from enginecheck.program import Mask, TracedTensor
from enginecheck.program.gating import gated_heads

Indexing = Callable[[TracedTensor, Rotary], TracedTensor]
"""From the low-rank query and the rope, the keys that each token sees."""


def yarn_score_scale(m: Builder) -> float:
    """The factor by which `mscale_all_dim` raises the scores, under any rope but the default."""
    p = parameters(m)
    weight = p.number("mscale_all_dim", 0.0) if p.text("rope_type") != "default" else 0
    return yarn_magnitude(p.positive("factor"), weight) ** 2 if weight else 1.0


def _gguf_rope(m: Builder, size: int) -> tuple[Rotary, float]:
    """The rope and the factor on the scores. llama.cpp derives both from the magnitude and a log multiplier."""
    c = m.config
    rotary, factor, weight = rope(m, size, adjacent=True), gguf_factor(m), c.number("rope_log_multiplier") / 0.1
    magnitude = rotary.rope.magnitude
    if rotary.rope.scaling == "yarn" and weight:
        own = c.number("mscale") if c.knows("mscale") else weight  # in deepseek2, the two weights cancel
        magnitude = c.number("rope_attn_factor") * (yarn_magnitude(factor, own) / yarn_magnitude(factor, weight))
    boost = magnitude if rotary.rope.scaling == "yarn" else magnitude * yarn_magnitude(factor)
    if factor < 1:
        raise c.invalid("rope_factor", "at least 1")
    return rotary._replace(rope=replace(rotary.rope, magnitude=magnitude)), (
        boost * yarn_magnitude(factor, weight)
    ) ** 2


def latent_attention(
    m: Builder,
    x: TracedTensor,
    *,
    adjacent: bool,
    bias: bool,
    q_rank: int | None,
    rotates: bool = True,
    indexer: Indexing | None = None,
    gate: str | None = None,
    plain_rope: Rotary | None = None,
) -> TracedTensor:
    """One block. Unless it `rotates`, the part of the keys that all heads share has no rope.

    `gate` is the role of a projection whose sigmoid multiplies each head. A GGUF architecture that does not take
    DeepSeek's rules for YaRN and for the values' length gives its `plain_rope`.
    """
    c = m.config
    count, rank, rotated = c.size("num_attention_heads"), c.size("kv_lora_rank"), c.size("qk_rope_head_dim")
    if m.gguf:
        absorbed = bool(c.count("key_length_mla") and c.count("value_length_mla"))
        plain = c.count("key_length_mla" if absorbed else "head_dim", least=rotated + 1) - rotated
        value = c.size("value_length_mla" if absorbed else "v_head_dim", m.hidden // count)
        deepseek = rotates and not plain_rope
        cached = {"head_dim": rank + rotated, "num_key_value_heads": 1} | ({"v_head_dim": rank} if deepseek else {})
        for key, wanted in (cached if absorbed else {"num_key_value_heads": count}).items():
            if c.size(key, count) != wanted:
                raise c.invalid(key, str(wanted))
        rotary, boost = _gguf_rope(m, rotated) if deepseek else (plain_rope, 1.0)
        # The inner norms have the model's epsilon in llama.cpp, and a fixed one in transformers.
        inner = m.family.norms
    else:
        if c.size("num_key_value_heads", count) > count or count // c.size("num_key_value_heads", count) != 1:
            raise c.invalid("num_key_value_heads", f"the number of heads, {count}")
        absorbed = m.mlx and m.has("self_attn.k_b_proj.weight")
        plain, value = c.size("qk_nope_head_dim"), c.size("v_head_dim", m.hidden // count)
        rotary, boost = (rope(m, rotated, adjacent), yarn_score_scale(m)) if rotates else (None, 1.0)
        inner = Norms(eps=1e-6)

    source = (
        x
        if q_rank is None
        else norm(m, m.linear(x, "self_attn.q_a_proj", q_rank, bias), "self_attn.q_a_layernorm", inner)
    )
    to_q = m.projection(f"self_attn.{'q' if q_rank is None else 'q_b'}_proj", count * (plain + rotated), source.size())
    to_q = to_q._replace(scale=None)  # llama.cpp loads a GGUF's scale here and does not apply it
    q, q_rope = (each(source).split_heads(count) for each in to_q.split(plain, rotated, groups=count))
    to_latent, to_k = m.projection("self_attn.kv_a_proj_with_mqa", rank + rotated, bias=bias).split(rank, rotated)
    latent = norm(m, to_latent(x), "self_attn.kv_a_layernorm", inner)
    if absorbed:
        keys = m.weight("self_attn.k_b_proj.weight", count, rank, plain).t()
        values = m.weight("self_attn.v_b_proj.weight", count, value, rank)
    else:
        both = m.weight("self_attn.kv_b_proj.weight", count * (plain + value), rank).reshape(count, plain + value, rank)
        keys, values = both.narrow(1, 0, plain), both.narrow(1, plain, value)
    scale = boost * (plain + rotated) ** -0.5
    q_rope, k_rope = (rotary(each) if rotary else each for each in (q_rope, to_k(x).split_heads(1)))
    seen = (Mask(), indexer(source, rotary)) if indexer and rotary else (mask(m), None)
    y = q.latent_attend(q_rope, latent, k_rope, keys, values, scale, *seen)
    y = gated_heads(y, m.linear(x, gate, count).sigmoid(), True) if gate else y.merge_heads()
    return m.linear(y, "self_attn.o_proj", m.hidden, bias)

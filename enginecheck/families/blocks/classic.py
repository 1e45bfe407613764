"""What the families from before Llama share: heads that divide the stream evenly, partial rope, and ALiBi."""

from dataclasses import replace

from enginecheck.families.blocks.attention import HeadSizes, heads
from enginecheck.families.blocks.rope import Rotary, parameters, rope
from enginecheck.families.blocks.stream import norm
from enginecheck.families.builder import Builder, Projection
from enginecheck.program import TracedTensor

MOST_SLOPES = 1 << 12


def even_heads(m: Builder, shared: int | None = None) -> HeadSizes:
    """Heads that ignore `head_dim`. Each has its own key and value, unless they share so many."""
    count = m.config.size("num_attention_heads")
    if m.hidden % count or count % (shared or count):
        multiple = f", and a multiple of the {shared} KV heads" if shared else ""
        raise m.config.invalid("num_attention_heads", f"a divisor of the width of {m.hidden}{multiple}")
    return HeadSizes(count, shared or count, m.hidden // count)


def partial_rope(m: Builder, adjacent: bool = False) -> Rotary | None:
    """Rope on a share of each head. A share of 0 means none."""
    if not m.gguf and (p := parameters(m)).get("partial_rotary_factor") == 0 and p.get("rope_type") == "default":
        return None
    return rope(m, adjacent=adjacent, partial=True)


def stacked_qkv(m: Builder, bias: bool | None) -> list[Projection]:
    """Q, K and V of a GGUF in which llama.cpp takes only one matrix. A `bias` of None counts if it is stored."""
    h, role = heads(m), "self_attn.qkv_proj"
    widths = (h.q * h.size, h.kv * h.size, h.kv * h.size)
    whole = m.projection(role, sum(widths))
    if bias is not None:
        whole = whole._replace(bias=m.weight(f"{role}.bias", sum(widths)) if bias else None)
    return whole.split(*widths)


def require_stacked_qkv(m: Builder) -> None:
    """That matrix and its bias must be stored, where `attention` would take others in their place."""
    h = heads(m)
    rows = (h.q + 2 * h.kv) * h.size
    m.inert |= {m.name("self_attn.qkv_proj.weight"): (rows, m.hidden), m.name("self_attn.qkv_proj.bias"): (rows,)}


def stored_norm(m: Builder, x: TracedTensor, role: str) -> TracedTensor:
    """The family's norm, with a bias if one is stored."""
    return norm(m, x, role, replace(m.family.norms, bias=m.has(f"{role}.bias")))


def alibi_slopes(m: Builder) -> list[float]:
    """A geometric series down to 1/256. Heads beyond a power of two take the steps in between."""
    count = m.config.size("num_attention_heads")
    if count > MOST_SLOPES:
        raise m.config.invalid("num_attention_heads", f"at most {MOST_SLOPES} with ALiBi")
    whole = 1 << (count.bit_length() - 1)
    steps = [*range(1, whole + 1), *(index + 0.5 for index in range(count - whole))]
    return [2 ** (-8 * step / whole) for step in steps]

"""What the families from before Llama share: heads that divide the stream evenly, partial rope, and ALiBi."""

from enginecheck.families.blocks.attention import HeadSizes
from enginecheck.families.blocks.rope import Rotary, parameters, rope
from enginecheck.families.builder import Builder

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


def alibi_slopes(m: Builder) -> list[float]:
    """A geometric series down to 1/256. Heads beyond a power of two take the steps in between."""
    count = m.config.size("num_attention_heads")
    if count > MOST_SLOPES:
        raise m.config.invalid("num_attention_heads", f"at most {MOST_SLOPES} with ALiBi")
    whole = 1 << (count.bit_length() - 1)
    steps = [*range(1, whole + 1), *(index + 0.5 for index in range(count - whole))]
    return [2 ** (-8 * step / whole) for step in steps]

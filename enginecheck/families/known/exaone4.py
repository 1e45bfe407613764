"""EXAONE 4: OLMo 2's norms after each block. Where some layers have a window, the others have no rope."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.layers import patterned_window
from enginecheck.families.blocks.rope import rope
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import llama, olmo2
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    # With layer_types the pattern is not read, and may be a string such as "LLLG".
    period = c.size("sliding_window_pattern") if c.get("layer_types") is None else 1
    rotary, window = rope(m), patterned_window(m, period)
    rotated = window is not None or c.get("sliding_window") is None
    return attention(m, x, rotary if rotated else None, qk_norm="head", window=window)


FAMILY = Family(
    lambda m: olmo2.forward(m, mixer),
    defaults=llama.BASE
    | {
        "vocab_size": 102400,
        "intermediate_size": 16384,
        "num_key_value_heads": 32,
        "rms_norm_eps": 1e-5,
        "sliding_window": 4096,
        "sliding_window_pattern": 4,
        "layer_types": None,
    },
)

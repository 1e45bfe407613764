"""The GGUF architecture `exaone4`."""

from functools import partial

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.layers import slides, window_if
from enginecheck.families.blocks.rope import rope
from enginecheck.families.builder import Builder
from enginecheck.families.family import Architecture, Family, Gguf
from enginecheck.families.known import olmo2
from enginecheck.families.spelling import WINDOW_KEYS
from enginecheck.program import TracedTensor

WINDOWED_DEPTH = 64  # llama.cpp recognises the 32B model by this, and gives no other a window


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    rotary, windowed = rope(m), m.depth == WINDOWED_DEPTH
    window = window_if(m, windowed and slides(m, 4))
    return attention(m, x, rotary if window or not windowed else None, qk_norm="head", window=window)


FAMILY = Family(
    partial(olmo2.forward, mixer=mixer),
    defaults={"hidden_act": "silu"},
    gguf=Gguf(
        defaults={"sliding_window": 4096},
        inert=WINDOW_KEYS,
        names={"post_attention_layernorm": "post_attention_norm", "post_feedforward_layernorm": "post_ffw_norm"},
        rope_factors="freqs",
        unscaled=("mlp.",),
        counts=("sliding_window",),
        draft_blocks=True,
    ),
)
ARCHITECTURE = Architecture("exaone4", "exaone4", reads=WINDOW_KEYS, family=FAMILY)

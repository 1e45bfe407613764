"""The GGUF architecture `exaone-moe`, in which only the layers with a window have rope."""

from dataclasses import replace

from enginecheck.families.architectures import dots1
from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.layers import slides, window_if
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Architecture
from enginecheck.families.known import exaone_moe
from enginecheck.families.spelling import WINDOW_KEYS
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    m.config.number("rope_local_base_freq", 0.0)  # llama.cpp loads it, and uses the model's base
    rotary, window = rope(m), window_if(m, slides(m, 4))
    return attention(m, x, rotary if window else None, qk_norm="head", window=window)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    return dots1.ffn(m, x, m.config.count("shared_intermediate_size") or m.config.size("moe_intermediate_size"))


GGUF = replace(
    dots1.GGUF,
    keys={**dots1.GGUF.keys, "shared_intermediate_size": "expert_shared_feed_forward_length"},
    defaults={key: value for key, value in dots1.GGUF.defaults.items() if key != "expert_gating_func"}
    | {"n_shared_experts": 0, "shared_intermediate_size": 0},
    counts=(*dots1.GGUF.counts, "sliding_window"),
    rope_factors="freqs",
    draft_blocks=True,
)
FAMILY = replace(exaone_moe.FAMILY, forward=decoder(mixer, ffn), gguf=GGUF)
ARCHITECTURE = Architecture("exaone-moe", "exaone_moe", (*WINDOW_KEYS, "expert_gating_func"), FAMILY)

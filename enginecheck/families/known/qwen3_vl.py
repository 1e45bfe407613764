"""Qwen3-VL. On text alone it is Qwen3 without windows, since every axis of its rope has the same position."""

from enginecheck.families.blocks import sections
from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import LANGUAGE_MODEL, Family, Gguf, Wrapper
from enginecheck.families.known import llama
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    rotary = sections.sectioned_rope(m, interleaved=True)
    return attention(m, x, rotary, bias=m.config.flag("attention_bias"), qk_norm="head")


_TEXT = llama.BASE | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "head_dim": 128,
    "max_position_embeddings": 128000,
    "attention_bias": False,
    "rope_theta": 5e5,
}

GGUF = Gguf(
    keys=sections.KEYS | {"deepstack_layers": "n_deepstack_layers"},
    defaults={"deepstack_layers": 0},
    counts=("deepstack_layers",),  # what those layers add is zero for text
    unscaled=("mlp.",),
)

FAMILY = Wrapper(
    "qwen3_vl_text",
    own=Family(decoder(mixer, gated_ffn), defaults=_TEXT, gguf=GGUF),
    bodies=LANGUAGE_MODEL,
    more_bodies=("model.model.language_model.",),
    heads=("lm_head",),
    left_out={r"(model\.)?visual\.": "the vision tower"},
    outer={"tie_word_embeddings": False},
    tower="qwen3_vl",
)

"""GLM-4.1V. On text alone it is GLM-4-0414, since every axis of its rope has the same position."""

from functools import partial

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.classic import even_heads
from enginecheck.families.blocks.rope import rope
from enginecheck.families.builder import Builder
from enginecheck.families.family import LANGUAGE_MODEL, Family, Wrapper
from enginecheck.families.known import glm4, llama
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    h = even_heads(m, c.size("num_key_value_heads", c.size("num_attention_heads")))
    # Here `head_dim` reaches only the rope.
    rotary = rope(m, c.size("head_dim", h.size), adjacent=True, partial=True)
    return attention(m, x, rotary, shape=h, bias=True, out_bias=False)


_TEXT = Family(
    partial(glm4.forward, mixer=mixer),
    defaults=llama.BASE
    | {"vocab_size": 151552, "intermediate_size": 13696, "num_hidden_layers": 40, "num_key_value_heads": 2}
    | {"max_position_embeddings": 32768, "rms_norm_eps": 1e-5},
)

FAMILY = Wrapper(
    "glm4v_text",
    own=_TEXT,
    bodies=LANGUAGE_MODEL,
    more_bodies=("model.model.language_model.",),
    heads=("lm_head",),
    left_out={r"(model\.)?visual\.": "the vision tower"},
    outer={"tie_word_embeddings": False},
    flat=True,
    once_flat=True,
    tied_inside=True,
)

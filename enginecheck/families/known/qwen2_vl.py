"""Qwen2-VL. On text alone it is Qwen2, since every axis of its rope has the same position."""

from enginecheck.families.blocks import sections
from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import LANGUAGE_MODEL, Family, Gguf, Wrapper
from enginecheck.families.known import qwen2
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    for key in ("original_max_position_embeddings", "partial_rotary_factor"):
        if not c.prefix and c.values.get(key) is not None:
            raise c.invalid(key, "inside the rope block, since transformers does not pass it to the text model")
    rotary = sections.sectioned_rope(m, interleaved=False) if m.gguf else rope(m, renamed={"mrope": "default"})
    return attention(m, x, rotary, bias=True, out_bias=False, window=qwen2.window(m))


_TEXT = {
    **{key: value for key, value in qwen2.FAMILY.defaults.items() if key != "head_dim"},
    "vocab_size": 152064,
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "max_window_layers": 80,
    "rope_theta": 1e6,
}

# llama.cpp does not read this architecture's epsilon, and so computes with none.
_GGUF = Gguf(keys=sections.KEYS | {"rms_norm_eps": None}, defaults={"rms_norm_eps": 0.0})

FAMILY = Wrapper(
    "qwen2_vl_text",
    own=Family(decoder(mixer, gated_ffn), defaults=_TEXT, gguf=_GGUF),
    bodies=("model.", *LANGUAGE_MODEL, "model.model."),
    more_heads=(),
    heads=("lm_head",),
    left_out={r"(model\.)?visual\.": "the vision tower"},
    outer={"tie_word_embeddings": False},
    tower="qwen2_vl",
    flat=True,
    tied_inside=True,
)

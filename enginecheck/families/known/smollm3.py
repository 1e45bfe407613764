"""SmolLM3: Llama with no rope in every fourth layer. Those layers may have a window instead."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.layers import FULL, SLIDING, layer_type, window_if
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.families.known import llama
from enginecheck.program import TracedTensor


def rotates(m: Builder) -> bool:
    c = m.config
    if c.get("no_rope_layers") is None:
        return (m.layer + 1) % c.size("no_rope_layer_interval") != 0
    flags = c.items("no_rope_layers")  # despite the name, 1 means that a layer has rope
    if len(flags) < m.depth:
        raise c.invalid("no_rope_layers", f"a list of {m.depth}")
    return bool(flags[m.layer])


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    rotary, rotated, window = rope(m), rotates(m), None
    if not m.gguf:
        sliding = c.flag("use_sliding_window") and c.get("sliding_window") is not None and not rotated
        window = window_if(m, layer_type(m, SLIDING if sliding else FULL) == SLIDING)
    return attention(m, x, rotary if rotated else None, bias=c.flag("attention_bias"), window=window)


FAMILY = Family(
    decoder(mixer, lambda m, x: gated_ffn(m, x, bias=m.config.flag("mlp_bias"))),
    defaults={
        **llama.FAMILY.defaults,
        "vocab_size": 128256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "tie_word_embeddings": True,
        "rope_theta": 2e6,
        "use_sliding_window": False,
        "no_rope_layer_interval": 4,
        **dict.fromkeys(("sliding_window", "no_rope_layers", "layer_types")),
    },
    gguf=Gguf(inert=("attention.rope_pattern", "attention.sliding_window"), permuted=True),
)

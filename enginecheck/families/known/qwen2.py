"""Qwen2: biases on Q, K and V, and a window in the upper layers if the config turns it on."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.layers import FULL, SLIDING, layer_type, window_if
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.families.known import llama
from enginecheck.program import TracedTensor


def window(m: Builder) -> int | None:
    if m.gguf:
        return None
    c = m.config
    enabled = c.flag("use_sliding_window") and c.get("sliding_window") is not None
    sliding = layer_type(m, SLIDING if enabled and m.layer >= c.count("max_window_layers") else FULL) == SLIDING
    if sliding and not enabled:
        raise c.invalid("use_sliding_window", "true, with a sliding_window, since layer_types has sliding layers")
    return window_if(m, sliding)


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    return attention(m, x, rope(m), bias=True, out_bias=False, window=window(m))


FAMILY = Family(
    decoder(mixer, gated_ffn),
    defaults=llama.BASE
    | {
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
        "layer_types": None,
    },
    gguf=Gguf(inert=("attention.sliding_window", "use_parallel_residual"), optional_biases=("//output",)),
)

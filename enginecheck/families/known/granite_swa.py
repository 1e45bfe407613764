"""Granite with sinks, a window in all but the first of every four layers, and a theta for each layer."""

from functools import partial

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.layers import FULL, SLIDING, layer_type, window_if
from enginecheck.families.blocks.rope import Rotary, from_block, head_size, parameters, rope
from enginecheck.families.builder import Builder
from enginecheck.families.config import Config
from enginecheck.families.family import Family
from enginecheck.families.known import granite, llama
from enginecheck.program import TracedTensor


def layer_rope(m: Builder) -> Rotary | None:
    if m.config.get("layer_rope_theta") is None:
        return rope(m)
    shared = parameters(m)
    shared.get("rope_theta")  # read, and replaced
    theta = m.config.numbers("layer_rope_theta", m.depth, least=0)[m.layer]
    own = Config({**shared.values, "rope_theta": theta}, shared.defaults, shared.prefix)
    own.read = shared.read
    return from_block(m, own, head_size(m)) if theta else None


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    window = window_if(m, layer_type(m, SLIDING if m.layer % 4 else FULL) == SLIDING)
    scale = c.number("attention_multiplier")
    return attention(m, x, layer_rope(m), bias=c.flag("attention_bias"), scale=scale, window=window, sinks=True)


FAMILY = Family(
    partial(granite.forward, mixer=mixer),
    defaults={
        **llama.FAMILY.defaults,
        "vocab_size": 100352,
        "hidden_size": 2560,
        "intermediate_size": 8192,
        "num_hidden_layers": 24,
        "num_attention_heads": 20,
        "num_key_value_heads": 4,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "sliding_window": 128,
        **dict.fromkeys(("layer_types", "layer_rope_theta")),
        **dict.fromkeys(("embedding_multiplier", "logits_scaling", "residual_multiplier", "attention_multiplier"), 1.0),
    },
)

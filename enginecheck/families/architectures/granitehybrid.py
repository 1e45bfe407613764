"""The GGUF architecture `granitehybrid`, which also holds Bamba. A layer without KV heads is Mamba-2."""

from dataclasses import replace
from functools import partial

from enginecheck.families.architectures import granitemoe
from enginecheck.families.blocks.attention import attention, heads
from enginecheck.families.blocks.recurrent import mamba2, mamba_head_size
from enginecheck.families.blocks.rope import rope
from enginecheck.families.builder import Builder
from enginecheck.families.family import Architecture
from enginecheck.families.known import granite, granitemoehybrid
from enginecheck.families.known.mamba2 import GGUF as MAMBA2
from enginecheck.families.spelling import SSM_KEYS
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    if not c.count("num_key_value_heads", 1):
        return mamba2(m, x, mamba_head_size(m, c.size("inner_size")))
    scale = granite.factor(m, "attention_multiplier", heads(m).size ** -0.5)
    return attention(m, x, rope(m) if c.flag("use_rope") else None, scale=scale)


# Converters write these for a model without rope too.
ROPE_KEYS = ("rope.freq_base", "rope.scaling.type", "rope.scaling.factor", "rope.scaling.original_context_length")
GGUF = replace(
    granitemoe.GGUF,
    keys={**granitemoe.GGUF.keys, **granite.GGUF.keys, **MAMBA2.keys},
    defaults={**granitemoe.GGUF.defaults, "logits_scaling": 1.0},
    counts=(*granitemoe.GGUF.counts, *MAMBA2.keys, "rotary_dim"),
    inert=ROPE_KEYS,
    names=MAMBA2.names,
    partial_rope=True,
    rope_factors="freqs",
)
FAMILY = replace(granitemoehybrid.FAMILY, forward=partial(granite.forward, mixer=mixer, ffn=granitemoe.ffn), gguf=GGUF)
ARCHITECTURE = Architecture("granitehybrid", "granitemoehybrid", SSM_KEYS, FAMILY)

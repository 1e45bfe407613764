"""The GGUF architecture `falcon-h1`. Conversion has multiplied all the factors into the weights."""

from dataclasses import replace

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.recurrent import mamba2, mamba_head_size
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Architecture, Gguf
from enginecheck.families.known import falcon_h1
from enginecheck.families.known.mamba2 import GGUF as MAMBA2
from enginecheck.families.spelling import SSM_KEYS
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    size = mamba_head_size(m, m.config.size("inner_size"))
    return mamba2(m, x, size, normed=m.has("mixer.norm.weight")) + attention(m, x, rope(m))


GGUF = Gguf(
    keys=MAMBA2.keys,
    names={**MAMBA2.names, "post_attention_layernorm.weight": "ffn_norm"},
    optional_biases=("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
    unscaled=("mlp.",),
    partial_rope=True,
)
FAMILY = replace(falcon_h1.FAMILY, forward=decoder(mixer, gated_ffn), gguf=GGUF)
ARCHITECTURE = Architecture("falcon-h1", "falcon_h1", SSM_KEYS, FAMILY)

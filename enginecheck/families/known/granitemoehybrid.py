"""Granite 4: Mamba-2 with attention in some layers, a shared FFN beside any experts, and Granite's factors."""

from functools import partial

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.layers import FULL, LINEAR, layer_type
from enginecheck.families.blocks.recurrent import mamba2, mamba_head_size
from enginecheck.families.blocks.rope import rope
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import bamba, granite, granitemoe, granitemoeshared
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    if layer_type(m, LINEAR, (FULL, LINEAR)) == LINEAR:
        return mamba2(m, x, mamba_head_size(m))
    rotary = rope(m) if c.get("position_embedding_type") == "rope" else None
    return attention(m, x, rotary, bias=c.flag("attention_bias"), scale=c.number("attention_multiplier"))


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    shared = gated_ffn(m, x, module="shared_mlp", width=m.config.size("shared_intermediate_size"), fused=True)
    return granitemoe.ffn(m, x) + shared if m.config.count("num_experts") else shared


FAMILY = Family(
    partial(granite.forward, mixer=mixer, ffn=ffn),
    defaults={**granitemoe.FAMILY.defaults, **bamba.MAMBA}
    | {"layer_types": None, "position_embedding_type": None, "shared_intermediate_size": 1024},
    inert=("mamba_chunk_size", "rope_parameters", "rope_scaling", "rope_theta"),  # the last three only without rope
    keys={**bamba.FAMILY.keys, **granitemoe.FAMILY.keys},
    aliases={"layers_block_type": "layer_types"},
    names={**granitemoeshared.FAMILY.names, "mixer": "mamba"},
)

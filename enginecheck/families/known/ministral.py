"""Ministral: Mistral with a window in the layers that `layer_types` picks."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.layers import FULL, SLIDING, layer_type, window_if
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import mistral
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    kind = layer_type(m, FULL if m.config.get("sliding_window") is None else SLIDING)
    return attention(m, x, rope(m), window=window_if(m, kind == SLIDING))


FAMILY = Family(
    decoder(mixer, gated_ffn), defaults={**mistral.FAMILY.defaults, "layer_types": None}, classes=("Mistral",)
)

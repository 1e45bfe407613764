"""Mistral: Llama with one window for all layers. Its GGUF spelling is Llama's."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import llama
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    return attention(m, x, rope(m), window=m.config.optional_size("sliding_window"))


FAMILY = Family(
    decoder(mixer, gated_ffn),
    defaults=llama.BASE
    | {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    redirect=lambda config: "ministral" if "layer_types" in config else None,
)

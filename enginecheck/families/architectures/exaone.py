"""The GGUF architecture `exaone`: Llama's forward pass, without the reordering of Q and K."""

from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.family import Architecture, Family, Gguf
from enginecheck.families.known import llama

FAMILY = Family(
    decoder(llama.mixer, gated_ffn),
    defaults={"hidden_act": "silu", "attention_bias": False},
    gguf=Gguf(rope_factors="freqs", unscaled=("mlp.",)),
)
ARCHITECTURE = Architecture("exaone", "exaone", family=FAMILY)

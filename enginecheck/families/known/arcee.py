"""Arcee AFM: Llama with a plain FFN and squared ReLU."""

from enginecheck.families.blocks.ffn import plain_ffn
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.families.known import llama
from enginecheck.program import TracedTensor


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    return plain_ffn(m, x, bias=m.config.flag("mlp_bias"))


FAMILY = Family(
    decoder(llama.mixer, ffn),
    defaults=llama.BASE
    | {"hidden_size": 2560, "intermediate_size": 18432, "hidden_act": "relu2", "max_position_embeddings": 4096}
    | {"rms_norm_eps": 1e-5, "attention_bias": False, "mlp_bias": False},
    gguf=Gguf(permuted=True, rope_factors="freqs", unscaled=("mlp.",)),
)

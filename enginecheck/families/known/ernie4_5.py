"""ERNIE 4.5: Llama with rope on adjacent pairs, and one key for all biases."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.families.known import llama
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    return attention(m, x, rope(m, adjacent=True), bias=m.config.flag("use_bias"))


FAMILY = Family(
    decoder(mixer, llama.ffn),
    defaults=llama.BASE
    | {"vocab_size": 103424, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 18}
    | {"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 131072}
    | {"rms_norm_eps": 1e-5, "rope_theta": 500000.0, "use_bias": False, "tie_word_embeddings": True},
    keys={"mlp_bias": "use_bias"},
    gguf=Gguf(inert=("rope.dimension_sections",), unscaled=("mlp.",)),
)

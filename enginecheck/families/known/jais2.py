"""Jais 2: Llama with LayerNorm, biases, a plain FFN and squared ReLU."""

from enginecheck.families.blocks.stream import LAYER_NORM
from enginecheck.families.family import Family, Gguf
from enginecheck.families.known import arcee

FAMILY = Family(
    arcee.FAMILY.forward,
    defaults={"vocab_size": 150272, "hidden_size": 3328, "intermediate_size": 26624, "num_hidden_layers": 32}
    | {"num_attention_heads": 26, "num_key_value_heads": None, "head_dim": None, "max_position_embeddings": 8192}
    | {"hidden_act": "relu2", "layer_norm_eps": 1e-5, "attention_bias": True, "mlp_bias": True}
    | {"tie_word_embeddings": False},
    norms=LAYER_NORM,
    gguf=Gguf(unscaled=("mlp.",)),
)

"""Nemotron-4 and Minitron: LayerNorm that stores its gain minus one, rope on half a head, and a plain FFN."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.classic import partial_rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf, Norms
from enginecheck.families.known import arcee
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    return attention(m, x, partial_rope(m), bias=m.config.flag("attention_bias"))


FAMILY = Family(
    decoder(mixer, arcee.ffn),
    defaults={"vocab_size": 256000, "hidden_size": 6144, "intermediate_size": 24576, "num_hidden_layers": 32}
    | {"num_attention_heads": 48, "num_key_value_heads": None, "head_dim": None, "max_position_embeddings": 4096}
    | {"hidden_act": "relu2", "norm_eps": 1e-5, "attention_bias": False, "mlp_bias": False}
    | {"partial_rotary_factor": 0.5, "tie_word_embeddings": False},
    norms=Norms("layer", "norm_eps", plus_one=True, bias=True),
    gguf=Gguf(
        keys={"norm_eps": "attention.layer_norm_epsilon"},
        optional_biases=("self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"),
        head="required",
        partial_rope=True,
        unscaled=("mlp.",),
    ),
)

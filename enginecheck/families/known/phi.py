"""Phi-1 and Phi-2: parallel blocks under one LayerNorm, rope on part of a head, and biases everywhere."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.classic import partial_rope
from enginecheck.families.blocks.stream import LAYER_NORM, embedding, head, parallel_layers
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.families.known import gpt_neox
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    return attention(m, x, partial_rope(m), bias=True, qk_norm="head" if m.config.flag("qk_layernorm") else None)


def forward(m: Builder) -> TracedTensor:
    return head(m, parallel_layers(m, embedding(m), mixer, gpt_neox.ffn), bias=True)


FAMILY = Family(
    forward,
    defaults={"vocab_size": 51200, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24}
    | {"num_attention_heads": 32, "num_key_value_heads": None, "head_dim": None, "max_position_embeddings": 2048}
    | {"hidden_act": "gelu_new", "layer_norm_eps": 1e-5, "qk_layernorm": False, "partial_rotary_factor": 0.5}
    | {"tie_word_embeddings": False},
    norms=LAYER_NORM,
    names={"norm": "final_layernorm", "mlp.up_proj": "mlp.fc1", "mlp.down_proj": "mlp.fc2"}
    | {"self_attn.o_proj": "self_attn.dense"}
    | {f"self_attn.{n}_norm": f"self_attn.{n}_layernorm" for n in "qk"},
    gguf=Gguf(head="required", partial_rope=True),
)

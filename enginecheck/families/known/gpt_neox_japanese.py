"""GPT-NeoX-Japanese: blocks in sequence, whose matrices have no bias but the last attention's output."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.classic import even_heads, partial_rope
from enginecheck.families.blocks.ffn import plain_ffn
from enginecheck.families.blocks.stream import LAYER_NORM, decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import gpt_neox
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    last = m.layer == m.depth - 1
    return attention(m, x, partial_rope(m), shape=even_heads(m), out_bias=last, fused="by-head")


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    return plain_ffn(m, x, width=m.hidden * m.config.size("intermediate_multiple_size"))


FAMILY = Family(
    decoder(mixer, ffn),
    defaults={"vocab_size": 32000, "hidden_size": 2560, "intermediate_multiple_size": 4, "num_hidden_layers": 32}
    | {"num_attention_heads": 32, "head_dim": None, "max_position_embeddings": 2048, "hidden_act": "gelu"}
    | {"layer_norm_eps": 1e-5, "tie_word_embeddings": True, "rotary_emb_base": 10000.0, "rotary_pct": 1.0},
    inert=gpt_neox.FAMILY.inert,
    keys=gpt_neox.FAMILY.keys,
    norms=LAYER_NORM,
    names={**gpt_neox.FAMILY.names, "self_attn.o_proj.bias": "attention.dense_bias"},
    bodies=("gpt_neox_japanese.", ""),
    heads=("embed_out",),
)

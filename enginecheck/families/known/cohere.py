"""Command R: parallel blocks under one LayerNorm with no bias, rope on adjacent pairs, and scaled logits."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import Sublayer, embedding, head, parallel_layers
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf, Norms
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    normed = m.depth >= 64 if m.gguf else c.flag("use_qk_norm")  # llama.cpp recognises Command R+ by its depth
    rotary = rope(m, adjacent=True)
    return attention(m, x, rotary, bias=c.flag("attention_bias"), qk_norm="each-head" if normed else None)


def forward(m: Builder, mixer: Sublayer = mixer) -> TracedTensor:
    scale = m.config.number("logit_scale")
    return head(m, parallel_layers(m, embedding(m), mixer, gated_ffn), scale=scale or 1.0 if m.gguf else scale)


BASE = (
    {"vocab_size": 256000, "hidden_size": 8192, "intermediate_size": 22528, "num_hidden_layers": 40}
    | {"num_attention_heads": 64, "num_key_value_heads": None, "head_dim": None, "max_position_embeddings": 8192}
    | {"hidden_act": "silu", "layer_norm_eps": 1e-5, "logit_scale": 0.0625, "attention_bias": False}
    | {"tie_word_embeddings": True}
)

FAMILY = Family(
    forward,
    defaults=BASE | {"rope_theta": 500000.0, "use_qk_norm": False},
    norms=Norms("layer", "layer_norm_eps"),
    gguf=Gguf(
        keys={"logit_scale": "logit_scale"},
        defaults={"logit_scale": 0.0},
        head="tied",
        partial_rope=True,
        unscaled=("mlp.",),
    ),
)

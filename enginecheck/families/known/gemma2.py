"""Gemma 2: a norm on each side of a block, a window in every other layer, and soft caps on scores and logits."""

from collections.abc import Callable

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.layers import slides, window_if
from enginecheck.families.blocks.rope import from_gguf, head_size, rope, stored_factor
from enginecheck.families.blocks.stream import Sublayer, embedding, head, norm, sandwich
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf, Norms
from enginecheck.families.known import gemma
from enginecheck.program import TracedTensor


def score_scale(m: Builder, depth_of_27b: int) -> float:
    if m.gguf:  # the key is not converted: llama.cpp tells the one size that differs by its depth
        scalar = m.hidden // m.config.size("num_attention_heads") if m.depth == depth_of_27b else head_size(m)
        return float(max(scalar, 1) ** -0.5)
    return float(m.config.positive("query_pre_attn_scalar") ** -0.5)


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    sliding, rotary = slides(m, period=2), rope(m)
    if m.gguf and sliding:
        rotary = from_gguf(m, head_size(m), c.optional_positive("rope_local_base_freq"), stored_factor(m))
    gemma.require_causal(m)
    return attention(
        m,
        x,
        rotary,
        bias=c.flag("attention_bias"),
        scale=score_scale(m, depth_of_27b=46),
        window=window_if(m, sliding),
        softcap=c.optional_positive("attn_logit_softcapping"),
    )


def logit_cap(m: Builder) -> float | None:
    return m.config.optional_positive("final_logit_softcapping")


def forward(m: Builder, mixer: Sublayer = mixer, cap: Callable[[Builder], float | None] = logit_cap) -> TracedTensor:
    x = embedding(m, scale=m.hidden**0.5)
    for _ in m.layers():
        x = x + sandwich(m, x, mixer, "input_layernorm", "post_attention_layernorm")
        x = x + sandwich(m, x, gated_ffn, "pre_feedforward_layernorm", "post_feedforward_layernorm")
    return head(m, norm(m, x, "norm"), softcap=cap(m))


SANDWICH_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_CAPS_AND_WINDOW = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0, "sliding_window": 4096}

FAMILY = Family(
    forward,
    defaults={
        "vocab_size": 256000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
        "attention_bias": False,
        "query_pre_attn_scalar": 256,
        "layer_types": None,
        "use_bidirectional_attention": None,
        **_CAPS_AND_WINDOW,
    },
    keys={"hidden_act": "hidden_activation"},
    norms=Norms(plus_one=True),
    gguf=Gguf(defaults=_CAPS_AND_WINDOW, names=SANDWICH_NAMES, head="tied", partial_rope=True),
)

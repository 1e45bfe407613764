"""OLMo 2: norms after each block only, and across all heads of queries and keys. Its GGUF also holds OLMo 3."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.layers import patterned_window
from enginecheck.families.blocks.rope import Rotary, rope
from enginecheck.families.blocks.stream import Sublayer, embedding, head, norm
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.families.known import llama
from enginecheck.program import Rope, TracedTensor


def attend(m: Builder, x: TracedTensor, rotary: Rotary, window: int | None) -> TracedTensor:
    return attention(m, x, rotary, bias=m.config.flag("attention_bias"), qk_norm="whole", window=window)


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    rotary, window = rope(m), patterned_window(m, period=4) if m.gguf else None
    return attend(m, x, Rotary(Rope(rotary.rope.dims, rotary.rope.theta)) if window else rotary, window)


def forward(m: Builder, mixer: Sublayer = mixer, ffn: Sublayer = gated_ffn) -> TracedTensor:
    x = embedding(m)
    for _ in m.layers():
        x = x + norm(m, mixer(m, x), "post_attention_layernorm")
        x = x + norm(m, ffn(m, x), "post_feedforward_layernorm")
    return head(m, norm(m, x, "norm"))


FAMILY = Family(
    forward,
    defaults=llama.BASE | {"vocab_size": 50304, "rms_norm_eps": 1e-5, "attention_bias": False},
    gguf=Gguf(
        defaults={"sliding_window": 0},
        inert=("rope.freq_base_swa",),
        names={"post_attention_layernorm": "post_attention_norm", "post_feedforward_layernorm": "post_ffw_norm"},
        head="required",
    ),
)

"""The text model of North Micro Vision: Command A with a rope, or none, for each kind of layer."""

from enginecheck.families.blocks import layer_ropes
from enginecheck.families.blocks.attention import attention, heads
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.layers import FULL, SLIDING, layer_type, window_if
from enginecheck.families.blocks.stream import embedding, head, parallel_layers
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import cohere
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    kind, h = layer_type(m, FULL), heads(m)
    if m.config.given("head_dim") and m.config.size("head_dim") != h.size:
        raise m.config.invalid("head_dim", f"the width over the heads, {h.size}")
    rotary, window = layer_ropes.rope_of(m, kind, h.size), window_if(m, kind == SLIDING)
    return attention(m, x, rotary, bias=m.config.flag("attention_bias"), window=window)


def forward(m: Builder) -> TracedTensor:
    return head(m, parallel_layers(m, embedding(m), mixer, gated_ffn), scale=m.config.number("logit_scale", 1.0))


FAMILY = Family(
    forward,
    defaults={key: value for key, value in cohere.BASE.items() if key != "head_dim"}
    | layer_ropes.defaults()
    | {"logit_scale": None, "sliding_window": 4096, "layer_types": None},
    inert=("pooling",),
    norms=cohere.FAMILY.norms,
)

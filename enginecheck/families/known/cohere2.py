"""Command R7B and Command A: Command R with a window in three layers of four, and no rope in the others."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.layers import slides, window_if
from enginecheck.families.blocks.rope import rope
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.families.known import cohere
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c, rotary = m.config, rope(m, adjacent=True)
    sliding = slides(m, 4 if m.gguf or c.get("layer_types") is not None else c.size("sliding_window_pattern"))
    return attention(m, x, rotary if sliding else None, bias=c.flag("attention_bias"), window=window_if(m, sliding))


FAMILY = Family(
    lambda m: cohere.forward(m, mixer),
    defaults=cohere.BASE | {"sliding_window": 4096, "sliding_window_pattern": 4, "layer_types": None},
    norms=cohere.FAMILY.norms,
    gguf=Gguf(keys={"logit_scale": "logit_scale"}, inert=("rope.freq_base_swa",), head="tied", partial_rope=True),
)

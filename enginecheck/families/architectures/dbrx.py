"""The GGUF architecture `dbrx`."""

from enginecheck.families.blocks.attention import heads, mask
from enginecheck.families.blocks.classic import stacked_qkv
from enginecheck.families.blocks.experts import experts, routing
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Architecture, Family, Gguf, Norms
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    h, rotary, clip = heads(m), rope(m), m.config.number("clip_qkv")
    q, k, v = (each(x).clamp(-clip, clip) if clip > 0 else each(x) for each in stacked_qkv(m, bias=False))
    y = rotary(q.split_heads(h.q)).attend(rotary(k.split_heads(h.kv)), v.split_heads(h.kv), None, mask(m))
    return m.linear(y.merge_heads(), "self_attn.o_proj", m.hidden)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    return experts(m, x, routing(m), m.config.size("intermediate_size"))


FAMILY = Family(
    decoder(mixer, ffn),
    defaults={"hidden_act": "silu"},
    norms=Norms("layer", "layer_norm_eps"),
    gguf=Gguf(
        keys={"clip_qkv": "attention.clamp_kqv"},
        names={"post_attention_layernorm": "attn_output_norm"},
        head="required",
    ),
)
ARCHITECTURE = Architecture("dbrx", "dbrx", family=FAMILY)

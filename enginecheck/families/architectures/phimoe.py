"""The GGUF architecture `phimoe`. llama.cpp has RMSNorm with a bias for LayerNorm, and softmax for SparseMixer."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.experts import experts, routing
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import embedding, head, norm
from enginecheck.families.builder import Builder
from enginecheck.families.family import Architecture, Family, Gguf
from enginecheck.program import TracedTensor


def biased_norm(m: Builder, x: TracedTensor, role: str) -> TracedTensor:
    return norm(m, x, role) + m.weight(f"{role}.bias", m.hidden)


def forward(m: Builder) -> TracedTensor:
    x = embedding(m)
    for _ in m.layers():
        x = x + attention(m, biased_norm(m, x, "input_layernorm"), rope(m), out_bias=True)
        y = biased_norm(m, x, "post_attention_layernorm")
        x = x + experts(m, y, routing(m), m.config.size("intermediate_size"))
    return head(m, biased_norm(m, x, "norm"), bias=True)


FAMILY = Family(forward, defaults={"hidden_act": "silu"}, gguf=Gguf(head="required", rope_factors="long"))
ARCHITECTURE = Architecture("phimoe", "phimoe", family=FAMILY)

"""The GGUF architecture `bloom`, whose residuals always come from before the norms."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.classic import alibi_slopes, require_stacked_qkv
from enginecheck.families.blocks.stream import LAYER_NORM, embedding, head, norm, pre_norm_layers
from enginecheck.families.builder import Builder
from enginecheck.families.family import Architecture, Family, Gguf
from enginecheck.families.known import gpt2
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    require_stacked_qkv(m)
    return attention(m, x, None, bias=True, fused="stacked", slopes=alibi_slopes(m))


def forward(m: Builder) -> TracedTensor:
    return head(m, pre_norm_layers(m, norm(m, embedding(m), "word_embeddings_layernorm"), mixer, gpt2.ffn))


FAMILY = Family(
    forward,
    defaults={"hidden_act": "gelu_new"},
    norms=LAYER_NORM,
    gguf=Gguf(names={"word_embeddings_layernorm": "token_embd_norm"}),
)
ARCHITECTURE = Architecture("bloom", "bloom", family=FAMILY)

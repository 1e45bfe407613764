"""BioGPT: OPT with GELU and a scaled embedding. Its norms ignore `layer_norm_eps`."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.classic import even_heads
from enginecheck.families.blocks.stream import embedding, head, positioned, pre_norm_layers
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import gpt_neox, opt
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    return attention(m, x, None, shape=even_heads(m), bias=True)


def forward(m: Builder) -> TracedTensor:
    x = embedding(m, m.hidden**0.5 if m.config.flag("scale_embedding") else 1.0)
    return head(m, pre_norm_layers(m, positioned(m, x, offset=2), mixer, gpt_neox.ffn))


FAMILY = Family(
    forward,
    defaults={"vocab_size": 42384, "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24}
    | {"num_attention_heads": 16, "max_position_embeddings": 1024, "hidden_act": "gelu", "scale_embedding": True}
    | {"tie_word_embeddings": True},
    inert=("layer_norm_eps", "layerdrop", "hidden_dropout_prob", "attention_probs_dropout_prob"),
    norms=opt.FAMILY.norms,
    names={**opt.FAMILY.names, "norm": "layer_norm"},
    bodies=("biogpt.", ""),
    heads=("output_projection",),
)

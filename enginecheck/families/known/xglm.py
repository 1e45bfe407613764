"""XGLM: BioGPT with sinusoids for positions."""

from enginecheck.families.blocks.stream import embedding, head, pre_norm_layers
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import biogpt, gpt2, gpt_neox, opt
from enginecheck.program import TracedTensor

_OFFSET = 2


def forward(m: Builder) -> TracedTensor:
    c = m.config
    gpt2.refuse_cross_attention(m)
    if m.hidden % 2 or m.hidden < 4:
        raise c.invalid("hidden_size", "an even number from 4")
    if c.count("pad_token_id", 0) >= _OFFSET:
        raise c.invalid("pad_token_id", "0 or 1: transformers also zeroes the position that has this number")
    sinusoids = m.tracer.node("sinusoids", shape=(m.limit + _OFFSET, m.hidden), endpoint=True)
    x = embedding(m, m.hidden**0.5 if c.flag("scale_embedding") else 1.0) + m.ids.positions(_OFFSET).embed(sinusoids)
    return head(m, pre_norm_layers(m, x, biogpt.mixer, gpt_neox.ffn))


FAMILY = Family(
    forward,
    defaults={"vocab_size": 256008, "d_model": 1024, "ffn_dim": 4096, "num_layers": 24, "attention_heads": 16}
    | {"max_position_embeddings": 2048, "activation_function": "gelu", "scale_embedding": True, "pad_token_id": 1}
    | {"add_cross_attention": False, "tie_word_embeddings": True},
    inert=opt.FAMILY.inert,
    keys=opt.FAMILY.keys,
    aliases={"num_attention_heads": "attention_heads", "hidden_size": "d_model", "num_hidden_layers": "num_layers"},
    norms=opt.FAMILY.norms,
    names=biogpt.FAMILY.names,
)

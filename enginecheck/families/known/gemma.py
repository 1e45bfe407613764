"""Gemma: Llama with a scaled embedding, GELU in the gate, and norms that store their gain minus one."""

from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.stream import embedding, head, pre_norm_layers
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf, Norms
from enginecheck.families.known import llama
from enginecheck.program import TracedTensor
from enginecheck.program.task import GENERATE


def asks_both_ways(m: Builder) -> bool:
    return m.config.knows("use_bidirectional_attention") and m.config.flag("use_bidirectional_attention")


def require_causal(m: Builder) -> None:
    """Before Gemma 3 the key does not change the mask, and so acts only with some kernels. `is_causal` does."""
    if asks_both_ways(m) and (m.task == GENERATE or m.config.values.get("is_causal") is not False):
        m.refuse("attention.bidirectional", "attention that is not causal", "use_bidirectional_attention")


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    require_causal(m)
    return llama.mixer(m, x)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    # The published configs say "gelu" and mean its tanh form.
    return gated_ffn(m, x, function="gelu_tanh" if m.config.text("hidden_act") == "gelu" else None)


FAMILY = Family(
    lambda m: head(m, pre_norm_layers(m, embedding(m, scale=m.hidden**0.5), mixer, ffn)),
    defaults={
        "vocab_size": 256000,
        "hidden_size": 3072,
        "intermediate_size": 24576,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "head_dim": 256,
        "hidden_act": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
        "attention_bias": False,
        "use_bidirectional_attention": None,
    },
    norms=Norms(plus_one=True),
    gguf=Gguf(head="tied", partial_rope=True),
)

"""IQuest-Coder: Llama with other defaults. transformers rejects the two features that only its own code has."""

from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import llama
from enginecheck.program import TracedTensor


def forward(m: Builder) -> TracedTensor:
    c = m.config
    if c.get("clip_qkv") is not None:
        raise c.invalid("clip_qkv", "null")
    if c.flag("use_sliding_window"):
        raise c.invalid("use_sliding_window", "false")
    return llama.FAMILY.forward(m)


FAMILY = Family(
    forward,
    defaults={**llama.FAMILY.defaults, "vocab_size": 76800, "hidden_size": 5120, "intermediate_size": 27648}
    | {"num_hidden_layers": 80, "num_attention_heads": 40, "num_key_value_heads": 8, "head_dim": 128}
    | {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "clip_qkv": None, "use_sliding_window": False},
    classes=("Llama",),
)

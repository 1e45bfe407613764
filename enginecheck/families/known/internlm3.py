"""InternLM3: Llama with other defaults, and other names for its bias keys."""

from enginecheck.families.family import Family
from enginecheck.families.known import llama

FAMILY = Family(
    llama.FAMILY.forward,
    defaults=llama.BASE
    | {"vocab_size": 128512, "intermediate_size": 10240, "num_hidden_layers": 48, "max_position_embeddings": 32768}
    | {"num_key_value_heads": 2, "head_dim": 128, "rms_norm_eps": 1e-5, "attention_bias": False, "mlp_bias": False},
    aliases={"qkv_bias": "attention_bias", "bias": "mlp_bias"},
    classes=("Llama",),
)

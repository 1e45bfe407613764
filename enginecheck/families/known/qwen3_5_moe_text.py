"""Qwen3.5 with experts, and a gated shared one, in every layer."""

from dataclasses import replace

from enginecheck.families.blocks import experts
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.known import qwen3_5_text as dense

GGUF = replace(
    dense.GGUF,
    keys={**dense.GGUF.keys, **experts.GATED_SHARED_KEYS},
    defaults={**dense.GGUF.defaults, **experts.GATED_SHARED_DEFAULTS, "intermediate_size": 0},
    inert=(*dense.GGUF.inert, "feed_forward_length"),
    names={**dense.GGUF.names, **experts.GATED_SHARED_NAMES},
    fused_banks=True,
)

FAMILY = replace(
    dense.FAMILY,
    forward=decoder(dense.mixer, experts.experts_with_gated_shared),
    defaults=dense.BASE
    | {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2}
    | {"num_experts": 256, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    gguf=GGUF,
)

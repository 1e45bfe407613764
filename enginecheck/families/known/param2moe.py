"""Param 2: Sarvam-30B with other defaults."""

from dataclasses import replace

from enginecheck.families.known import sarvam_moe

FAMILY = replace(
    sarvam_moe.FAMILY,
    defaults={**sarvam_moe.FAMILY.defaults, "vocab_size": 128000, "hidden_size": 2048, "intermediate_size": 9216}
    | {"num_hidden_layers": 21, "num_attention_heads": 32, "num_key_value_heads": 8, "rope_theta": 5e5}
    | {"max_position_embeddings": 32768, "tie_word_embeddings": True}
    | {"n_routed_experts": 64, "n_shared_experts": 2, "moe_intermediate_size": 2048},
)

"""Sarvam-105B: DeepSeek-V3 with other defaults, whose published config calls YaRN `deepseek_yarn`."""

from enginecheck.families.blocks.rope import parameters
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import deepseek_v3
from enginecheck.program import TracedTensor


def forward(m: Builder) -> TracedTensor:
    scaling = m.config.block("rope_scaling")
    if "deepseek_yarn" in (scaling.get("type"), scaling.get("rope_type")):
        parameters(m, {str(scaling.get("rope_type", "deepseek_yarn")): "yarn"})  # read once, for every layer
    return deepseek_v3.forward(m)


FAMILY = Family(
    forward,
    defaults={**deepseek_v3.FAMILY.defaults, "vocab_size": 262144, "hidden_size": 4096, "intermediate_size": 16384}
    | {"num_hidden_layers": 32, "num_attention_heads": 64, "num_key_value_heads": None, "q_lora_rank": None}
    | {"n_routed_experts": 128, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    | {"num_nextn_predict_layers": 0, "rope_scaling": None},
    inert=("qk_head_dim", "q_head_dim"),
    aliases={**deepseek_v3.FAMILY.aliases, "num_experts": "n_routed_experts", "num_shared_experts": "n_shared_experts"},
    classes=("DeepseekV3",),
)

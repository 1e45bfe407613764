"""How `ernie4_5-moe` is converted."""

from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.converted_header import EXPERT_WIDTH, Header, default_keys
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes. The shared experts' width is right only for the published sizes."""
    default_keys(h, c)
    h.copy(
        ("expert_count", "u32", "moe_num_experts"),
        ("expert_used_count", "u32", "moe_k"),
        ("interleave_moe_layer_step", "u32", "moe_layer_interval"),
        ("leading_dense_block_count", "u32", "moe_layer_start_index"),
        needed=True,
    )
    h.copy(EXPERT_WIDTH, ("expert_shared_count", "u32", "moe_num_shared_experts"))
    if c.get("moe_num_shared_experts"):
        heads = c.need("num_key_value_heads")
        h.put("expert_shared_feed_forward_length", "u32", c.need("intermediate_size") // heads)


CONVERTER = Converter(
    "ernie4_5-moe",
    keys,
    (tensors.stack_experts, tensors.choice_bias),
    vocabulary="sentencepiece",
    skips=r"model\.mtp_(block|emb_norm|hidden_norm|linear_proj)\.\d",
)
CONVERTERS = for_classes(CONVERTER, "Ernie4_5_Moe")

"""How `deepseek2` is converted and loaded."""

import re

from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.architectures import glm4moe
from enginecheck.runtimes.llamacpp.converted_header import ROUTED, VOCABULARY, Header, default_keys
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import Assertions, Loading, Numbers


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    if name := next((name for name in sorted(h.stored) if re.search(r"model\.blocks\.\d", name)), None):
        advice = "Rename `blocks` to `layers` in the names of the text model's tensors, as the publisher stores them."
        raise Unconvertible(name, "it does not know the names under which transformers saves Kimi K2.5", advice)
    c.values["num_key_value_heads"] = 1
    default_keys(h, c)
    rank, rotated = c.need("kv_lora_rank"), c.need("qk_rope_head_dim")
    lengths = {"kv_lora_rank": rank, "key_length": rank + rotated, "value_length": rank}
    lengths |= {"key_length_mla": c.need("qk_nope_head_dim") + rotated, "value_length_mla": c.need("v_head_dim")}
    for key, length in lengths.items():
        h.put(f"attention.{key}", "u32", length)
    h.put("rope.dimension_count", "u32", rotated)
    h.put("expert_shared_count", "u32", 0)
    h.put("expert_feed_forward_length", "u32", c.need("moe_intermediate_size", "intermediate_size"))
    h.copy(*ROUTED, VOCABULARY, ("attention.q_lora_rank", "u32", "q_lora_rank"))
    default = c.depth if c.get("n_routed_experts") is None else 0
    dense = c.get("first_k_dense_replace")
    h.put("leading_dense_block_count", "u32", default if dense is None else dense)
    if c.get("norm_topk_prob"):
        h.put("expert_weights_norm", "bool", True)
    if (weight := c.get("rope.mscale_all_dim")) is not None:
        h.put("rope.scaling.yarn_log_multiplier", "f32", 0.1 * weight)


def assertions(keys: Numbers) -> Assertions:
    """Only the lite models may do without a rank for the queries."""
    lite = keys.depth in (26, 27) or (keys.depth, keys.size("vocab_size")) == (48, 128256)
    why = "q_lora_rank is missing, and llama.cpp allows that only in a model of 26 or 27 layers"
    yield "attention.q_lora_rank", not lite and keys.get("attention.q_lora_rank") is None, why


CONVERTER = Converter(
    "deepseek2", keys, (tensors.stack_experts, tensors.split_latent, tensors.drop_tied_head), drops_drafts=True
)
CONVERTERS = for_classes(CONVERTER, "DeepseekV2 DeepseekV3 Youtu", "KimiK25")
CONVERTERS |= for_classes(CONVERTER._replace(named_tokens=glm4moe.TOKENS), "Glm4MoeLite")
LOADING = Loading(types={"vocab_size": "u32"}, dense_first=True, assertions=assertions)

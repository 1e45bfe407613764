"""How `bailingmoe2` is converted and loaded."""

from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.converted_header import EXPERT_WIDTH, VOCABULARY, Header, default_keys
from enginecheck.runtimes.llamacpp.converted_layers import has_experts, published_names
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import Loading


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    if (shared := c.get("num_shared_experts")) is None:
        raise Unconvertible(c.last, "it needs num_shared_experts, which transformers 5 renames as it loads this config")
    default_keys(h, c)
    h.copy(VOCABULARY, EXPERT_WIDTH, ("leading_dense_block_count", "u32", "first_k_dense_replace"))
    h.copy(("expert_weights_scale", "f32", "routed_scaling_factor"), ("expert_weights_norm", "bool", "norm_topk_prob"))
    h.put("expert_shared_count", "u32", shared)
    h.put("expert_shared_feed_forward_length", "u32", shared * c.need("moe_intermediate_size"))
    h.put("rope.dimension_count", "u32", c.head)


CONVERTERS = for_classes(Converter("bailingmoe2", keys, (published_names, tensors.stack_experts)), "SarvamMoE")
LOADING = Loading(square=True, whole_drafts=True, draft_needs=("layer_output_norm",), assertions=has_experts)

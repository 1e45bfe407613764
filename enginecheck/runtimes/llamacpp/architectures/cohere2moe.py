"""How `cohere2moe` is converted and loaded."""

from enginecheck.families.blocks.layers import FULL, SLIDING
from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.converted_header import VOCABULARY, Header, default_keys
from enginecheck.runtimes.llamacpp.converted_layers import has_experts, leading_dense, put_windows
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import ALWAYS, Loading

_PERIOD = "sliding_window_pattern"


def layer_kinds(c: ConverterConfig) -> list[str]:
    """`layer_types`, or transformers' default, in which the dense layers have a period of their own."""
    dense, first, rest = map(c.get, ("first_k_dense_replace", "prefix_dense_sliding_window_pattern", _PERIOD))
    places = ((layer + 1) % first if layer < dense else (layer - dense + 1) % rest for layer in range(c.depth))
    return list(c.get("layer_types") or (SLIDING if place else FULL for place in places))


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    default_keys(h, c)
    h.copy(("logit_scale", "f32", "logit_scale"), ("rope.dimension_count", "u32", "head_dim"), VOCABULARY, needed=True)
    put_windows(h, layer_kinds(c))
    h.put("expert_feed_forward_length", "u32", width := c.need("intermediate_size"))
    h.put("leading_dense_block_count", "u32", leading_dense(c, c.get("first_k_dense_replace")))
    h.put("expert_weights_norm", "bool", c.need("norm_topk_prob"))
    if shared := c.need("num_shared_experts"):
        if c.get("shared_expert_combination_strategy") != "average":
            raise Unconvertible(c.last, "it can only average the shared experts with the routed ones")
        h.put("expert_shared_count", "u32", shared)
        h.put("expert_shared_feed_forward_length", "u32", shared * width)
    h.put("rope.scaling.type", "str", "none")


CONVERTERS = for_classes(Converter("cohere2moe", keys, (tensors.stack_experts,), drops_drafts=True), "Cohere2Moe")
LOADING = Loading(window_cache=ALWAYS, dense_first=True, assertions=has_experts)

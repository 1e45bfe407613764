"""How `hy_v3` is converted and loaded."""

from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.converted_header import Header, default_keys
from enginecheck.runtimes.llamacpp.converted_layers import only_published, published_names
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import Loading

_BIAS = "mlp.e_score_correction_bias"


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    default_keys(h, c)
    h.put("expert_feed_forward_length", "u32", width := c.need("moe_intermediate_size"))
    h.put("expert_shared_feed_forward_length", "u32", width * c.need("num_shared_experts"))
    h.put("expert_weights_norm", "bool", c.need("route_norm") if "route_norm" in c.values else True)
    h.put("expert_weights_scale", "f32", c.need("router_scaling_factor"))
    h.put("expert_gating_func", "u32", 2)


STEPS = (only_published(_BIAS), published_names, tensors.choice_bias, tensors.stack_experts)
CONVERTERS = for_classes(Converter("hy_v3", keys, STEPS, drops_drafts=True), "HYV3")
LOADING = Loading(dense_first=True)

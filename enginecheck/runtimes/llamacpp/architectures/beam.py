"""How `beam` is converted and loaded."""

from enginecheck.families.blocks.layers import FULL, SLIDING
from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.converted_header import EXPERT_WIDTH, Header, default_keys
from enginecheck.runtimes.llamacpp.converted_layers import leading_dense, put_windows
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import ALWAYS, Loading


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    if (c.given.get(c.rope_key) or {}).get(FULL) is not None:
        raise Unconvertible(c.path(f"{c.rope_key}.{FULL}"), "it needs the layers without a window to have no rope")
    c.rope = {"rope_type": "default", **c.local_rope}
    if c.get("rope.rope_type") != "default":
        raise Unconvertible(c.path(f"{c.rope_key}.{SLIDING}"), "it cannot store a scaled rope in this family")
    kinds = c.get("layer_types") or [*c.layer_kinds(6)[:-1], FULL]
    if SLIDING not in kinds:
        raise Unconvertible(c.last, "it needs a layer with a window")
    dense = leading_dense(c, 3)
    if "dense" in (c.get("mlp_layer_types") or [])[dense:]:
        raise Unconvertible(c.last, "the dense layers must come first")
    if c.get("attention_bias"):
        raise Unconvertible(c.last, "it cannot store attention's biases in this family")
    default_keys(h, c)
    put_windows(h, kinds)
    h.copy(("rope.dimension_count", "u32", "head_dim"), ("expert_weights_scale", "f32", "routed_scaling_factor"))
    h.copy(EXPERT_WIDTH, ("final_logit_softcapping", "f32", "final_logit_softcapping"))
    h.put("expert_weights_norm", "bool", bool(c.get("norm_topk_prob")))
    h.put("leading_dense_block_count", "u32", dense)
    h.put("expert_gating_func", "u32", 2)
    h.put("attention.temperature_scale", "f32", 0.1)
    h.put("attention.temperature_length", "u32", 2048)


CONVERTERS = for_classes(Converter("beam", keys, (tensors.stack_experts,)), "Beam")
LOADING = Loading(window_cache=ALWAYS)

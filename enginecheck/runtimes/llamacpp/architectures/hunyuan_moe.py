"""How `hunyuan-moe` is converted."""

from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.converted_header import Header, default_keys
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes

_CONTEXT = 256 * 1024
_LISTS = {
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_used_count": "moe_topk",
    "expert_shared_count": "num_shared_expert",
}


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    default_keys(h, c)
    h.put("expert_shared_feed_forward_length", "u32", c.need("intermediate_size"))
    for key, name in _LISTS.items():
        values = c.need(name)
        if not (isinstance(values, list) and values and all(each == values[0] for each in values)):
            raise Unconvertible(c.last, f"{c.last} must be a list, with the same number for every layer")
        h.put(key, "u32", values[0])
    if c.get("rope.rope_type") == "dynamic":
        published = (c.rope.get("alpha", 1000), c.get("rope.rope_theta"), c.default_head) == (1000, 10000, 128)
        if not published or c.get("max_position_embeddings") not in (32 * 1024, _CONTEXT):
            raise Unconvertible(c.path(c.rope_key), "it takes dynamic rope only with Hunyuan-A13B's values")
        h.put("rope.freq_base", "f32", 10000 * 1000 ** (128 / 126))
        h.put("rope.scaling.type", "str", "none")
        h.put("rope.scaling.factor", "f32", 1)
        h.put("rope.scaling.original_context_length", "u32", _CONTEXT)
        h.put("context_length", "u32", _CONTEXT)


def name_shared(layer: tensors.LayerTensors) -> None:
    """The shared expert takes its usual role."""
    for role in [role for role in layer.shapes if role.startswith("mlp.shared_mlp.")]:
        layer.shapes[role.replace("shared_mlp", "shared_experts")] = layer.shapes.pop(role)


CONVERTER = Converter(
    "hunyuan-moe", keys, (tensors.stack_experts, name_shared, tensors.drop_tied_head), vocabulary="own-code"
)
CONVERTERS = for_classes(CONVERTER, "HunYuanMoEV1")

"""How `hunyuan-dense` is converted and loaded."""

from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.converted_header import (
    THETA,
    Header,
    default_keys,
)
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes

_CONTEXTS = (32 * 1024, 256 * 1024)


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    c.values.pop("num_experts", None)
    default_keys(h, c)
    if c.get("rope.rope_type") != "dynamic":
        return
    if c.get("rope.rope_theta") != 10000:
        raise Unconvertible(c.last, "with dynamic rope, it takes only a theta of 10000")
    if c.get("max_position_embeddings") not in _CONTEXTS:
        raise Unconvertible(c.last, f"with dynamic rope, it takes only a context of {_CONTEXTS[0]} or {_CONTEXTS[1]}")
    size = c.need("head_dim")
    h.put(THETA[0], "f32", 10000 * c.rope.get("alpha", 50) ** (size / (size - 2)))
    h.put("rope.scaling.type", "str", "none")
    h.put("rope.scaling.factor", "f32", 1)
    for key in ("rope.scaling.original_context_length", "context_length"):
        h.put(key, "u32", _CONTEXTS[1])


CONVERTERS = for_classes(Converter("hunyuan-dense", keys, (tensors.drop_tied_head,), any_pad=True), "HunYuanDenseV1")

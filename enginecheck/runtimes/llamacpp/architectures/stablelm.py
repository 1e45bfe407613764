"""How `stablelm` is converted and loaded."""

from enginecheck.runtimes.llamacpp.converted_header import (
    KV_HEADS,
    LAYER_EPS,
    SIZES,
    Header,
)
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import Loading


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    if c.get("qk_layernorm"):
        raise Unconvertible(c.last, "it stops on the norms of single heads, which it fails to stack")
    h.copy(("context_length", "u32", "max_position_embeddings"), SIZES[1], SIZES[3], KV_HEADS, needed=True)
    h.copy(("feed_forward_length", "u32", "intermediate_size"), LAYER_EPS, needed=True)
    h.copy(("use_parallel_residual", "bool", "use_parallel_residual"), needed=True)
    h.put("rope.dimension_count", "u32", int(c.need("rope.partial_rotary_factor") * c.default_head))


CONVERTERS = for_classes(Converter("stablelm", keys, bare=True), "StableLm StableLMEpoch")
LOADING = Loading(square=True)

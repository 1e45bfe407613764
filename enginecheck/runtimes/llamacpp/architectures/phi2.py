"""How `phi2` is converted and loaded."""

from enginecheck.runtimes.llamacpp.converted_header import (
    LAYER_EPS,
    SIZES,
    Header,
)
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import Loading


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    h.copy(("context_length", "u32", "n_positions max_position_embeddings"), SIZES[1], SIZES[3], needed=True)
    h.copy(
        ("attention.head_count_kv", *SIZES[3][1:]), (*LAYER_EPS[:2], "layer_norm_epsilon layer_norm_eps"), needed=True
    )
    width = c.need("hidden_size")
    h.put("feed_forward_length", "u32", 4 * width)
    h.put(
        "rope.dimension_count",
        "u32",
        int(c.need("rope.partial_rotary_factor") * width) // c.need("num_attention_heads"),
    )


CONVERTERS = for_classes(Converter("phi2", keys), "Phi")
LOADING = Loading(square=True)

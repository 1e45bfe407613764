"""How `bloom` is converted and loaded."""

from enginecheck.runtimes.llamacpp.converted_header import (
    KV_HEADS,
    LAYER_EPS,
    SIZES,
    Header,
)
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import Loading


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    h.copy(("context_length", "u32", "seq_length hidden_size"), SIZES[1], needed=True)
    h.copy(*((key, "u32", "n_head") for key in (SIZES[3][0], KV_HEADS[0])), needed=True)
    h.copy((*LAYER_EPS[:2], "layer_norm_epsilon"), needed=True)
    h.put("feed_forward_length", "u32", 4 * c.need("hidden_size"))


CONVERTERS = for_classes(Converter("bloom", keys, bare=True), "Bloom", others="BloomModel")
LOADING = Loading(square=True, ignored=("rope.dimension_count",))

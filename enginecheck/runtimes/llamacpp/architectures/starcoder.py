"""How `starcoder` is converted and loaded."""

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
    h.copy(("context_length", "u32", "n_positions"), SIZES[1], SIZES[3], LAYER_EPS, needed=True)
    h.put("feed_forward_length", "u32", 4 * c.need("n_embd"))
    h.put(KV_HEADS[0], "u32", 1)


CONVERTERS = for_classes(Converter("starcoder", keys, bare=True), "GPTBigCode")
LOADING = Loading(square=True, ignored=("rope.dimension_count",))

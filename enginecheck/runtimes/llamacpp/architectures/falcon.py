"""How `falcon` is converted and loaded."""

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
    h.copy(SIZES[1], SIZES[3], (*LAYER_EPS[:2], "layer_norm_epsilon"), needed=True)
    h.put("context_length", "u32", 2048)
    h.put("tensor_data_layout", "str", "jploski")
    h.put("feed_forward_length", "u32", 4 * c.need("hidden_size"))
    single = c.get("multi_query") and not c.get("new_decoder_architecture")
    count = c.need("num_attention_heads")
    h.put(KV_HEADS[0], "u32", shared := c.get("num_kv_heads") or count)
    if single and shared != 1:
        why = f"it does not read multi_query, and would split the one KV head into {shared}"
        raise Unconvertible(c.last, why, "Set `KEY` to `1` in config.json.")


CONVERTERS = for_classes(Converter("falcon", keys), "Falcon RW")
LOADING = Loading(square=True)

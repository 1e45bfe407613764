"""How `lfm2` is converted and loaded."""

from enginecheck.families.blocks.layers import FULL
from enginecheck.runtimes.llamacpp.converted_header import (
    VOCABULARY,
    Header,
    default_keys,
)
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import KV_HEADS_KEY, Assertions, Loading, Numbers


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    default_keys(h, c)
    h.copy(VOCABULARY, ("shortconv.l_cache", "u32", "conv_L_cache"), needed=True)
    heads, listed = c.need("num_key_value_heads"), c.get("full_attn_idxs")
    kinds = c.get("layer_types") or [FULL if listed is None or n in listed else "conv" for n in range(c.depth)]
    h.put("attention.head_count_kv", "u32", [0 if kind == "conv" else heads for kind in kinds])
    width = c.need("intermediate_size")
    if c.get("block_auto_adjust_ff_dim"):
        multiplier, step = c.get("block_ffn_dim_multiplier"), c.need("block_multiple_of")
        width = -(-int((1 if multiplier is None else multiplier) * int(2 * width / 3)) // step) * step
    h.put("feed_forward_length", "u32", width)


def assertions(keys: Numbers) -> Assertions:
    """One layer at least is a convolution."""
    yield KV_HEADS_KEY, all(keys.by_layer(KV_HEADS_KEY)), f"{keys.architecture} must have a convolution layer"
    yield "shortconv.l_cache", keys.size("shortconv.l_cache") == 1, "a convolution must be at least 2 long"


CONVERTERS = for_classes(Converter("lfm2", keys), "Lfm2 LFM2")
LOADING = Loading(square=True, uneven=(KV_HEADS_KEY,), projection="dense_2", assertions=assertions)

"""How `lfm3` is converted and loaded."""

from enginecheck.families.blocks.layers import FULL, SLIDING
from enginecheck.families.known.lfm2 import CONV
from enginecheck.runtimes.llamacpp.architectures import lfm2
from enginecheck.runtimes.llamacpp.converted_header import WINDOW, Header, default_keys
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import ALWAYS, KV_HEADS_KEY, Assertions, Loading, Numbers

_PATTERN = "attention.sliding_window_pattern"


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    default_keys(h, c)
    h.copy(
        WINDOW, ("shortconv.l_cache", "u32", "conv_L_cache"), ("rope.dimension_count", "u32", "head_dim"), needed=True
    )
    usual = [FULL if layer % 4 == 2 else SLIDING if layer and layer % 4 == 0 else CONV for layer in range(c.depth)]
    heads, kinds = c.need("num_key_value_heads"), c.get("layer_types") or usual
    h.put(KV_HEADS_KEY, "u32", [0 if kind == CONV else heads for kind in kinds])
    h.put(_PATTERN, "bool", [kind == SLIDING for kind in kinds])
    pairs, rotated = min(c.head // 2, 1 << 16), int(c.rotary_factor(1.0) * c.head) // 2
    if not c.need("rope.rope_type") or not 0 < rotated <= pairs:
        raise Unconvertible(c.last, "the full-attention layers must rotate some of a head's pairs, and at most all")
    h.generate("rope_freqs", [1.0 if pair < rotated else 1e30 for pair in range(pairs)])


def assertions(keys: Numbers) -> Assertions:
    """One layer at least is a convolution, and one has a window."""
    yield from lfm2.assertions(keys)
    yield _PATTERN, not any(keys.listed(_PATTERN)), "lfm3 must have a layer with a window"


CONVERTERS = for_classes(Converter("lfm3", keys), "Lfm3")
LOADING = Loading(window_cache=ALWAYS, uneven=(KV_HEADS_KEY,), assertions=assertions)

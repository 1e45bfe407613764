"""How `phi3` is converted and loaded."""

import math

from enginecheck.runtimes.llamacpp.converted_header import (
    KV_HEADS,
    RMS_EPS,
    SIZES,
    THETA,
    Header,
)
from enginecheck.runtimes.llamacpp.converter_config import ORIGINAL, ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import (
    Loading,
)


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    h.copy(*SIZES, KV_HEADS, RMS_EPS, THETA, needed=True)
    h.put("rope.scaling.original_context_length", "u32", original := c.need(f"rope.{ORIGINAL}"))
    h.put(
        "rope.dimension_count",
        "u32",
        int(c.need("hidden_size") * c.rotary_factor(1)) // c.need("num_attention_heads"),
    )
    h.put("attention.sliding_window", "u32", c.get("sliding_window") or 0)
    if c.get("rope.long_factor"):
        if c.get("rope.rope_type") != "longrope":
            raise Unconvertible(c.last, "it accepts long_factor only with LongRoPE")
        stretch = max(c.need("max_position_embeddings") / original, 1)
        h.put("rope.scaling.attn_factor", "f32", math.sqrt(1 + math.log(stretch) / math.log(original)))
        for length in ("long", "short"):
            h.generate(f"rope_factors_{length}", list(c.need(f"rope.{length}_factor")))


CONVERTERS = for_classes(Converter("phi3", keys, vocabulary="sentencepiece"), "Phi3")
LOADING = Loading(types={"attention.sliding_window": "u32"}, square=True)

"""How `minicpm3` is converted and loaded."""

from enginecheck.runtimes.llamacpp.converted_header import KV_HEADS, RMS_EPS, SIZES, VOCABULARY, Header
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes. Of the rope it keeps only LongRoPE's factors."""
    h.copy(*SIZES, KV_HEADS, RMS_EPS, VOCABULARY, ("attention.kv_lora_rank", "u32", "kv_lora_rank"), needed=True)
    h.copy(("attention.q_lora_rank", "u32", "q_lora_rank"))
    h.put("rope.dimension_count", "u32", rotated := c.need("qk_rope_head_dim"))
    h.put("attention.key_length", "u32", rotated + c.need("qk_nope_head_dim"))
    for length in ("long", "short") if c.get("rope.long_factor") or c.get("rope.short_factor") else ():
        if 2 * len(factors := c.need(f"rope.{length}_factor")) != rotated:
            raise Unconvertible(c.last, f"it needs {rotated // 2} factors, one for each rotated pair")
        h.generate(f"rope_factors_{length}", list(factors))


CONVERTERS = for_classes(Converter("minicpm3", keys, bare=True, vocabulary="sentencepiece"), "MiniCPM3")

"""How `minimax-m2` is converted."""

from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.converted_header import Header, default_keys
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    default_keys(h, c)
    h.put("expert_feed_forward_length", "u32", c.need("intermediate_size"))
    h.put("rope.dimension_count", "u32", c.need("rotary_dim"))
    h.origins.setdefault(f"{h.architecture}.expert_gating_func", c.path("scoring_func"))


CONVERTERS = for_classes(Converter("minimax-m2", keys, (tensors.mixtral, tensors.choice_bias)), "MiniMaxM2")

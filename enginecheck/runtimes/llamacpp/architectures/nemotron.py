"""How `nemotron` is converted and loaded."""

from enginecheck.runtimes.llamacpp.converted_header import (
    LAYER_EPS,
    VOCABULARY,
    Header,
    default_keys,
)
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    default_keys(h, c)
    h.copy(VOCABULARY, (*LAYER_EPS[:2], f"{LAYER_EPS[2]} norm_eps"), needed=True)
    h.put("rope.dimension_count", "u32", int(c.need("rope.partial_rotary_factor") * c.head))
    factor = c.get("factor") or c.get("rope.factor")
    h.put("rope.scaling.type", "str", "none" if factor is None else "linear")
    if factor is not None:
        h.put("rope.scaling.factor", "f32", factor)


CONVERTERS = for_classes(Converter("nemotron", keys, bare=True, vocabulary="either"), "Nemotron")

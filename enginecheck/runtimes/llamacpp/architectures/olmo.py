"""How `olmo` is converted and loaded."""

from enginecheck.runtimes.llamacpp.converted_header import (
    LAYER_EPS,
    Header,
    default_keys,
)
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import Loading


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    default_keys(h, c)
    h.put(LAYER_EPS[0], "f32", 1e-5)
    h.copy(("attention.clamp_kqv", "f32", "clip_qkv"))


CONVERTERS = for_classes(Converter("olmo", keys, bare=True), "Olmo OLMo")
LOADING = Loading(square=True)

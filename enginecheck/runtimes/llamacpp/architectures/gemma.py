"""How `gemma` is converted and loaded."""

from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.converted_header import HEAD, KV_HEADS, RMS_EPS, SIZES, Header
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    h.copy(*SIZES, KV_HEADS, RMS_EPS, *HEAD, needed=True)


CONVERTERS = for_classes(Converter("gemma", keys, (tensors.drop_head,), bare=True, vocabulary="sentencepiece"), "Gemma")

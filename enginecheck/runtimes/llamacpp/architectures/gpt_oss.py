"""How `gpt-oss` is converted and loaded."""

from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.converted_header import WINDOW, Header, default_keys
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import ALWAYS, Loading


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    default_keys(h, c)
    h.copy(WINDOW, ("expert_feed_forward_length", "u32", "intermediate_size"), needed=True)


CONVERTERS = for_classes(Converter("gpt-oss", keys, (tensors.flip_banks, tensors.split_banks)), "GptOss")
LOADING = Loading(window_cache=ALWAYS)

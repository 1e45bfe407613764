"""How `command-r` is converted and loaded."""

from enginecheck.runtimes.llamacpp.converted_header import (
    Header,
    default_keys,
)
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import Loading


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    default_keys(h, c)
    h.copy(("context_length", "u32", "model_max_length"))
    h.copy(("logit_scale", "f32", "logit_scale"), needed=True)
    h.put("rope.scaling.type", "str", "none")


CONVERTERS = for_classes(Converter("command-r", keys, bare=True), "Cohere")
LOADING = Loading(square=True)

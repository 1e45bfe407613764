"""How `gemma3` is converted and loaded."""

from enginecheck.runtimes.llamacpp.converted_header import WINDOW, Header, default_keys
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import IF_SET, Loading


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    default_keys(h, c)
    if c.get("attn_logit_softcapping") is not None:
        raise Unconvertible(c.last, "it does not support soft-capped attention scores in this family")
    if cap := c.get("final_logit_softcapping"):
        h.put("final_logit_softcapping", "f32", cap)
    if c.get("sliding_window_pattern") != 1:
        h.copy(WINDOW, needed=True)


CONVERTERS = for_classes(Converter("gemma3", keys, bare=True, vocabulary="either"), "Gemma3", "Gemma3")
LOADING = Loading(window_cache=IF_SET)

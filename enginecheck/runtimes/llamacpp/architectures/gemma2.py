"""How `gemma2` is converted and loaded."""

from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.architectures import gemma
from enginecheck.runtimes.llamacpp.converted_header import WINDOW, Header
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import ALWAYS, Loading


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    gemma.keys(h, c)
    h.copy(WINDOW, *((key, "f32", key) for key in ("attn_logit_softcapping", "final_logit_softcapping")), needed=True)


CONVERTERS = for_classes(
    Converter("gemma2", keys, (tensors.drop_head,), bare=True, vocabulary="sentencepiece"), "Gemma2"
)
LOADING = Loading(window_cache=ALWAYS)

"""How `bitnet` is converted and loaded."""

from enginecheck.runtimes.llamacpp.converted_header import Header
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import Loading


def keys(h: Header, c: ConverterConfig) -> None:
    """The converter knows the inner norms only under the names of 1bitLLM's own code."""
    name = next((name for name in sorted(h.stored) if "_sub_norm." in name), "architectures")
    raise Unconvertible(name, "it has no GGUF name for the norms inside the blocks, as transformers stores them")


CONVERTERS = for_classes(Converter("bitnet", keys, vocabulary="sentencepiece"), "BitNet Bitnet")
LOADING = Loading(square=True)

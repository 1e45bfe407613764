"""How `deepseek32` is converted and loaded."""

from enginecheck.families.blocks.indexer import GGUF_KEYS
from enginecheck.runtimes.llamacpp.architectures import deepseek2
from enginecheck.runtimes.llamacpp.converted_header import Header, KeyMapping
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import for_classes
from enginecheck.runtimes.llamacpp.loading import Loading

INDEXER: tuple[KeyMapping, ...] = tuple((stored, "u32", key) for key, stored in GGUF_KEYS.items())


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    deepseek2.keys(h, c)
    h.copy(*INDEXER, needed=True)


CONVERTER = deepseek2.CONVERTER._replace(architecture="deepseek32", keys=keys)
CONVERTERS = for_classes(CONVERTER._replace(needs_bos=True), "DeepseekV32")
LOADING = Loading(types={"rope.dimension_sections": "array[i32]"}, dense_first=True)

"""How `qwen35` is converted and loaded."""

from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.architectures import qwen3next
from enginecheck.runtimes.llamacpp.converted_header import Header
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import Loading


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    c.rope.setdefault("mrope_section", [11, 11, 10])
    qwen3next.keys(h, c)


CONVERTERS = for_classes(
    Converter("qwen35", keys, (tensors.merge_delta_inputs,), bare=True), "Qwen3_5", "Qwen3_5", "Qwen3_5TextModel"
)
LOADING = Loading(projection="cls.output", assertions=qwen3next.assertions)

"""How `phimoe` is converted and loaded."""

from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.architectures import phi3
from enginecheck.runtimes.llamacpp.converted_header import Header
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import Loading


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    phi3.keys(h, c)
    h.copy(("expert_count", "u32", "num_local_experts"), needed=True)
    h.put("expert_used_count", "u32", c.get("num_experts_per_tok") if "num_experts_per_tok" in c.given else 2)


CONVERTERS = for_classes(Converter("phimoe", keys, (tensors.mixtral,), vocabulary="sentencepiece"), "PhiMoE")
LOADING = Loading(square=True)

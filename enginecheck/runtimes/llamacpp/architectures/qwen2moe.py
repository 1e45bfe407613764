"""How `qwen2moe` is converted and loaded."""

from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.converted_header import EXPERT_WIDTH, Header, default_keys
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import Loading


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    default_keys(h, c)
    h.copy(EXPERT_WIDTH, ("expert_shared_feed_forward_length", "u32", "shared_expert_intermediate_size"))


EXPERTS = (tensors.split_banks, tensors.stack_experts)
CONVERTERS = for_classes(Converter("qwen2moe", keys, EXPERTS), "Qwen2Moe")
LOADING = Loading(square=True)

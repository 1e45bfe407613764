"""How `afmoe` is converted and loaded."""

from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.architectures import llama
from enginecheck.runtimes.llamacpp.converted_header import EXPERT_WIDTH, WINDOW, Header
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import IF_SET, Loading


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    llama.keys(h, c)
    if c.get("num_shared_experts") == 0:
        raise Unconvertible(c.last, "it keeps the empty tensors of a shared expert, which llama.cpp does not load")
    h.copy(EXPERT_WIDTH, WINDOW, ("expert_shared_count", "u32", "num_shared_experts"))
    h.copy(("leading_dense_block_count", "u32", "num_dense_layers"))
    h.copy(("expert_weights_norm", "bool", "route_norm"), ("expert_weights_scale", "f32", "route_scale"))


CONVERTERS = for_classes(Converter("afmoe", keys, (tensors.stack_experts,), vocabulary="llama"), "Afmoe")
LOADING = Loading(window_cache=IF_SET)

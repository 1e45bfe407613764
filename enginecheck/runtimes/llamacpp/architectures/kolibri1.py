"""How `kolibri1` is converted and loaded."""

from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.architectures import llama
from enginecheck.runtimes.llamacpp.converted_header import EXPERT_WIDTH, Header
from enginecheck.runtimes.llamacpp.converted_layers import SHARED_WIDTH, published_names, put_windows
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import ALWAYS, Loading


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    if c.get("rope.rope_type") == "llama3":
        raise Unconvertible(c.last, "it cannot store Llama 3's rope factors in this family")
    llama.keys(h, c)
    h.copy(EXPERT_WIDTH, SHARED_WIDTH, ("feed_forward_length", "u32", "moe_intermediate_size"), needed=True)
    h.put("expert_shared_count", "u32", 1)
    h.put("expert_weights_norm", "bool", c.need("norm_topk_prob"))
    h.put("expert_gating_func", "u32", 2)
    put_windows(h, c.layer_kinds(5))


STEPS = (published_names, tensors.stack_experts)
CONVERTERS = for_classes(Converter("kolibri1", keys, STEPS, vocabulary="llama"), "Kolibri1")
LOADING = Loading(window_cache=ALWAYS)

"""How `dots1` is converted and loaded."""

from enginecheck.runtimes.llamacpp.architectures import qwen2moe
from enginecheck.runtimes.llamacpp.converted_header import ROUTED, Header
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import Loading, ungrouped


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    qwen2moe.keys(h, c)
    h.copy(*ROUTED, needed=True)
    h.put("expert_weights_norm", "bool", bool(c.get("norm_topk_prob")))
    h.put("leading_dense_block_count", "u32", c.need("first_k_dense_replace"))
    h.origins.setdefault(f"{h.architecture}.expert_gating_func", c.path("scoring_func"))


CONVERTERS = for_classes(Converter("dots1", keys, qwen2moe.EXPERTS), "Dots1")
LOADING = Loading(assertions=ungrouped)

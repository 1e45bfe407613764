"""How `mellum` is converted and loaded."""

from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.converted_header import EXPERT_WIDTH, Header, default_keys
from enginecheck.runtimes.llamacpp.converted_layers import put_windows
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import IF_SET, Loading


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    default_keys(h, c)
    h.copy(EXPERT_WIDTH, ("expert_weights_norm", "bool", "norm_topk_prob"))
    if c.get("use_sliding_window") in (True, None) and c.get("sliding_window") is not None:
        put_windows(h, c.layer_kinds(1))


CONVERTERS = for_classes(Converter("mellum", keys, (tensors.stack_experts,)), "Mellum")
LOADING = Loading(window_cache=IF_SET, draft_needs=("nextn.shared_head_norm",))

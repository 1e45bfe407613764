"""How `granite_swa` is converted and loaded."""

from enginecheck.families.blocks.layers import FULL, SLIDING
from enginecheck.runtimes.llamacpp.architectures import granite
from enginecheck.runtimes.llamacpp.converted_header import WINDOW, Header
from enginecheck.runtimes.llamacpp.converted_tensors import LayerTensors
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import ALWAYS, Loading

_RENAMED = {"router.weight": "gate"} | {f"experts.{name}_proj": f"experts.{name}_proj" for name in ("gate_up", "down")}


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    granite.keys(h, c)
    h.copy(WINDOW, needed=True)
    kinds = c.get("layer_types") or [SLIDING if layer % 4 else FULL for layer in range(c.depth)]
    h.put("attention.sliding_window_pattern", "bool", [kind == SLIDING for kind in kinds])


def keys_with_experts(h: Header, c: ConverterConfig) -> None:
    """Those of the class with experts."""
    keys(h, c)
    if width := c.get("shared_intermediate_size"):
        h.put("expert_shared_feed_forward_length", "u32", width)


def fused_banks(layer: LayerTensors) -> None:
    """Gate and up stay one tensor."""
    for role, renamed in _RENAMED.items():
        if shape := layer.shapes.pop(f"block_sparse_moe.{role}", None):
            layer.shapes[f"mlp.{renamed}.weight"] = shape


CONVERTERS = for_classes(Converter("granite_swa", keys, vocabulary="llama"), "GraniteSWA")
CONVERTERS |= for_classes(
    Converter("granite_swa", keys_with_experts, (fused_banks,), vocabulary="llama"), "GraniteMoeSWA"
)
LOADING = Loading(window_cache=ALWAYS)

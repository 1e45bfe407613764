"""How `granitemoe` is converted."""

from enginecheck.runtimes.llamacpp.architectures import granite
from enginecheck.runtimes.llamacpp.converted_header import Header
from enginecheck.runtimes.llamacpp.converted_tensors import SAVE_AGAIN, LayerTensors
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes

_RENAMED = {
    "block_sparse_moe.router.layer.weight": "mlp.gate.weight",
    "block_sparse_moe.router.weight": "mlp.gate.weight",
    "block_sparse_moe.output_linear.weight": "mlp.experts.down_proj.weight",
}


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    granite.keys(h, c)
    if width := c.get("shared_intermediate_size"):
        h.put("expert_shared_feed_forward_length", "u32", width)


def split_ffns(layer: LayerTensors) -> None:
    """Gate and up are taken apart. Without experts, the shared FFN becomes the dense one."""
    shapes, c = layer.shapes, layer.config
    if role := next((role for role in shapes if role.startswith("block_sparse_moe.experts.")), None):
        raise Unconvertible(role, "it reads this family's experts only as input_linear and output_linear", SAVE_AGAIN)
    shared = "mlp.shared_experts" if c.get("num_local_experts") else "mlp"
    for role, renamed in {**_RENAMED, "shared_mlp.down_proj.weight": f"{shared}.down_proj.weight"}.items():
        if role in shapes:
            shapes[renamed] = shapes.pop(role)
    for role, module, key in (
        ("block_sparse_moe.input_linear.weight", "mlp.experts", "intermediate_size"),
        ("shared_mlp.gate_up_proj.weight", shared, "shared_intermediate_size"),
    ):
        if shape := shapes.pop(role, None):
            shapes |= {f"{module}.{name}_proj.weight": (*shape[:-2], c.need(key), shape[-1]) for name in ("gate", "up")}


CONVERTERS = for_classes(
    Converter("granitemoe", keys, (split_ffns,), vocabulary="llama"), "GraniteMoe GraniteMoeShared"
)

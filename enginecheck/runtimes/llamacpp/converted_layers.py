"""Steps of conversion for the families that list their kinds of layer, or that transformers renames on loading."""

from collections.abc import Sequence

from enginecheck.families.blocks.layers import SLIDING
from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.converted_header import WINDOW, Header
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.loading import Assertions, Numbers

SHARED_WIDTH = ("expert_shared_feed_forward_length", "u32", "shared_expert_intermediate_size")


def published_names(layer: tensors.LayerTensors) -> None:
    """Give the tensors that are stored under their published names their roles."""
    for role, name in layer.config.family.renamed.items():
        for stored in [each for each in layer.shapes if f"{each}.".startswith(f"{name}.")]:
            layer.shapes[role + stored[len(name) :]] = layer.shapes.pop(stored)


def only_published(role: str) -> tensors.Reshape:
    """A step for a tensor that the converter gives llama.cpp's name only if it has its published one."""

    def step(layer: tensors.LayerTensors) -> None:
        if role in layer.shapes:
            why = f"it knows this tensor only as {layer.config.family.renamed[role]}"
            raise Unconvertible(role, why, tensors.SAVE_AGAIN)

    return step


def put_windows(h: Header, kinds: Sequence[str]) -> None:
    """The window, and which layers have it."""
    h.copy(WINDOW, needed=True)
    h.put("attention.sliding_window_pattern", "bool", [kind == SLIDING for kind in kinds])


def leading_dense(c: ConverterConfig, default: int) -> int:
    """How many layers come before the first with experts, by `mlp_layer_types` if the config has that list."""
    kinds = c.get("mlp_layer_types")
    return min(default, c.depth) if kinds is None else [*(kind == "dense" for kind in kinds), False].index(False)


def has_experts(keys: Numbers) -> Assertions:
    """For an architecture that needs experts even if every layer is dense."""
    yield "expert_count", not keys.size("expert_count"), f"{keys.architecture} must have experts"

"""How `qwen3vlmoe` is converted."""

from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.architectures import qwen3vl
from enginecheck.runtimes.llamacpp.converted_header import EXPERT_WIDTH, Header
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes

_AS_PUBLISHED = "Store each bank of experts transposed, as [experts, in, out], which transformers loads too."


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    qwen3vl.keys(h, c)
    h.copy(EXPERT_WIDTH)
    if name := min((name for name in h.stored if name.startswith("language_model.layers.")), default=None):
        raise Unconvertible(name, "it does not know this family's experts under this prefix", tensors.SAVE_AGAIN)


def require_published(layer: tensors.LayerTensors) -> None:
    """It always transposes the banks. transformers does so only where they would not fit."""
    width, hidden = layer.config.need("moe_intermediate_size"), layer.config.need("hidden_size")
    for role, saved in (("gate_up_proj", (2 * width, hidden)), ("down_proj", (hidden, width))):
        if (shape := layer.shapes.get(role := f"mlp.experts.{role}")) and saved[0] == saved[1]:
            raise Unconvertible(role, f"it would transpose the square banks {role}, which transformers does not")
        if shape and layer.flipped and shape[1:] == saved:
            raise Unconvertible(role, "it reads the experts only as the publisher stores them", _AS_PUBLISHED)


_STEPS = require_published, tensors.flip_banks, tensors.split_banks
CONVERTERS = for_classes(Converter("qwen3vlmoe", keys, _STEPS), wrappers="Qwen3VLMoe")

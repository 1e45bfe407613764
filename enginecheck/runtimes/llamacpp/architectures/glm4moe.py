"""How `glm4moe` is converted and loaded."""

from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.architectures import glm4
from enginecheck.runtimes.llamacpp.converted_header import ROUTED, Header
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import Loading


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    glm4.keys(h, c)
    h.copy(*ROUTED, ("leading_dense_block_count", "u32", "first_k_dense_replace"))
    h.copy(("expert_weights_norm", "bool", "norm_topk_prob"))
    h.put("expert_gating_func", "u32", 2)


def solar_keys(h: Header, c: ConverterConfig) -> None:
    """Solar Open has no dense layers, and so its config class no width for them."""
    if "intermediate_size" not in c.given:
        c.values.pop("intermediate_size")
    keys(h, c)


TOKENS = (*glm4.TOKENS, "[gMASK]", "<|observation|>")
CONVERTERS = for_classes(
    Converter("glm4moe", keys, (tensors.stack_experts,), drops_drafts=True, named_tokens=TOKENS), "Glm4Moe", "Glm4vMoe"
)
_SOLAR_TOKENS = ("<|endoftext|>", "<unk>", "<|startoftext|>")
CONVERTERS |= for_classes(
    Converter("glm4moe", solar_keys, (tensors.stack_experts,), named_tokens=_SOLAR_TOKENS), "SolarOpen"
)
LOADING = Loading(dense_first=True)

"""How `lfm2moe` is converted and loaded."""

from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.architectures import lfm2
from enginecheck.runtimes.llamacpp.converted_header import EXPERT_WIDTH, VOCABULARY, Header, default_keys
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import KV_HEADS_KEY


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    default_keys(h, c)
    heads = c.need("num_key_value_heads")
    h.put(KV_HEADS_KEY, "u32", [0 if kind == "conv" else heads for kind in c.need("layer_types")])
    h.copy(EXPERT_WIDTH, VOCABULARY, ("shortconv.l_cache", "u32", "conv_L_cache"), needed=True)
    h.put("leading_dense_block_count", "u32", c.need("num_dense_layers"))
    h.put("expert_gating_func", "u32", 2)


def require_no_head(layer: tensors.LayerTensors) -> None:
    """It has no name for a head, although llama.cpp would load one."""
    if "output.weight" in layer.shapes:
        raise Unconvertible(layer.config.path("tie_word_embeddings"), "it takes no stored head in this family")


CONVERTERS = for_classes(
    Converter("lfm2moe", keys, (tensors.stack_experts, tensors.choice_bias, require_no_head)), "Lfm2Moe"
)
LOADING = lfm2.LOADING

"""How `minimax-m3` is converted. It needs the publisher's keys, which transformers does not save."""

from itertools import takewhile

from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.architectures import minimax_m2
from enginecheck.runtimes.llamacpp.converted_header import Header
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes

_INDEXER = {"head_count": "num_index_heads", "key_length": "index_dim", "top_k": "topk_blocks"}
_INDEXER |= {"block_size": "block_size", "local_blocks": "local_block"}


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    c.values.setdefault("rotary_dim", 64)
    minimax_m2.keys(h, c)
    h.put("expert_shared_count", "u32", c.need("n_shared_experts"))
    h.put("expert_weights_scale", "f32", c.need("routed_scaling_factor"))
    h.put("expert_weights_norm", "bool", True)
    sparse = c.need("sparse_attention_config")
    for key, name in _INDEXER.items():
        h.put(f"attention.indexer.{key}", "u32", sparse[f"sparse_{name}"])
    h.put("attention.indexer.types", "bool", list(map(bool, sparse["sparse_attention_freq"])))
    dense = list(takewhile(lambda frequency: frequency == 0, c.need("moe_layer_freq")))
    h.put("leading_dense_block_count", "u32", len(dense))


def rename(name: str, _: ConverterConfig) -> str:
    """The indexer takes its roles."""
    if ".indexer." in name and ".k_norm." not in name:
        raise Unconvertible(
            name, "it knows the indexer only by the names of the publisher's checkpoint", tensors.SAVE_AGAIN
        )
    return name.replace(".index_", ".indexer.")


CONVERTER = Converter("minimax-m3", keys, (tensors.mixtral, tensors.choice_bias), rename=rename)
CONVERTERS = for_classes(CONVERTER, "MiniMaxM3Sparse", "MiniMaxM3Sparse")

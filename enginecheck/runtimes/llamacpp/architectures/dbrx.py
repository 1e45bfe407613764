"""How `dbrx` is converted and loaded."""

from enginecheck.runtimes.llamacpp.converted_header import Header
from enginecheck.runtimes.llamacpp.converted_tensors import LayerTensors
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import Loading

_WIDTH, _COUNT = "ffn_config.ffn_hidden_size", "ffn_config.moe_num_experts"


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    h.copy(
        ("context_length", "u32", "max_seq_len"),
        ("embedding_length", "u32", "d_model"),
        ("feed_forward_length", "u32", _WIDTH),
        ("attention.head_count", "u32", "n_heads"),
        ("attention.head_count_kv", "u32", "attn_config.kv_n_heads"),
        ("rope.freq_base", "f32", "attn_config.rope_theta"),
        ("attention.clamp_kqv", "f32", "attn_config.clip_qkv"),
        ("expert_count", "u32", _COUNT),
        ("expert_used_count", "u32", "ffn_config.moe_top_k"),
        needed=True,
    )
    h.put("attention.layer_norm_epsilon", "f32", 1e-5)


def cut_banks(layer: LayerTensors) -> None:
    """The experts' matrices, stored end to end, become banks."""
    for stored, name in {"w1": "gate", "v1": "up", "w2": "down"}.items():
        if shape := layer.shapes.pop(f"ffn.experts.mlp.{stored}", None):
            count, width = map(layer.config.need, (_COUNT, _WIDTH))
            matrix = (shape[1], width) if name == "down" else (width, shape[1])
            layer.shapes[f"mlp.experts.{name}_proj.weight"] = (count, *matrix)


CONVERTERS = for_classes(Converter("dbrx", keys, (cut_banks,)), "Dbrx")
LOADING = Loading(square=True)

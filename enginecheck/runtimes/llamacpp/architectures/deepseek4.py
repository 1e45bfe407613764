"""How `deepseek4` is converted and loaded."""

import re

from enginecheck.examine.examined import Examined
from enginecheck.loader.formats.layout import Parts
from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.architectures.deepseek32 import INDEXER
from enginecheck.runtimes.llamacpp.converted_header import ROUTED, WINDOW, Header, KeyMapping, default_keys
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes

_KEY = "quantization_config"
_RELEASE = "Convert the publisher's own checkpoint, with its names and its FP4 experts."
_RELEASED = re.compile(r"(embed|norm|head)\.|hc_head_|layers\.\d+\.(hc_|(attn|ffn)_norm|ffn\.|attn\.(?!norm))")
_TILE = (128, 128)
_OWN: tuple[KeyMapping, ...] = (
    ("attention.q_lora_rank", "u32", "q_lora_rank"),
    ("expert_weights_norm", "bool", "norm_topk_prob"),
    ("attention.output_group_count", "u32", "o_groups"),
    ("attention.output_lora_rank", "u32", "o_lora_rank"),
    ("attention.compress_ratios", "u32", "compress_ratios"),
    ("attention.compress_rope_freq_base", "f32", "compress_rope_theta"),
    ("hyper_connection.count", "u32", "hc_mult"),
    ("hyper_connection.sinkhorn_iterations", "u32", "hc_sinkhorn_iters"),
    ("hyper_connection.epsilon", "f32", "hc_eps"),
    ("hash_layer_count", "u32", "num_hash_layers"),
)


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes. It finds the rope's scaling only under `rope_scaling`."""
    c.values = {"num_key_value_heads": 1, "n_shared_experts": 1, "norm_topk_prob": True} | c.values
    scaling = dict(c.given.get("rope_scaling") or {})
    c.rope = {"rope_theta": c.given.get("rope_theta", 10000.0), "rope_type": scaling.get("type")} | scaling
    c.rope_key = "rope_scaling"
    if c.rope["rope_type"] == "yarn":
        c.need("rope.original_max_position_embeddings")
    default_keys(h, c)
    h.copy(*_OWN, *ROUTED, *INDEXER, WINDOW, needed=True)
    share, rotated = c.get("partial_rotary_factor"), c.get("qk_rope_head_dim") or c.head // 8
    h.put("rope.dimension_count", "u32", rotated if share is None else int(c.head * share))
    for name in ("swiglu_clamp_exp", "swiglu_clamp_shexp"):
        h.put(name, "f32", [c.need("swiglu_limit")] * c.depth)
    h.put("embedding_length_out", "u32", c.need("hidden_size") * c.need("hc_mult"))


def require_release(examined: Examined, c: ConverterConfig) -> None:
    """It knows a release's names, experts in MXFP4, and FP8 in tiles of 128 whose scales are exponents."""
    graph, stored, block = examined.traced.graph, examined.checkpoint.tensors, c.given.get(_KEY) or {}
    for name in graph.weights if graph else ():
        if not _RELEASED.match(name):
            raise Unconvertible(name, "it knows this family's tensors only by the names of its releases", _RELEASE)
    if block.get("quant_method") != "fp8" or block.get("quant_algo"):
        raise Unconvertible(_KEY, "it needs the experts in MXFP4, as they are released", _RELEASE)
    if block.get("expert_dtype", c.given.get("expert_dtype")) != "fp4":
        raise Unconvertible("expert_dtype", "it needs the experts in MXFP4, as they are released", _RELEASE)
    if not stored and tuple(block.get("weight_block_size") or _TILE) != _TILE:
        raise Unconvertible(f"{_KEY}.weight_block_size", "it takes every tile of FP8 to be 128 by 128", _RELEASE)
    for name, info in stored.items():
        parts, expert = info.parts if isinstance(info.parts, Parts) else None, ".ffn.experts." in name
        if name.startswith("mtp.") or not (parts or expert):
            continue
        if not parts or not parts["scales"].name.endswith(".scale") or parts["scales"].format not in ("F8_E8M0", "U8"):
            raise Unconvertible(name, "it needs exponents under the name scale beside this tensor", _RELEASE)
        if not expert and parts.layout.tile != _TILE:
            raise Unconvertible(f"{_KEY}.weight_block_size", "it takes every tile of FP8 to be 128 by 128", _RELEASE)


CONVERTER = Converter("deepseek4", keys, (tensors.stack_experts,), bare=True, require_release=require_release)
CONVERTERS = for_classes(CONVERTER, "DeepseekV4")

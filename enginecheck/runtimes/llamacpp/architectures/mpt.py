"""How `mpt` is converted and loaded."""

from enginecheck.runtimes.llamacpp.converted_header import (
    KV_HEADS,
    LAYER_EPS,
    Header,
)
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import Loading


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    h.copy(("context_length", "u32", "max_seq_len"), ("embedding_length", "u32", "d_model"), needed=True)
    h.put("attention.head_count", "u32", c.need("n_heads"))
    h.put("feed_forward_length", "u32", 4 * c.need("d_model"))
    h.put(LAYER_EPS[0], "f32", 1e-5)
    own = {"clip_qkv": None, "alibi": True, "alibi_bias_max": 8, **(c.get("attn_config") or {})}
    if own.get("kv_n_heads"):
        h.put(KV_HEADS[0], "u32", own["kv_n_heads"])
    if own["clip_qkv"] is not None:
        h.put("attention.clamp_kqv", "f32", own["clip_qkv"])
    h.put("attention.max_alibi_bias", "f32", own["alibi_bias_max"] if own["alibi"] else 0.0)


# This is the class of the published checkpoints. The converter does not know transformers' MptForCausalLM.
CONVERTERS = for_classes(Converter("mpt", keys), "MPT")
LOADING = Loading(square=True, ignored=("rope.dimension_count",))

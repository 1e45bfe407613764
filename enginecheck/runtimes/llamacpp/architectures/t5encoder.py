"""How `t5encoder` is converted and loaded."""

import re

from enginecheck.runtimes.llamacpp.converted_header import HEAD, LAYER_EPS, RMS_EPS, Header
from enginecheck.runtimes.llamacpp.converted_pooling import ENCODER_TASKS
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter
from enginecheck.runtimes.llamacpp.loading import Loading

_SIZES = {"embedding_length": "d_model", "feed_forward_length": "d_ff", "attention.head_count": "num_heads"}
_SIZES |= {key: "d_kv" for key, _, _ in HEAD} | {"attention.relative_buckets_count": "relative_attention_num_buckets"}
_ROLES = {
    r"^(shared|(en|de)coder\.embed_tokens)": "embed_tokens",
    r"^encoder\.final_layer_norm": "norm",
    r"layer\.0\.layer_norm": "input_layernorm",
    r"layer\.1\.layer_norm": "post_attention_layernorm",
    r"layer\.0\.SelfAttention\.relative_attention_bias": "attn_rel_b",
    r"layer\.0\.SelfAttention\.([qkvo])\b": r"self_attn.\1_proj",
    r"layer\.1\.DenseReluDense\.wi_0": "mlp.gate_proj",
    r"layer\.1\.DenseReluDense\.wi(_1)?": "mlp.up_proj",
    r"layer\.1\.DenseReluDense\.wo": "mlp.down_proj",
}


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes. It leaves out the pooling."""
    h.put("context_length", "u32", 512 if c.get("n_positions") is None else c.need("n_positions"))
    h.copy(*((key, "u32", own) for key, own in _SIZES.items()), needed=True)
    h.copy(*((key, kind, "layer_norm_epsilon") for key, kind, _ in (LAYER_EPS, RMS_EPS)), needed=True)


def rename(name: str, _: ConverterConfig) -> str | None:
    """A tensor of the encoder by its role. It does not open the folders of sentence-transformers' modules."""
    if name.startswith(("decoder.block.", "transformer.")):  # it has no GGUF name for these
        return name.replace(".block.", ".")
    for pattern, role in _ROLES.items():
        name = re.sub(pattern, role, name)
    return None if "/" in name else name


CONVERTERS = {"T5EncoderModel": Converter("t5encoder", keys, vocabulary="t5", tasks=ENCODER_TASKS, rename=rename)}
LOADING = Loading(ignored=("rope.dimension_count",))

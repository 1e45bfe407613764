"""How `chatglm` is converted and loaded."""

from enginecheck.runtimes.llamacpp.architectures import glm4
from enginecheck.runtimes.llamacpp.converted_header import (
    RMS_EPS,
    SIZES,
    THETA,
    Header,
)
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import Loading


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    h.copy(("context_length", "u32", "seq_length hidden_size"), SIZES[1], SIZES[3], needed=True)
    h.put("feed_forward_length", "u32", c.need("ffn_hidden_size", "intermediate_size"))
    h.put("attention.head_count_kv", "u32", c.need("multi_query_group_num", "num_key_value_heads"))
    h.put(RMS_EPS[0], "f32", c.need("layernorm_epsilon") if "layernorm_epsilon" in c.values else 1e-5)
    size = c.need("attention_dim") if "attention_dim" in c.values else c.default_head
    h.put("rope.dimension_count", "u32", int(size * c.rotary_factor(0.5)))
    h.put(THETA[0], "f32", 10000 * (c.need("rope_ratio") if "rope_ratio" in c.values else 1))


CONVERTERS = for_classes(Converter("chatglm", keys, named_tokens=glm4.TOKENS), "Glm")
LOADING = Loading(square=True)

"""How `glm-dsa` is converted and loaded."""

from enginecheck.runtimes.llamacpp.architectures import deepseek32, glm4moe
from enginecheck.runtimes.llamacpp.converted_header import Header
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import for_classes


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes. transformers fills in `indexer_types`."""
    deepseek32.keys(h, c)
    h.put("rope.dimension_count", "u32", int(c.need("qk_rope_head_dim") * c.rotary_factor(1.0)))
    if (kinds := c.get("indexer_types")) is None and (kinds := c.get("index_topk_pattern")) is None:
        offset, period = c.need("index_skip_topk_offset"), max(c.need("index_topk_freq"), 1)
        kinds = "".join("S" if max(layer - offset + 1, 0) % period else "F" for layer in range(c.depth))
    full = "F" if isinstance(kinds, str) else "full"
    h.put("attention.indexer.types", "bool", [kind == full for kind in kinds])


CONVERTERS = for_classes(
    deepseek32.CONVERTER._replace(architecture="glm-dsa", keys=keys, named_tokens=glm4moe.TOKENS), "GlmMoeDsa"
)
LOADING = deepseek32.LOADING._replace(optional=("indexer.",))

"""The GGUF architecture `qwen35moe`."""

from enginecheck.families.family import Architecture
from enginecheck.families.spelling import SSM_KEYS

ARCHITECTURE = Architecture("qwen35moe", "qwen3_5_moe_text", reads=(*SSM_KEYS, "rope.dimension_sections"))

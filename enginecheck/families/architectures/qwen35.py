"""The GGUF architecture `qwen35`."""

from enginecheck.families.family import Architecture
from enginecheck.families.spelling import SSM_KEYS

ARCHITECTURE = Architecture("qwen35", "qwen3_5_text", reads=(*SSM_KEYS, "rope.dimension_sections"))

"""The GGUF architecture `qwen3next`."""

from enginecheck.families.family import Architecture
from enginecheck.families.spelling import SSM_KEYS

ARCHITECTURE = Architecture("qwen3next", "qwen3_next", reads=SSM_KEYS)

"""The GGUF architecture `jamba`."""

from enginecheck.families.blocks.mamba import GGUF_KEYS
from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("jamba", "jamba", reads=tuple(GGUF_KEYS.values()))

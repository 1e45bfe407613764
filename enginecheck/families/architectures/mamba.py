"""The GGUF architecture `mamba`."""

from enginecheck.families.blocks.mamba import GGUF_KEYS
from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("mamba", "mamba", reads=tuple(GGUF_KEYS.values()))

"""The GGUF architecture `qwen3vl`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("qwen3vl", "qwen3_vl", reads=("rope.dimension_sections",))

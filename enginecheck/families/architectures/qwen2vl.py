"""The GGUF architecture `qwen2vl`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("qwen2vl", "qwen2_vl", reads=("rope.dimension_sections",))

"""The GGUF architecture `ernie4_5`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("ernie4_5", "ernie4_5", reads=("rope.dimension_sections",))

"""The GGUF architecture `glm4`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("glm4", "glm4", reads=("rope.dimension_sections",))

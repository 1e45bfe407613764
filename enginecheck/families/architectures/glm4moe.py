"""The GGUF architecture `glm4moe`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("glm4moe", "glm4_moe", reads=("rope.dimension_sections", "expert_gating_func"))

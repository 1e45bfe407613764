"""The GGUF architecture `glm-dsa`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("glm-dsa", "glm_moe_dsa", reads=("expert_gating_func",))

"""The GGUF architecture `deepseek2`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("deepseek2", "deepseek_v3", reads=("expert_gating_func",))

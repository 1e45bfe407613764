"""The GGUF architecture `deepseek32`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("deepseek32", "deepseek_v32", reads=("expert_gating_func",))

"""The GGUF architecture `deepseek4`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("deepseek4", "deepseek_v4", reads=("expert_gating_func", "attention.sliding_window"))

"""The GGUF architecture `qwen2moe`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("qwen2moe", "qwen2_moe")

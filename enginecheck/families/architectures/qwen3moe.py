"""The GGUF architecture `qwen3moe`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("qwen3moe", "qwen3_moe")

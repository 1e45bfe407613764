"""The GGUF architecture `qwen3`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("qwen3", "qwen3")

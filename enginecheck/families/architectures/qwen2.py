"""The GGUF architecture `qwen2`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("qwen2", "qwen2")

"""The GGUF architecture `gpt2`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("gpt2", "gpt2")

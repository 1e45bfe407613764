"""The GGUF architecture `smollm3`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("smollm3", "smollm3")

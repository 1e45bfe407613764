"""The GGUF architecture `gemma`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("gemma", "gemma")

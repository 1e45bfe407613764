"""The GGUF architecture `llama`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("llama", "llama")

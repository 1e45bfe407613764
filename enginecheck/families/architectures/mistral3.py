"""The GGUF architecture `mistral3`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("mistral3", "ministral3")

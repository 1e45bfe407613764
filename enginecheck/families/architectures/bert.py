"""The GGUF architecture `bert`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("bert", "bert")

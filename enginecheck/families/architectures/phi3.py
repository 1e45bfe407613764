"""The GGUF architecture `phi3`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("phi3", "phi3")

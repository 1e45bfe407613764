"""The GGUF architecture `phi2`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("phi2", "phi")

"""The GGUF architecture `minicpm3`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("minicpm3", "minicpm3")

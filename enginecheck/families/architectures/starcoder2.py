"""The GGUF architecture `starcoder2`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("starcoder2", "starcoder2")

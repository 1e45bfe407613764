"""The GGUF architecture `granite`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("granite", "granite")

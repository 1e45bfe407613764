"""The GGUF architecture `arcee`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("arcee", "arcee")

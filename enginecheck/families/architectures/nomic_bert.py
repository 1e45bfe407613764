"""The GGUF architecture `nomic-bert`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("nomic-bert", "nomic_bert")

"""The GGUF architecture `seed_oss`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("seed_oss", "seed_oss")

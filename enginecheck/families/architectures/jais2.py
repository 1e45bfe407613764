"""The GGUF architecture `jais2`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("jais2", "jais2")

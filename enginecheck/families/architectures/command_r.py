"""The GGUF architecture `command-r`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("command-r", "cohere")

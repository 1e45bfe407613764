"""The GGUF architecture `nemotron`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("nemotron", "nemotron")

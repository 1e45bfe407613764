"""The GGUF architecture `gptneox`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("gptneox", "gpt_neox")

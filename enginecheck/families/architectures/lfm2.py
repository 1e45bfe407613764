"""The GGUF architecture `lfm2`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("lfm2", "lfm2", reads=("attention.sliding_window", "attention.layer_norm_epsilon"))

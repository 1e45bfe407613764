"""The GGUF architecture `gemma2`."""

from enginecheck.families.family import Architecture
from enginecheck.families.spelling import WINDOW_KEYS

ARCHITECTURE = Architecture("gemma2", "gemma2", reads=WINDOW_KEYS)

"""The GGUF architecture `gemma4`."""

from enginecheck.families.family import Architecture
from enginecheck.families.spelling import WINDOW_KEYS

ARCHITECTURE = Architecture("gemma4", "gemma4_text", reads=WINDOW_KEYS)

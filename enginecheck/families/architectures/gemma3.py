"""The GGUF architecture `gemma3`."""

from enginecheck.families.family import Architecture
from enginecheck.families.spelling import WINDOW_KEYS

ARCHITECTURE = Architecture("gemma3", "gemma3_text", reads=WINDOW_KEYS)

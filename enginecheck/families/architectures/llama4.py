"""The GGUF architecture `llama4`."""

from enginecheck.families.family import Architecture
from enginecheck.families.spelling import WINDOW_KEYS

ARCHITECTURE = Architecture("llama4", "llama4_text", reads=WINDOW_KEYS)

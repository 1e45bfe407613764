"""The GGUF architecture `olmo2`."""

from enginecheck.families.family import Architecture
from enginecheck.families.spelling import WINDOW_KEYS

ARCHITECTURE = Architecture("olmo2", "olmo2", reads=WINDOW_KEYS)

"""The GGUF architecture `modern-bert`."""

from enginecheck.families.family import Architecture
from enginecheck.families.spelling import WINDOW_KEYS

ARCHITECTURE = Architecture("modern-bert", "modernbert", reads=WINDOW_KEYS)

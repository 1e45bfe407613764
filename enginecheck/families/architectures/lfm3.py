"""The GGUF architecture `lfm3`."""

from enginecheck.families.family import Architecture
from enginecheck.families.spelling import WINDOW_KEYS

ARCHITECTURE = Architecture("lfm3", "lfm3", reads=WINDOW_KEYS)

"""The GGUF architecture `cohere2`."""

from enginecheck.families.family import Architecture
from enginecheck.families.spelling import WINDOW_KEYS

ARCHITECTURE = Architecture("cohere2", "cohere2", reads=WINDOW_KEYS)

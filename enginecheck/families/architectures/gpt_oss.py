"""The GGUF architecture `gpt-oss`."""

from enginecheck.families.family import Architecture
from enginecheck.families.spelling import WINDOW_KEYS

ARCHITECTURE = Architecture("gpt-oss", "gpt_oss", reads=WINDOW_KEYS)

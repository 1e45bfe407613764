"""The GGUF architecture `mamba2`."""

from enginecheck.families.family import Architecture
from enginecheck.families.spelling import SSM_KEYS

ARCHITECTURE = Architecture("mamba2", "mamba2", reads=SSM_KEYS)

"""The GGUF architecture `hunyuan-dense`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("hunyuan-dense", "hunyuan_v1_dense", reads=("rope.dimension_sections",))

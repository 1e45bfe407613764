"""The GGUF architecture `chatglm`."""

from enginecheck.families.family import Architecture

ARCHITECTURE = Architecture("chatglm", "glm")

"""How `qwen3moe` is converted and loaded."""

from enginecheck.runtimes.llamacpp.architectures import qwen2moe
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes

CONVERTERS = for_classes(Converter("qwen3moe", qwen2moe.keys, qwen2moe.EXPERTS), "Qwen3Moe")

"""How `qwen35moe` is converted and loaded."""

from enginecheck.runtimes.llamacpp.architectures import qwen2moe, qwen3next, qwen35
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import Loading

CONVERTERS = for_classes(Converter("qwen35moe", qwen35.keys, qwen2moe.EXPERTS), "Qwen3_5Moe", "Qwen3_5Moe")
LOADING = Loading(assertions=qwen3next.assertions)

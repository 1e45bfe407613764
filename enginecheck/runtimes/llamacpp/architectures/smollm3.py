"""How `smollm3` is converted and loaded."""

from enginecheck.runtimes.llamacpp.architectures import llama
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes

CONVERTERS = for_classes(Converter("smollm3", llama.keys, bare=True, vocabulary="llama"), "SmolLM3")

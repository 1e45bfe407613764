"""How `arcee` is converted and loaded."""

from enginecheck.runtimes.llamacpp.architectures import llama
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes

CONVERTERS = for_classes(Converter("arcee", llama.keys, bare=True, vocabulary="llama"), "Arcee")

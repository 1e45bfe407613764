"""How `ernie4_5` is converted and loaded."""

from enginecheck.runtimes.llamacpp.converters import Converter, for_classes

CONVERTERS = for_classes(Converter("ernie4_5", bare=True, vocabulary="sentencepiece"), "Ernie4_5 Ernie4_5_")

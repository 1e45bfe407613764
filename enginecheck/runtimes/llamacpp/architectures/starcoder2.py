"""How `starcoder2` is converted and loaded."""

from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import Loading

CONVERTERS = for_classes(Converter("starcoder2"), "Starcoder2")
LOADING = Loading(square=True)

"""How `qwen2` is converted and loaded."""

from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import Loading

CONVERTERS = for_classes(Converter("qwen2", bare=True, vocabulary="either"), "Qwen2", others="Qwen2Model")
LOADING = Loading(square=True)

"""How `qwen3` is converted and loaded."""

from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import Loading

CONVERTERS = for_classes(Converter("qwen3", bare=True, vocabulary="either"), "Qwen3", others="Qwen3Model")
LOADING = Loading(projection="dense_2")

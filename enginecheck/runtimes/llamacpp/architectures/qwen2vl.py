"""How `qwen2vl` is converted and loaded."""

from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import Loading

CONVERTERS = for_classes(
    Converter("qwen2vl", bare=True, vocabulary="either"), wrappers="Qwen2VL Qwen2_5_VL", others="Qwen2VLModel"
)
LOADING = Loading(square=True)

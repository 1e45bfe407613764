"""How `olmoe` is converted and loaded."""

from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.converted_header import RMS_EPS, Header, default_keys
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import Loading, ungrouped


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes. The epsilon is a constant."""
    default_keys(h, c)
    h.put(RMS_EPS[0], "f32", 1e-5)


CONVERTERS = for_classes(Converter("olmoe", keys, (tensors.stack_experts,)), "Olmoe")
LOADING = Loading(square=True, assertions=ungrouped)

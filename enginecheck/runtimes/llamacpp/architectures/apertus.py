"""How `apertus` is converted and loaded."""

from enginecheck.runtimes.llamacpp.architectures import llama
from enginecheck.runtimes.llamacpp.converted_header import Header
from enginecheck.runtimes.llamacpp.converted_tensors import LayerTensors
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes

_PARAMETERS = ("alpha_p", "alpha_n", "beta", "eps")


def keys(h: Header, c: ConverterConfig) -> None:
    """xIELU's tensors become keys. Their values are weights, which a header does not show, so zeros stand for them."""
    llama.keys(h, c)
    if c.get("hidden_act") != "xielu":
        raise Unconvertible(c.last, "it would write no parameters of xIELU, without which the GGUF does not load")
    for key in (f"xielu.{name}" for name in _PARAMETERS):
        h.metadata[key], h.types[key] = [0.0] * c.depth, "array[f32]"


def drop_parameters(layer: LayerTensors) -> None:
    """Those that are written as keys."""
    for name in _PARAMETERS:
        layer.shapes.pop(f"mlp.act_fn.{name}", None)


CONVERTERS = for_classes(Converter("apertus", keys, (drop_parameters,), vocabulary="llama"), "Apertus")

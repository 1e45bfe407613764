"""How `granite` is converted and loaded."""

from enginecheck.runtimes.llamacpp.architectures import llama
from enginecheck.runtimes.llamacpp.converted_header import Header
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    c.values.pop("head_dim", None)
    if c.get("rope.rope_type") == "llama3" and h.architecture != "granite_swa":
        raise Unconvertible(c.last, "it cannot store Llama 3's rope factors in this family")
    llama.keys(h, c)
    scales = {"attention.scale": "attention_multiplier", "logit_scale": "logits_scaling"}
    scales |= {f"{each}_scale": f"{each}_multiplier" for each in ("embedding", "residual")}
    h.copy(*((key, "f32", name) for key, name in scales.items() if c.get(name)))


CONVERTERS = for_classes(Converter("granite", keys, bare=True, vocabulary="llama"), "Granite")

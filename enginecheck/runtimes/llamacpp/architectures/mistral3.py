"""How `mistral3` is converted and loaded."""

from enginecheck.runtimes.llamacpp.architectures import llama
from enginecheck.runtimes.llamacpp.converted_header import Header
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    llama.keys(h, c)
    if c.model_type == "ministral3":
        if c.get("rope.rope_type") != "yarn":
            raise Unconvertible(c.last, "it converts this family only with YaRN")
        h.put("rope.scaling.yarn_log_multiplier", "f32", c.need("rope.mscale_all_dim"))
        h.put("attention.temperature_scale", "f32", c.need("rope.llama_4_scaling_beta"))


CONVERTERS = for_classes(Converter("mistral3", keys, bare=True, vocabulary="llama"), "Ministral3", "Mistral3")

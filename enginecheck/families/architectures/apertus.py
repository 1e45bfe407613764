"""The GGUF architecture `apertus`, in which xIELU's parameters are keys outside the architecture's name."""

from collections.abc import Sequence
from functools import partial

from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.config import MOST, ConfigError, GgufConfig
from enginecheck.families.family import Architecture, Family, Gguf
from enginecheck.families.known import apertus
from enginecheck.program import TracedTensor


def parameter(m: Builder, name: str, *shape: int) -> TracedTensor:
    """The current layer's entry in a list, or the one number for all layers."""
    c, key = m.config, f"xielu.{name}"
    assert isinstance(c, GgufConfig)
    stored, kind = c.metadata.get(key), c.types.get(key)
    if kind == "array[f32]" and isinstance(stored, Sequence) and len(stored) == m.depth:
        stored, kind = stored[m.layer], "f32"
    if kind != "f32" or stored is None or not abs(stored) <= MOST:
        raise ConfigError(key, f"{key} must be a finite f32, or a list of {m.depth}")
    return m.tracer.node("constant", value=float(stored), shape=shape)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    return apertus.xielu_ffn(m, x, partial(parameter, m))


FAMILY = Family(
    decoder(apertus.mixer, ffn),
    defaults={"attention_bias": False},
    gguf=Gguf(optional_biases=("self_attn.o_proj",), head="required", rope_factors="either", unscaled=("mlp.",)),
)
ARCHITECTURE = Architecture("apertus", "apertus", family=FAMILY)

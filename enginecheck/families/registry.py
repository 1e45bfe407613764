"""Which families there are. A family's module is imported when a checkpoint asks for it."""

import os
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module

from enginecheck.families.family import Architecture, Family, Wrapper
from enginecheck.program.task import GENERATE

_HYPHENATED = {
    "gpt_sw3": "gpt-sw3",
    "openai_gpt": "openai-gpt",
    "modernbert_decoder": "modernbert-decoder",
    "xlm_roberta": "xlm-roberta",
    "deberta_v2": "deberta-v2",
}


def _modules(folder: str) -> dict[str, str]:
    return {
        _HYPHENATED.get(name[:-3], name[:-3]): f"enginecheck.families.{folder}.{name[:-3]}"
        for name in sorted(os.listdir(os.path.join(os.path.dirname(__file__), folder)))
        if name.endswith(".py") and not name.startswith("_")
    }


FAMILIES = _modules("known")
"""The module of each `model_type` that generates text."""

ENCODERS = _modules("encoders")
"""The same for the text encoders."""

ENCODER_DECODERS = _modules("encoder_decoders")
"""The same for the encoder-decoders."""

VISION: dict[str, str] = {
    name: f"enginecheck.families.vision.{name}"
    for name in ("clip", "clip_vision_model", "dinov2", "siglip", "siglip_vision_model", "timm_wrapper", "vit")
}
"""The same for the vision transformers."""

OTHERS = ENCODERS | ENCODER_DECODERS | VISION

_ARCHITECTURE_MODULES = _modules("architectures")


def architecture(name: str) -> Architecture:
    """The declaration of a GGUF `general.architecture`. Raises KeyError."""
    found: Architecture = import_module(_ARCHITECTURE_MODULES[name.replace("-", "_")]).ARCHITECTURE
    if found.name != name:
        raise KeyError(name)
    return found


class _ModelTypes(Mapping[str, str]):
    """The `model_type` of each architecture, if it is `wanted`. A look-up imports only that architecture."""

    def __init__(self, wanted: Callable[[Architecture], bool]) -> None:
        self._wanted = wanted

    def __getitem__(self, name: str) -> str:
        if not isinstance(name, str) or not self._wanted(found := architecture(name)):
            raise KeyError(name)
        return found.model_type

    def __iter__(self) -> Iterator[str]:
        declared = (import_module(module).ARCHITECTURE for module in _ARCHITECTURE_MODULES.values())
        return (each.name for each in declared if self._wanted(each))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _generates(found: Architecture) -> bool:
    return found.model_type in FAMILIES and (found.family is None or found.family.task == GENERATE)


ARCHITECTURES: Mapping[str, str] = _ModelTypes(_generates)
"""The `model_type` whose module has each GGUF `general.architecture` that generates text."""

GGUF_FAMILIES: Mapping[str, str] = _ModelTypes(lambda _: True)
"""The same with the encoders and T5. RoBERTa, XLM-RoBERTa and DistilBERT are converted to `bert`."""


def declaration(model_type: str) -> Family | Wrapper:
    """The declaration of a `model_type` in FAMILIES or OTHERS."""
    found: Family | Wrapper = import_module(FAMILIES.get(model_type) or OTHERS[model_type]).FAMILY
    return found


def text_family(model_type: str) -> Family:
    """The family of a `model_type`, or that of its text model if it is a wrapper."""
    found = declaration(model_type)
    return (found.own or text_family(found.text)) if isinstance(found, Wrapper) else found


def gguf_family(name: str) -> Family:
    """The family that traces a GGUF architecture."""
    found = architecture(name)
    return found.family or text_family(found.model_type)

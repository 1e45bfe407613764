"""Which families there are. A family's module is imported when a checkpoint asks for it."""

import os
from importlib import import_module

from enginecheck.families.family import Family, Wrapper

_HYPHENATED = {"gpt_sw3": "gpt-sw3", "xlm_roberta": "xlm-roberta", "deberta_v2": "deberta-v2"}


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

ARCHITECTURES: dict[str, str] = {
    **{name: name for name in ("llama", "qwen2", "qwen3", "smollm3", "gemma", "gemma2", "phi3", "granite", "olmo2")},
    **{name: name for name in ("cohere2", "starcoder2", "gpt2", "glm4", "lfm2", "mamba2")},
    "deepseek2": "deepseek_v3",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "glm4moe": "glm4_moe",
    "gpt-oss": "gpt_oss",
    "gptneox": "gpt_neox",
    "llama4": "llama4_text",
    "mistral3": "ministral3",
    "qwen2moe": "qwen2_moe",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "qwen3moe": "qwen3_moe",
    "qwen3next": "qwen3_next",
}
"""The `model_type` whose module has each GGUF `general.architecture`."""

ENCODER_ARCHITECTURES = {"bert": "bert", "modern-bert": "modernbert", "nomic-bert": "nomic_bert"}
"""The same for the encoders. RoBERTa, XLM-RoBERTa and DistilBERT are converted to `bert`."""

GGUF_FAMILIES = ARCHITECTURES | ENCODER_ARCHITECTURES


def declaration(model_type: str) -> Family | Wrapper:
    """The declaration of a `model_type` in FAMILIES or OTHERS."""
    found: Family | Wrapper = import_module(FAMILIES.get(model_type) or OTHERS[model_type]).FAMILY
    return found


def text_family(model_type: str) -> Family:
    """The family of a `model_type`, or that of its text model if it is a wrapper."""
    found = declaration(model_type)
    return (found.own or text_family(found.text)) if isinstance(found, Wrapper) else found

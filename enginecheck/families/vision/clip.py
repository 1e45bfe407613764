"""CLIP, of which the engine computes the vision tower."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from enginecheck.families.config import Config
from enginecheck.families.family import Family
from enginecheck.families.vision import clip_vision_model

_OF_THE_HEAD = ("architectures", "id2label", "num_labels")


def with_text_tower(tower: Family, *keys: str) -> Family:
    """A model whose `tower` has its config under the first of `keys` that is not null."""

    def section(config: Mapping[str, Any]) -> tuple[Mapping[str, Any], str]:
        key = next((key for key in keys if config.get(key) is not None), keys[-1])
        inner = {
            name: value for name, value in Config(config, {key: None}).block(key).items() if name not in _OF_THE_HEAD
        }
        return inner | {name: config[name] for name in _OF_THE_HEAD if name in config}, f"{key}."

    left_out = {**tower.left_out, r"text_model\.|text_projection\.|logit_(scale|bias)$": "the text tower"}
    return replace(tower, section=section, bodies=("vision_model.",), left_out=left_out)


FAMILY = with_text_tower(clip_vision_model.FAMILY, "vision_config_dict", "vision_config")

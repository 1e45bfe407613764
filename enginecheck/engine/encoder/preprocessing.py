"""From an image file to pixels, as the checkpoint says: preprocessor_config.json, or timm's `pretrained_cfg`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from enginecheck.engine.images import Picture as Picture
from enginecheck.engine.images import opened
from enginecheck.loader import Checkpoint
from enginecheck.loader.vocabulary import SideFiles

_MOST_PIXELS = 1 << 26
_HALVES = {"image_mean": 0.5, "image_std": 0.5, "size": 224, "do_center_crop": False}
_OPENAI = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
    "size": 224,
    "crop_size": 224,
    "do_center_crop": True,
    "default_to_square": False,
    "resample": 3,
}
_PROCESSORS: dict[str, dict[str, Any]] = {
    "ViT": _HALVES | {"resample": 2},
    "Siglip": _HALVES | {"resample": 3},
    "CLIP": _OPENAI,
    "Bit": _OPENAI,
}
_OF_FAMILY = {"vit": "ViT", "dinov2": "Bit", "clip": "CLIP", "siglip": "Siglip"}


@dataclass(frozen=True)
class Preprocessing:
    """Resize to a (height, width) or to a shortest edge, crop the centre, then (value * rescale - mean) / std."""

    size: tuple[int, int] | int | None
    resample: Image.Resampling
    crop: tuple[int, int] | None
    rescale: float
    mean: NDArray[np.float32]
    std: NDArray[np.float32]
    round_crop: bool = False  # timm rounds the crop's corner, and transformers floors it

    def __call__(self, picture: Picture, channels: int) -> NDArray[np.float32]:
        image = opened(picture).convert("L" if channels == 1 else "RGB")
        if self.size:
            width, height = image.size
            if isinstance(self.size, tuple):
                height, width = self.size
            else:
                height, width = (int(self.size * each / min(image.size)) for each in (height, width))
            if width * height > _MOST_PIXELS:
                raise ValueError(f"the image would have {width} × {height} pixels once resized, which is too many")
            image = image.resize((width, height), self.resample)
        if self.crop:
            spare = (image.height - self.crop[0]) / 2, (image.width - self.crop[1]) / 2
            top, left = (round(each) if self.round_crop else math.floor(each) for each in spare)
            image = image.crop((left, top, left + self.crop[1], top + self.crop[0]))
        values = (np.atleast_3d(np.asarray(image, np.float32)) * self.rescale - self.mean) / self.std
        return np.ascontiguousarray(values.transpose(2, 0, 1)[None], np.float32)


def read_preprocessing(checkpoint: Checkpoint) -> Preprocessing:
    """Raises ValueError if the checkpoint does not say how, or says it in a way that is not known."""
    config, files = checkpoint.config or {}, SideFiles(checkpoint.folder)
    timm = "architecture" in config and config.get("model_type") in (None, "timm_wrapper")
    table = config.get("pretrained_cfg", config) if timm else files.table("preprocessor_config.json")
    table = table or files.table("processor_config.json").get("image_processor")
    if not table:
        why = next(iter(files.damaged.values()), "there is no preprocessor_config.json")
        raise ValueError(f"{why}, to say how an image becomes pixels")
    try:
        return _of_timm(table) if timm else _of_transformers(table, str(config.get("model_type")))
    except (TypeError, KeyError, ValueError, AttributeError, ArithmeticError) as error:
        place = "pretrained_cfg" if timm else "preprocessor_config.json"
        raise ValueError(f"{place} is not understood: {type(error).__name__}: {error}") from error


def _sizes(value: Any, square: bool) -> tuple[int, int] | int:
    if isinstance(value, Mapping):
        value = {key: size for key, size in value.items() if size is not None}
        if value.keys() == {"shortest_edge"}:
            return _sizes(value["shortest_edge"], square=False)
        value = value["height"], value["width"]
    height, width = (value, value) if isinstance(value, int) else value
    if not all(type(each) is int and 0 < each <= 1 << 13 for each in (height, width)):
        raise ValueError(f"{value!r:.60} is no size")
    return height if isinstance(value, int) and not square else (height, width)


def _floats(values: Any) -> NDArray[np.float32]:
    return np.array(values, np.float32).ravel()


def _of_transformers(given: Mapping[str, Any], model_type: str) -> Preprocessing:
    named = given.get("image_processor_type") or given.get("feature_extractor_type") or ""
    kind = named.partition("ImageProcessor")[0].partition("FeatureExtractor")[0]
    kind = kind or _OF_FAMILY[model_type.removesuffix("_vision_model")]
    if kind not in _PROCESSORS:
        raise ValueError(f"the image processor {named[:80]} is not known")
    table = _PROCESSORS[kind] | {key: value for key, value in given.items() if value is not None}
    crop = _sizes(table["crop_size"], square=True) if table["do_center_crop"] else None
    return Preprocessing(
        _sizes(table["size"], table.get("default_to_square", kind == "ViT")) if table.get("do_resize", True) else None,
        Image.Resampling(table["resample"]),
        (crop, crop) if isinstance(crop, int) else crop,
        float(table.get("rescale_factor", 1 / 255)) if table.get("do_rescale", True) else 1.0,
        _floats(table["image_mean"] if table.get("do_normalize", True) else 0),
        _floats(table["image_std"] if table.get("do_normalize", True) else 1),
    )


def _of_timm(table: Mapping[str, Any]) -> Preprocessing:
    _, height, width = table["input_size"]
    mode = table.get("crop_mode") or "center"
    if mode not in ("center", "squash") or (mode == "center" and height != width):
        raise ValueError(f"cropping to {height} × {width} in the mode {mode!r:.40} is not known")
    larger = tuple(math.floor(each / (table.get("crop_pct") or 0.875)) for each in (height, width))
    return Preprocessing(
        _sizes(larger if mode == "squash" else larger[0], square=False),
        Image.Resampling[table.get("interpolation", "bicubic").upper()],
        (int(height), int(width)),
        1 / 255,
        _floats(table["mean"]),
        _floats(table["std"]),
        round_crop=True,
    )

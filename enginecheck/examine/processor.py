"""A tower's image processor: its settings as transformers reads them, and whether they fit the tower."""

from collections.abc import Mapping
from typing import Any

from enginecheck.families.config import Config, ConfigError
from enginecheck.loader.vocabulary import SideFiles
from enginecheck.program.pictures import Geometry, Processor

OWN_FILE, WHOLE_FILE = "preprocessor_config.json", "processor_config.json"

_BASE = {"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True, "resample": 3}
_BASE |= {"image_mean": 0.5, "image_std": 0.5, "do_center_crop": False, "default_to_square": True}
_OPENAI = {"image_mean": (0.48145466, 0.4578275, 0.40821073), "image_std": (0.26862954, 0.26130258, 0.27577711)}
_CLIP = _OPENAI | {"size": 224, "crop_size": 224, "do_center_crop": True, "default_to_square": False}
_IDEFICS = {"resample": 1, "size": {"longest_edge": 1456}, "max_image_size": {"longest_edge": 364}}
_QWEN: dict[str, Any] = _OPENAI | {"size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280}}
_QWEN |= {"patch_size": 14, "merge_size": 2, "temporal_patch_size": 2}

# For each kind of tower, the classes that may make its pixels, with their defaults. The first is the usual one.
_CLASSES: dict[str, dict[str, Mapping[str, Any]]] = {
    "idefics3": dict.fromkeys(("Idefics3", "SmolVLM"), _IDEFICS | {"do_image_splitting": True}),
    "gemma3": {"Gemma3": {"resample": 2, "size": 224}, "Siglip": {"size": 224}},
    "gemma4": {
        "Gemma4": {"do_normalize": False, "image_mean": 0, "image_std": 1}
        | {"patch_size": 16, "max_soft_tokens": 280, "pooling_kernel_size": 3}
    },
    "llava": {"Llava": _CLIP | {"do_pad": False}, "CLIP": _CLIP, "Siglip": {"size": 224}},
    "pixtral": {"Pixtral": _OPENAI | {"size": {"longest_edge": 1024}}},
    "qwen2_vl": dict.fromkeys(("Qwen2VL", "Qwen2_5_VL"), _QWEN),
    "llama4": {"Llama4": {"resample": 2, "size": 336, "max_patches": 16, "resize_to_max_canvas": False}},
}
_SIZES = {  # the forms of `size` that each takes, beside a height and a width
    "idefics3": [{"longest_edge"}],
    "llava": [{"shortest_edge"}],
    "pixtral": [{"longest_edge"}],
    "qwen2_vl": [{"shortest_edge", "longest_edge"}],
}
_MOST_SIDE = 1 << 13


def is_stated(files: SideFiles) -> bool:
    """Whether the checkpoint says anything of its image processor, be it in a damaged file."""
    return bool(files.table(WHOLE_FILE).get("image_processor") or files.text(OWN_FILE) is not None or files.damaged)


def read_processor(files: SideFiles, kind: str, geometry: Geometry) -> Processor:
    """Raises ConfigError for settings that are damaged, not known, or at odds with the tower."""
    whole = Config(files.table(WHOLE_FILE), {"image_processor": None}, f"{WHOLE_FILE}: ")
    nested = whole.block("image_processor")
    given, file = (nested, WHOLE_FILE) if nested else (files.table(OWN_FILE), OWN_FILE)
    if files.damaged:
        raise ConfigError(*next(iter(files.damaged.items())))
    named = str(given.get("image_processor_type") or given.get("feature_extractor_type") or "")
    name = named.partition("ImageProcessor")[0].partition("FeatureExtractor")[0] or next(iter(_CLASSES[kind]))
    if name not in _CLASSES[kind]:
        raise ConfigError(file, f"{file} names {named[:80]}, which is not known to make this tower's pixels")
    values = {key: value for key, value in given.items() if value is not None}
    c = Config(values, {**_BASE, **_CLASSES[kind][name]}, f"{file}: ")
    if c.count("resample") > 5:
        raise c.invalid("resample", "one of Pillow's filters, from 0 to 5")
    normalize = c.flag("do_normalize")
    found = Processor(
        kind,
        c.count("resample"),
        c.positive("rescale_factor") if c.flag("do_rescale") else 1.0,
        _by_channel(c, "image_mean") if normalize else (0.0,) * 3,
        _by_channel(c, "image_std", least=1e-9) if normalize else (1.0,) * 3,
        _size(c, "size", kind) if c.flag("do_resize") and kind != "gemma4" else {},
    )
    return _fitted(found, c, whole, geometry)


def _by_channel(c: Config, key: str, least: float = -1e9) -> tuple[float, ...]:
    return (c.number(key, least=least),) * 3 if isinstance(c.get(key), int | float) else c.numbers(key, 3, least)


def _size(c: Config, key: str, kind: str = "") -> dict[str, int]:
    size = c.get(key)
    if isinstance(size, int):
        size = {"height": size, "width": size} if c.flag("default_to_square") or not kind else {"shortest_edge": size}
    elif isinstance(size, list) and len(size) == 2:
        size = dict(zip(("height", "width"), size, strict=True))
    size = {name: value for name, value in size.items() if value is not None} if isinstance(size, Mapping) else {}
    forms, most = [*_SIZES.get(kind, ()), {"height", "width"}], _MOST_SIDE
    if kind == "qwen2_vl":  # its edges are numbers of pixels
        forms, most = forms[:1], _MOST_SIDE**3
        for edge, name in (("shortest_edge", "min_pixels"), ("longest_edge", "max_pixels")):
            size = (
                {**{old: value for old, value in size.items() if old != name}, edge: c.size(name)}
                if c.given(name)
                else size
            )
    if size.keys() not in forms or not all(type(value) is int and 0 < value <= most for value in size.values()):
        raise c.invalid(key, "an object with " + ", or with ".join(" and ".join(sorted(form)) for form in forms))
    return size


def _fitted(found: Processor, c: Config, whole: Config, tower: Geometry) -> Processor:
    """With the settings of its kind, each held against the tower."""

    def agrees(config: Config, key: str, value: int, default: int | None = None) -> None:
        stated = config.size(key) if config.knows(key) or config.values.get(key) is not None else default
        if stated not in (None, value):
            raise ConfigError(config.path(key), f"{config.path(key)} is {stated}, and the tower goes by {value}")

    pixels = tower.side * tower.patch
    if found.kind == "qwen2_vl":
        agrees(c, "patch_size", tower.patch)
        agrees(c, "merge_size", tower.merge)
        agrees(c, "temporal_patch_size", tower.channels // 3)
        return found
    if tower.channels != 3:
        raise ConfigError("vision_config.num_channels", f"the tower takes {tower.channels} channels, and not 3")
    if found.kind == "gemma4":
        agrees(c, "patch_size", tower.patch)
        agrees(c, "pooling_kernel_size", tower.merge)
        if c.get("max_soft_tokens") not in (70, 140, 280, 560, 1120):
            raise c.invalid("max_soft_tokens", "70, 140, 280, 560 or 1120")
        most = c.size("max_soft_tokens")
        return found._replace(most=most, size={"tokens": most} if c.flag("do_resize") else {})
    if found.kind == "idefics3":
        tile = _size(c, "max_image_size", found.kind).get("longest_edge", 0)
        if not tile or tile // tower.patch % tower.merge or tile < tower.patch:
            raise c.invalid("max_image_size", "a longest_edge of whole squares of patches")
        agrees(whole, "image_seq_len", tower.tokens(tile, tile), 169)
        return found._replace(tile=tile, split=c.flag("do_image_splitting"))
    if found.kind in ("llava", "pixtral") and c.flag("do_center_crop"):
        crop = _size(c, "crop_size")
        found = found._replace(crop=(crop["height"], crop["width"]))
    if found.kind == "pixtral":
        agrees(whole, "patch_size", tower.patch, 16)
        agrees(whole, "spatial_merge_size", tower.merge, 1)
        return found
    made = found.crop or (found.size.get("height", pixels), found.size.get("width", pixels))
    if [each // tower.patch for each in made] != [tower.side] * 2:
        key = c.path("crop_size" if found.crop else "size")
        raise ConfigError(key, f"{key} is {made[0]} × {made[1]}, and the tower takes {pixels} × {pixels} pixels")
    if found.kind == "gemma3":
        agrees(whole, "image_seq_length", tower.tokens(pixels, pixels), 256)
        return found
    agrees(whole, "patch_size", tower.patch)
    if found.kind == "llava":
        padded = c.knows("do_pad") and c.flag("do_pad")
        return found._replace(fill=tuple(int(255 * each) for each in _by_channel(c, "image_mean")) if padded else ())
    if not found.size or made[0] != made[1] or c.size("max_patches") > 1024:
        raise ConfigError(c.path("size"), f"{c.prefix}pictures must be resized to at most 1,024 square tiles")
    return found._replace(tile=made[0], most=c.size("max_patches"), largest_canvas=c.flag("resize_to_max_canvas"))
